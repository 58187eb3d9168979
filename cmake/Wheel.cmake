# pip builds through scikit-build-core, perhaps from a fresh clone, so the libraries are installed first.

execute_process(COMMAND make --no-print-directory libraries WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
list(PREPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/.deps/host ${PROJECT_SOURCE_DIR}/.deps/cuda)
list(PREPEND CMAKE_PROGRAM_PATH ${PROJECT_SOURCE_DIR}/.deps/bin)
set(UPSLOPE_PYTHON ${Python_EXECUTABLE})

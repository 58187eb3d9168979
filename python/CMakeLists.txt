# The package is laid out in lib/python/upslope, so PYTHONPATH=build/lib/python imports it.
set(Python_EXECUTABLE ${UPSLOPE_PYTHON})
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${UPSLOPE_PYTHON} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/lib/python/upslope)
file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(upslope_bindings STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
# The stable ABI serves from Python 3.12 on.
if(TARGET nanobind-static-abi3)
  target_compile_options(nanobind-static-abi3 PRIVATE -w)
endif()
upslope_compile_by_folder(upslope_bindings)
set_target_properties(upslope_bindings PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH "$ORIGIN/../..;${CMAKE_INSTALL_RPATH}")
target_link_libraries(upslope_bindings PRIVATE upslope upslope_generator)
target_link_options(upslope_bindings PRIVATE LINKER:--exclude-libs,ALL)
add_dependencies(upslope_bindings upslope_platforms)

file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/upslope upslope/*.py upslope/py.typed)
foreach(file IN LISTS files)
  add_custom_command(OUTPUT ${package}/${file} DEPENDS upslope/${file}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/upslope/${file} ${package}/${file})
endforeach()
list(TRANSFORM files PREPEND ${package}/)
add_custom_command(OUTPUT ${package}/_core.pyi DEPENDS upslope_bindings ${files} WORKING_DIRECTORY ${package}/..
  COMMAND ${UPSLOPE_PYTHON} -B -m nanobind.stubgen --quiet --module upslope._core --output-file ${package}/_core.pyi)
add_custom_target(upslope_python ALL DEPENDS ${package}/_core.pyi)

# This is the last folder, so all else has been installed by then.
if(SKBUILD)
  install(TARGETS upslope_bindings LIBRARY DESTINATION .)
  install(FILES ${package}/_core.pyi DESTINATION .)
  install(CODE "execute_process(COMMAND env \"PATH=${PROJECT_SOURCE_DIR}/.deps/bin:$ENV{PATH}\"
    \"${PROJECT_SOURCE_DIR}/scripts/bundle-wheel\" \"${PROJECT_BINARY_DIR}\" \"\${CMAKE_INSTALL_PREFIX}\" COMMAND_ERROR_IS_FATAL ANY)")
endif()

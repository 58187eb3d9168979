find_package(CLI11 2 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(upslope_commands OBJECT ${sources})
upslope_compile_by_folder(upslope_commands)
# CLI11 is slow to compile.
set_source_files_properties(command_line.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
target_link_libraries(upslope_commands PUBLIC upslope PRIVATE CLI11::CLI11)
add_dependencies(upslope_commands upslope_platforms)

# The commands are apart from the program, so that a test can link the same program with one more model family.
add_executable(upslope_program)
set_target_properties(upslope_program PROPERTIES OUTPUT_NAME upslope)
target_link_libraries(upslope_program PRIVATE upslope_commands)
install(TARGETS upslope_program RUNTIME DESTINATION bin)
if(UPSLOPE_SERVER)
  add_subdirectory(serve)
endif()

# The program finds the demo model, and the ffmpeg that was installed for it, relative to itself.
set(demo_model ${PROJECT_SOURCE_DIR}/models/wan-shapes)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/upslope ${PROJECT_BINARY_DIR}/libexec/upslope)
file(CREATE_LINK ${demo_model} ${PROJECT_BINARY_DIR}/share/upslope/wan-shapes SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/.deps/bin/ffmpeg ${PROJECT_BINARY_DIR}/libexec/upslope/ffmpeg SYMBOLIC)
install(DIRECTORY ${demo_model} DESTINATION share/upslope)

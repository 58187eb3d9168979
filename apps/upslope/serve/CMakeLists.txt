# cpp-httplib's CMake package is not used, since it would link OpenSSL and compressors that the server does not need.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(upslope_server STATIC ${sources})
upslope_compile_by_folder(upslope_server)
# cpp-httplib is slow to compile.
set_source_files_properties(http.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
target_include_directories(upslope_server PRIVATE ..)
target_include_directories(upslope_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
target_compile_options(upslope_server PRIVATE -Og)  # A job's time goes elsewhere.
target_link_libraries(upslope_server PRIVATE upslope)
target_link_libraries(upslope_commands PRIVATE upslope_server)
target_compile_definitions(upslope_server INTERFACE UPSLOPE_SERVER)

file(GLOB embedded CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     openapi.json page/*.html page/*.css page/*.js page/*.svg)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${embedded}" -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp -P embed.cmake
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS embed.cmake ${embedded}
  VERBATIM)
target_sources(upslope_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)

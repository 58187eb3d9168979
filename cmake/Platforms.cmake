add_custom_target(upslope_platforms)

# What `upslope plan` assumes of a platform's devices. It is there even where the plug-in is not built.
function(upslope_add_hardware name)
  set(file share/upslope/hardware/${name}.json)
  configure_file(hardware.json ${PROJECT_BINARY_DIR}/${file} COPYONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${file} DESTINATION share/upslope/hardware)
endfunction()

# Builds the calling folder as the plug-in lib/upslope/ORDER-NAME.so. `--device auto` tries the lowest ORDER first.
# It is not opened on a host that lacks the library DRIVER.
function(upslope_add_platform name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ORDER;DRIVER" "")
  file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu)
  add_library(upslope_${name} MODULE ${sources})
  set_target_properties(upslope_${name} PROPERTIES
    PREFIX ${arg_ORDER}-
    OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/upslope
    CXX_VISIBILITY_PRESET hidden)
  target_include_directories(upslope_${name} PRIVATE ${PROJECT_SOURCE_DIR}/platforms)
  target_link_libraries(upslope_${name} PRIVATE upslope_core)
  if(NOT UPSLOPE_SANITIZE)
    target_link_options(upslope_${name} PRIVATE LINKER:--no-undefined)
  endif()
  add_dependencies(upslope_platforms upslope_${name})
  install(TARGETS upslope_${name} LIBRARY DESTINATION lib/upslope)
  if(arg_DRIVER)
    set(note ${PROJECT_BINARY_DIR}/lib/upslope/${arg_ORDER}-${name}.driver)
    file(WRITE ${note} "${arg_DRIVER}\n")
    install(FILES ${note} DESTINATION lib/upslope)
  endif()
endfunction()

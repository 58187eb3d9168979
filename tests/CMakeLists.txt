find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Only the product's lines are counted: counters would slow the emulator's loops.
get_directory_property(options COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX --coverage)
set_property(DIRECTORY PROPERTY COMPILE_OPTIONS ${options})

add_subdirectory(cann_emulator)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/tests/(cann_emulator|fuzz)/")
add_executable(upslope_tests ${sources})
upslope_compile_by_folder(upslope_tests)
target_include_directories(upslope_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(upslope_tests PRIVATE upslope GTest::gtest_main)
target_compile_options(upslope_tests PRIVATE -Og)
add_dependencies(upslope_tests upslope_program cann_emulator)

function(add_suite label filter)
  gtest_discover_tests(upslope_tests TEST_FILTER ${filter} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 600 LABELS ${label})
endfunction()

# A test's label follows from how its name begins. The rest are "unit".
set(labels distributed debug onnx)
set(filters Distributed*:SlowDistributed*:Communicators*:ParallelModes*:ManyDevices* Debug*:SlowDebug* Onnx*:SlowOnnx*)
foreach(label filter IN ZIP_LISTS labels filters)
  add_suite(${label} ${filter})
endforeach()
list(JOIN filters : labelled)
add_suite(unit -${labelled})

file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/data ${PROJECT_BINARY_DIR}/share/upslope/test-data SYMBOLIC)
install(TARGETS upslope_tests RUNTIME DESTINATION bin COMPONENT tests EXCLUDE_FROM_ALL)
install(DIRECTORY data/ DESTINATION share/upslope/test-data COMPONENT tests EXCLUDE_FROM_ALL)

# A file is a test, whose label follows from its name. Cases called test_slow_* are a test of their own.
if(TARGET upslope_python)
  set(pytest ${UPSLOPE_PYTHON} -B -m pytest --quiet -rs -p no:cacheprovider)
  file(GLOB files CONFIGURE_DEPENDS python/test_*.py)
  foreach(file IN LISTS files)
    string(REGEX REPLACE ".*/test_(.*)\\.py" "\\1" name ${file})
    string(REGEX MATCH "^[a-z]+" label ${name})
    if(NOT label IN_LIST labels)
      set(label unit)
    endif()
    add_test(NAME Python.${name} COMMAND ${pytest} -k "not test_slow" ${file})
    set_tests_properties(Python.${name} PROPERTIES LABELS ${label})
  endforeach()
  add_test(NAME SlowPython COMMAND ${pytest} -k test_slow ${CMAKE_CURRENT_SOURCE_DIR}/python)
  get_directory_property(added TESTS)
  set_tests_properties(${added} PROPERTIES TIMEOUT 900 ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/lib/python)
endif()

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

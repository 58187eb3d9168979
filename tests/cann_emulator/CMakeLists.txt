# The emulator's libraries, laid out as CANN 8.1, 9.0 and 9.1 install theirs. Each source is compiled once.

find_package(Threads REQUIRED)

function(cann_objects name)
  add_library(cann_${name} OBJECT ${ARGN})
  upslope_compile_by_folder(cann_${name})
  target_include_directories(cann_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(cann_${name} PRIVATE -O1)
endfunction()

cann_objects(runtime runtime/copies.cpp runtime/events.cpp runtime/memory.cpp runtime/refusal.cpp
  runtime/state.cpp runtime/stream.cpp)
cann_objects(base base/arithmetic.cpp base/call.cpp base/descriptors.cpp base/staging.cpp base/view.cpp)
cann_objects(math operators/elementwise.cpp operators/reductions.cpp operators/sort.cpp)
cann_objects(nn operators/activations.cpp operators/adam.cpp operators/convolution.cpp operators/embedding.cpp
  operators/matmul.cpp operators/norms.cpp operators/product.cpp operators/quantized.cpp operators/scatter.cpp)
cann_objects(transformer operators/attention.cpp operators/attention_mask.cpp operators/experts.cpp
  operators/inference_attention.cpp operators/matmul_all_reduce.cpp)
cann_objects(hccl hccl/calls.cpp hccl/deadlock.cpp hccl/group.cpp hccl/transfer.cpp hccl/schedule.cpp hccl/sockets.cpp)
cann_objects(later_nn operators/ada_layer_norm.cpp operators/later_products.cpp)
cann_objects(later_transformer operators/rotary.cpp operators/sparse_attention.cpp)
cann_objects(latest_nn operators/rotate_quant.cpp)
cann_objects(retired operators/retired.cpp)
set_source_files_properties(base/arithmetic.cpp base/view.cpp operators/convolution.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_custom_target(cann_emulator ALL)

# Makes the target ${root}_${name}, from object libraries and the libraries that it needs.
function(cann_library root name)
  set(target ${root}_${name})
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE ${ARGN})
  # Never unloaded, since queued work points into the library that queued it.
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${root}/lib64
    INSTALL_RPATH "$ORIGIN;${CMAKE_INSTALL_RPATH}"
    LINK_DEPENDS ${exports})
  add_dependencies(cann_emulator ${target})
  install(TARGETS ${target} LIBRARY DESTINATION ${root}/lib64 COMPONENT tests EXCLUDE_FROM_ALL)
endfunction()

set(roots cann_emulator_8 cann_emulator cann_emulator_9_1)
set(releases 8.1.RC1 9.0.0 9.1.0)
foreach(root release IN ZIP_LISTS roots releases)
  cann_objects(release_${release} runtime/release.cpp)
  target_compile_definitions(cann_release_${release} PRIVATE CANN_RELEASE="${release}" CANN_IS_8=$<VERSION_LESS:${release},9>)
  cann_library(${root} ascendcl cann_runtime cann_release_${release} Threads::Threads)
  cann_library(${root} nnopbase cann_base ${root}_ascendcl)
  cann_library(${root} hccl cann_hccl ${root}_nnopbase ${root}_ascendcl Threads::Threads)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${root}/opp)
  install(DIRECTORY DESTINATION ${root}/opp COMPONENT tests EXCLUDE_FROM_ALL)
endforeach()

foreach(root cann_emulator cann_emulator_9_1)
  set(below ${root}_nnopbase ${root}_ascendcl)
  cann_library(${root} opapi_math cann_math ${below})
  cann_library(${root} opapi_nn cann_nn cann_later_nn ${below})
  cann_library(${root} opapi_transformer cann_transformer cann_later_transformer ${root}_hccl ${below})
endforeach()
target_link_libraries(cann_emulator_9_1_opapi_nn PRIVATE cann_latest_nn)
cann_library(cann_emulator_8 opapi cann_math cann_nn cann_transformer cann_retired
  cann_emulator_8_hccl cann_emulator_8_nnopbase cann_emulator_8_ascendcl)

# Laid out as a project's package of operators is.
set(below cann_emulator_nnopbase cann_emulator_ascendcl)
cann_objects(custom operators/dispatch_ffn_combine.cpp operators/laser_attention.cpp)
cann_library(cann_emulator cust_opapi cann_custom cann_emulator_hccl cann_emulator_opapi_transformer ${below})
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/cann_emulator/opp/op_api)
file(CREATE_LINK ../../lib64 ${PROJECT_BINARY_DIR}/cann_emulator/opp/op_api/lib SYMBOLIC)

add_executable(cann_emulator_tests capture_test.cpp counts_test.cpp experts_test.cpp hccl_test.cpp limits_test.cpp
  rules_test.cpp training_test.cpp values_test.cpp)
upslope_compile_by_folder(cann_emulator_tests)
target_include_directories(cann_emulator_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(cann_emulator_tests PRIVATE -O0)
target_link_libraries(cann_emulator_tests PRIVATE cann_emulator_hccl cann_emulator_cust_opapi
  cann_emulator_opapi_math cann_emulator_opapi_nn cann_emulator_opapi_transformer ${below} GTest::gtest_main)
set_target_properties(cann_emulator_tests PROPERTIES INSTALL_RPATH "$ORIGIN/../cann_emulator/lib64;${CMAKE_INSTALL_RPATH}")
gtest_discover_tests(cann_emulator_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
set_property(DIRECTORY PROPERTY LABELS unit tier:default on:emulator)

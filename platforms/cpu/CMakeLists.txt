upslope_add_hardware(cpu)

find_package(dnnl 3 CONFIG REQUIRED)
find_package(hwy 1.2 CONFIG REQUIRED)

upslope_add_platform(cpu ORDER 90)
target_link_libraries(upslope_cpu PRIVATE DNNL::dnnl hwy::hwy -fopenmp)
target_compile_options(upslope_cpu PRIVATE -fopenmp)
# AVX-512, AVX2, NEON and one baseline. The register tiles need vectors of a known size, which rules out SVE.
set(unused HWY_SSSE3|HWY_SSE4|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)
file(GLOB sources *.cpp)
set_source_files_properties(${sources} PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused}|HWY_AVX3_DL)")
# The int8 products have one more form, with VNNI.
set_source_files_properties(quantized.cpp experts.cpp PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused})")

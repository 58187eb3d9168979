upslope_add_hardware(cuda)

set(UPSLOPE_CUDA AUTO CACHE STRING "Build the cuda platform: ON, OFF, or AUTO for where its libraries are")
set(UPSLOPE_CUDA_ARCHITECTURES "" CACHE STRING "What the portable kernels are compiled for; by default, this machine's cards")
if(NOT UPSLOPE_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_BIN_DIR}/.. PATH_SUFFIXES lib64 lib)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h)
foreach(need CUDAToolkit_FOUND CUDNN_INCLUDE_DIR CUDNN_LIBRARY CUDNN_FRONTEND_INCLUDE_DIR)
  if(NOT ${need} AND UPSLOPE_CUDA STREQUAL AUTO)
    message(STATUS "Leaving out the cuda platform: ${need} is not set")
    return()
  elseif(NOT ${need})
    message(FATAL_ERROR "The cuda platform needs the CUDA toolkit, cuDNN and cudnn-frontend, but ${need} is not set")
  endif()
endforeach()

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  message(FATAL_ERROR "The cuda platform needs CMake 3.25.2 for C++20. Run `make`, which installs one, or give -DUPSLOPE_CUDA=OFF")
endif()

include(architectures.cmake)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
enable_language(CUDA)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--extended-lambda;--expt-relaxed-constexpr;-Xcompiler=-fvisibility=hidden>")

# These exist for one architecture, whatever the rest are compiled for.
file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cu hopper/*.cpp)
add_library(upslope_cuda_hopper OBJECT ${hopper_sources})
set_target_properties(upslope_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_include_directories(upslope_cuda_hopper PRIVATE ${PROJECT_SOURCE_DIR}/platforms)
target_link_libraries(upslope_cuda_hopper PRIVATE upslope_core CUDA::toolkit)

upslope_add_platform(cuda ORDER 10 DRIVER libcuda.so.1)
target_sources(upslope_cuda PRIVATE ampere/attention.cu)
target_include_directories(upslope_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
target_link_libraries(upslope_cuda PRIVATE upslope_cuda_hopper CUDA::cudart_static CUDA::cublasLt CUDA::nvrtc ${CUDNN_LIBRARY})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(platform.cpp PROPERTIES COMPILE_DEFINITIONS "UPSLOPE_ARCHITECTURES=\"${architectures}\"")
set_source_files_properties(cudnn_graphs.cpp PROPERTIES COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O1)

# Only NCCL's header is needed here: the library is opened for several cards.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${CUDAToolkit_BIN_DIR}/.. PATH_SUFFIXES lib64 lib)
if(NCCL_INCLUDE_DIR)
  target_include_directories(upslope_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  set_source_files_properties(nccl_group.cpp PROPERTIES COMPILE_DEFINITIONS UPSLOPE_NCCL)
else()
  message(STATUS "There is no nccl.h: several cards will talk through the host only")
endif()

# These are opened by name, so `make dist` cannot find them by following links.
cmake_path(GET CUDNN_LIBRARY PARENT_PATH cudnn_folder)
cmake_path(GET CUDA_nvrtc_LIBRARY PARENT_PATH nvrtc_folder)
file(GLOB opened_by_name ${cudnn_folder}/libcudnn_*.so.9 ${nvrtc_folder}/libnvrtc-builtins.so.*.*)
if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  list(APPEND opened_by_name ${NCCL_LIBRARY})
endif()
list(JOIN opened_by_name "\n" lines)
file(WRITE ${PROJECT_BINARY_DIR}/opened-by-name/cuda.txt "${lines}\n")

# Where the wheels of the extra [cuda] put them, in site-packages.
file(WRITE ${PROJECT_BINARY_DIR}/wheel-folders/cuda.txt "nvidia/cu13/lib\nnvidia/cudnn/lib\nnvidia/nccl/lib\n")

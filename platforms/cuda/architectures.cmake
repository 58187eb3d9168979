# Sets CMAKE_CUDA_ARCHITECTURES: to those that were asked for, or else to those of this machine's cards.
# CMake's own `native` fails on a machine with no card, and with a card that is newer than the toolkit.

set(CMAKE_CUDA_ARCHITECTURES ${UPSLOPE_CUDA_ARCHITECTURES})
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
  string(REPLACE "." "" cards "${cards}")
  string(REPLACE "\n" ";" cards "${cards}")
  foreach(card IN LISTS cards)
    if(card GREATER_EQUAL 80)
      if(NOT known MATCHES "sm_${card}\n")
        set(card 80)  # the driver compiles its PTX
      endif()
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${card})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80)
endif()
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")

# Cross-compiles for aarch64 with what scripts/install-aarch64 put in .deps/aarch64.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)

cmake_path(SET deps NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../.deps)
set(CMAKE_CXX_COMPILER ${deps}/aarch64/tools/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_PREFIX_PATH ${deps}/aarch64/conda ${deps}/aarch64/debian/usr)
# A cross linker reads run paths as places in its sysroot, and so misses the libraries' own libraries.
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,-rpath-link,${deps}/aarch64/conda/lib)

# Nothing of this machine's may be found, but CLI11, which is headers only.
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
set(CMAKE_FIND_USE_CMAKE_ENVIRONMENT_PATH OFF)
set(CMAKE_FIND_ROOT_PATH ${deps})
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(CLI11_DIR ${deps}/host/share/cmake/CLI11)

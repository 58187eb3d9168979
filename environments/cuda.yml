# NVIDIA's compiler and libraries, for `make CUDA=ON` on a machine that has no nvcc.
channels:
  - conda-forge
dependencies:
  - cuda-version=13
  - cuda-nvcc-tools
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvrtc-dev
  - libcublas-dev
  - cudnn=9

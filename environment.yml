# What the program and its tests are built from. `make` installs it into .deps/host.
channels:
  - conda-forge
dependencies:
  - cmake>=3.25
  - ninja
  - ccache
  - patchelf
  - onednn=3.13.*=omp*
  - libhwy=1.4
  - libsentencepiece=0.2.1
  - libutf8proc=2.11
  - pcre2=10
  - nlohmann_json=3.12
  - cli11=2
  - fmt=12
  - libpng=1.6
  - libjpeg-turbo=3
  - libwebp-base=1
  - zlib=1
  - miniz=3
  - xxhash=0.8
  - libcurl=8
  - openssl=3
  - openmpi=5
  - gtest>=1.17
  - cpp-httplib=0.43  # the server reads its sockets through classes that are not a stable interface
  - libonnx=1.22
  - libparquet=25.*=*cpu

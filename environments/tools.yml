# Linters, what CI's scripts call, and the clients that fetch cudnn-frontend's headers and the tests' model.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - huggingface_hub
  - clang-format=22
  - clang-tools=22
  - clang-22  # the compiler's own headers, for clang-tidy
  - llvm-openmp
  - ruff
  - mypy
  - actionlint>=1.7.12
  - shellcheck
  - gcovr=8.3
  - jq

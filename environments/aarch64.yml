# The cross compiler and the processor emulator of `make test-aarch64`. scripts/install-aarch64 adds the libraries.
channels:
  - conda-forge
dependencies:
  - gxx_impl_linux-aarch64=14
  - sysroot_linux-aarch64=2.39  # Debian's libraries need glibc 2.38
  - qemu-execve-aarch64

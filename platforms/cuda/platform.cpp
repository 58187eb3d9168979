#include "upslope/core/platform.h"

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <mutex>

#include "cuda/architectures.h"
#include "cuda/experts.h"
#include "cuda/kernels.h"
#include "cuda/nccl_group.h"
#include "cuda/runtime.h"
#include "upslope/core/build_id.h"
#include "upslope/core/environment.h"
#include "upslope/core/error.h"

namespace upslope::cuda {
namespace {

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describing the device");
  return properties;
}

bool uses_hopper_kernels(const cudaDeviceProp& properties) {
  return properties.major == 9 && !switched_on("UPSLOPE_CUDA_PORTABLE");
}

DeviceTraits describe(int index) {
  const cudaDeviceProp properties = properties_of(index);
  return {.name = fmt::format("cuda:{}", index),
          .description = fmt::format("{}, sm_{}{}, {} kernels", &properties.name[0], properties.major, properties.minor,
                                     uses_hopper_kernels(properties) ? "Hopper" : "portable"),
          .default_dtype = DType::bf16,
          .maps_weights = false,
          .fuses_linears = uses_hopper_kernels(properties)};
}

/// Returns why the kernels cannot run on this GPU, or an empty string if they can.
std::string why_unsupported(int index) {
  const cudaDeviceProp properties = properties_of(index);
  const int card = (10 * properties.major) + properties.minor;
  const std::string name = fmt::format("{} is sm_{}", &properties.name[0], card);
  if (card < 80) return name + ", but Upslope needs sm_80 (Ampere) or later";
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  const KernelCode code = code_for(card, UPSLOPE_ARCHITECTURES);
  // A driver compiles no PTX from a toolkit that is newer than itself.
  if (code == KernelCode::cubin || (code == KernelCode::ptx && driver >= CUDART_VERSION)) return "";
  const std::string or_update = fmt::format(", or update the driver from CUDA {}.{} to {}.{}", driver / 1000,
                                            driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  return fmt::format("{}, but this build has kernels for {}. Build with -DUPSLOPE_CUDA_ARCHITECTURES={}{}", name,
                     UPSLOPE_ARCHITECTURES, card, code == KernelCode::ptx ? or_update : "");
}

/// Returns the host memory available without swapping, or 0 if it is unknown.
size_t host_bytes_available() {
  std::ifstream words("/proc/meminfo");
  size_t kibibytes = 0;
  for (std::string word; words >> word;) {
    if (word == "MemAvailable:") words >> kibibytes;
  }
  return kibibytes * 1024;
}

class CardMemory final : public CardMemorySource {
 public:
  explicit CardMemory(int device) : device_(device), is_integrated_(properties_of(device).integrated != 0) {}

  void* allocate(size_t bytes) override {
    check(cudaSetDevice(device_), "choosing the device");
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    cudaGetLastError();  // Clear the error, or the next launch would report it.
    require<OutOfMemory>(status != cudaErrorMemoryAllocation, "cudaMalloc: {}", cudaGetErrorString(status));
    check(status, "allocating memory");
    return data;
  }

 private:
  Usage usage() override {
    check(cudaSetDevice(device_), "choosing the device");
    Usage usage{};
    check(cudaMemGetInfo(&usage.free, &usage.total), "measuring memory");
    // An integrated GPU shares the host's memory, and CUDA counts the page cache as used.
    if (is_integrated_) usage.free = std::clamp(host_bytes_available(), usage.free, usage.total);
    return usage;
  }

  void free_when_idle(void* data) override {
    check(cudaDeviceSynchronize(), "running queued work");
    check(cudaFree(data), "freeing memory");
  }

  int device_;
  bool is_integrated_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index)
      : Device(describe(index), std::make_unique<CardMemory>(index)),
        index_(index),
        compute_(index),
        copy_(index),
        collectives_(index, /*high_priority=*/true) {
    add_elementwise_kernels(portable_);
    add_reduction_kernels(portable_);
    add_norm_kernels(portable_);
    add_group_norm_kernels(portable_);
    add_activation_kernels(portable_);
    add_update_kernels(portable_);
    add_rotation_kernels(portable_);
    add_column_sum_kernels(portable_);
    add_norm_backward_kernels(portable_);
    add_softmax_kernels(portable_);
    add_cross_entropy_kernels(portable_);
    add_unpack_kernels(portable_);
    add_cublas_kernels(portable_);
    add_cudnn_kernels(portable_);
    add_block_choice_kernels(portable_);
    add_expert_kernels(portable_);
    const cudaDeviceProp properties = properties_of(index);
    add_quantized_kernels(portable_, std::pair(properties.major, properties.minor) >= std::pair(8, 9));
    if (properties.major == 9 || properties.major == 10) add_packed_attention_kernels(portable_);
    if (uses_hopper_kernels(properties)) {
      add_hopper_kernels(tuned_);
    } else if (properties.major != 10 && properties.major != 11) {  // There cuDNN has far faster instructions.
      ampere::add_attention(portable_);
    }
  }

  Stream& compute_stream() override { return compute_; }
  Stream& copy_stream() override { return copy_; }
  Stream& adopted_stream(uintptr_t handle) override {
    const std::scoped_lock lock(mutex_);
    return adopted_.try_emplace(handle, index_, std::bit_cast<cudaStream_t>(handle)).first->second;
  }
  CudaStream& collective_stream() { return collectives_; }

  bool run(const Call& call) override {
    compute_.handle();  // libraries make their handles on the current device
    return launched(call,
                    (traits().fuses_linears && hopper::run_linear(call)) || tuned_.run(call) || portable_.run(call));
  }

  bool run_together(const Call& first, const Call& second) override {
    compute_.handle();
    return launched(first, hopper::run_linears(first, second));
  }

 private:
  static bool launched(const Call& call, bool ran) {
    if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
      check(status, fmt::format("launching {}", call.name));
    }
    return ran;
  }

  int index_;
  std::mutex mutex_;
  std::map<uintptr_t, CudaStream> adopted_;
  CudaStream compute_;
  CudaStream copy_;
  CudaStream collectives_;  // This has high priority, so that a long kernel does not stall the peers.
  KernelTable tuned_;
  KernelTable portable_;
};

class CudaPlatform final : public Platform {
 public:
  int device_count() override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    require<Error>(status != cudaErrorInsufficientDriver && status != cudaErrorStubLibrary,
                   "there is no NVIDIA driver, or it is too old for CUDA {}", CUDART_VERSION / 1000);
    check(status, "looking for a device");
    // An old card for the display must not hide the others.
    for (int index = 1; index < count; ++index) {
      if (why_unsupported(index).empty()) return count;
    }
    require_supported(0);
    return count;
  }

  Device& device(int index, const DeviceOptions& /*options*/) override {
    require_supported(index);
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<CudaDevice>& device = devices_[index];
    if (!device) device = std::make_unique<CudaDevice>(index);
    return *device;
  }

  std::string device_identity(int index) override {
    const auto uuid = std::bit_cast<std::array<uint64_t, 2>>(properties_of(index).uuid);
    return fmt::format("{:x}-{:x}", uuid[0], uuid[1]);
  }

  std::unique_ptr<Collectives> connect(Device& device, HostCommunicator& ranks) override {
    return connect_nccl(dynamic_cast<CudaDevice&>(device).collective_stream(), ranks);
  }

 private:
  static void require_supported(int index) {
    const std::string reason = why_unsupported(index);
    require_input(reason.empty(), "{}", reason);
  }

  std::mutex mutex_;
  std::map<int, std::unique_ptr<CudaDevice>> devices_;
};

Platform& platform() {
  static auto* const platform = new CudaPlatform();  // never destroyed: the driver may be gone first
  return *platform;
}

}  // namespace
}  // namespace upslope::cuda

const upslope::Plugin upslope_plugin{UPSLOPE_BUILD_ID, upslope::cuda::platform};

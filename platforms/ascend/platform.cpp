#include "upslope/core/platform.h"

#include <fmt/ranges.h>

#include <bit>
#include <cctype>
#include <map>
#include <mutex>
#include <sstream>

#include "ascend/hccl.h"
#include "ascend/kernels.h"
#include "ascend/operators.h"
#include "ascend/stream.h"
#include "upslope/core/build_id.h"
#include "upslope/core/copy.h"
#include "upslope/core/environment.h"

namespace upslope::ascend {
namespace {

/// The chip's name, if it is a 910B or a 910C. The first 910 also has a model called plain "Ascend910B".
/// It sets no device, or every rank of a job would hold a context on the first.
std::string served_chip() {
  const char* reported = need(cann::aclrtGetSocName)();
  std::string name = reported == nullptr ? "a chip with no name" : reported;
  constexpr std::string_view family = "Ascend910B";
  const bool is_910b = name.starts_with(family) && std::isdigit(static_cast<unsigned char>(name[family.size()])) != 0;
  require_input(is_910b || name.starts_with("Ascend910_93"),
                "{} is not served: Upslope needs bf16 and the fused operators of a 910B (Atlas A2) or 910C (Atlas A3)",
                name);
  return name;
}

class CardMemory final : public CardMemorySource {
 public:
  explicit CardMemory(int device) : device_(device) {}

  // Kernels read whole 32-byte blocks, and one more.
  size_t padded(size_t bytes) const override { return ((bytes + 31) / 32 * 32) + 32; }

  void* allocate(size_t bytes) override {
    use_device(device_);
    void* data = nullptr;
    const Status status = need(cann::aclrtMalloc)(&data, bytes, cann::huge_pages_first);
    if (status == cann::out_of_memory) throw OutOfMemory("aclrtMalloc: {}", recent_error());
    check(status, cann::aclrtMalloc.name);
    return data;
  }

 private:
  Usage usage() override {
    use_device(device_);
    Usage usage{};
    call(cann::aclrtGetMemInfo, cann::card_memory, &usage.free, &usage.total);
    return usage;
  }

  void free_when_idle(void* data) override {
    drain_device();  // aclrtFree waits for nothing
    call(cann::aclrtFree, data);
  }

  int device_;
};

struct Kernels {
  Kernels() {
    add_norm_kernels({&table, &composed});
    add_attention_kernels({&table, &composed});
    add_training_kernels({&table, &composed});
    add_elementwise_kernels(table);
    add_expert_kernels(table);
    add_fused_expert_kernels(table);
    add_product_kernels(table);
    add_lossy_kernels(table);
  }

  KernelTable table;
  std::vector<std::string_view> composed;  // for want of an operator
};

DeviceTraits describe(int index, const Kernels& kernels) {
  std::string description = served_chip();
  if (!kernels.composed.empty()) {
    description +=
        fmt::format(" (composed, for want of operators in this CANN: {})", fmt::join(kernels.composed, ", "));
  }
  return {.name = fmt::format("npu:{}", index),
          .description = description,
          .default_dtype = DType::bf16,
          .maps_weights = false};
}

class AscendDevice final : public Device {
 public:
  AscendDevice(int index, const Kernels& kernels)
      : Device(describe(index, kernels), std::make_unique<CardMemory>(index)),
        kernels_(&kernels),
        compute_(index),
        copy_(index) {
    call(cann::aclrtSetDeviceSatMode, cann::overflow_to_infinity);  // saturation would hide an overflow
  }

  Stream& compute_stream() override { return compute_; }
  Stream& copy_stream() override { return copy_; }
  Stream& adopted_stream(uintptr_t handle) override {
    const std::scoped_lock lock(mutex_);
    return adopted_.try_emplace(handle, compute_.device(), std::bit_cast<Handle>(handle)).first->second;
  }
  AscendStream& collective_stream() { return collectives_ ? *collectives_ : collectives_.emplace(compute_.device()); }

  Diagnostics diagnostics() override { return {.kernels = emulated_kernels()}; }

  bool run(const Call& call) override {
    compute_.handle();  // planning an operator needs the context too
    return kernels_->table.run(call);
  }

 private:
  const Kernels* kernels_;
  AscendStream compute_;
  AscendStream copy_;
  std::optional<AscendStream> collectives_;
  std::mutex mutex_;
  std::map<uintptr_t, AscendStream> adopted_;
};

class AscendPlatform final : public Platform {
 public:
  AscendPlatform() {
    try {
      if (const Status status = need(cann::aclInit)(nullptr); status != cann::already_started) check(status, "aclInit");
      call(cann::aclrtGetDeviceCount, &count_);
      require<Error>(count_ > 0, "CANN sees no device");
    } catch (const Error& error) {
      throw Error(
          "{}. Check the driver with `npu-smi info`; a container needs /dev/davinci* and /usr/local/Ascend/driver",
          error.what());
    }
    served_chip();
  }

  int device_count() override { return static_cast<int>(count_); }

  Device& device(int index, const DeviceOptions& /*options*/) override {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<AscendDevice>& device = devices_[index];
    if (!device) device = std::make_unique<AscendDevice>(index, kernels_);
    try {
      zeros({{1}, DType::f32}, *device);  // a missing kernel package shows only when an operator is planned
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      throw InputError("--device {} cannot compute: {}", device->name(), error.what());
    }
    return *device;
  }

  std::string device_identity(int index) override {
    std::istringstream visible{std::string(environment("ASCEND_RT_VISIBLE_DEVICES"))};
    std::string number;
    for (int i = 0; i <= index; ++i) {
      if (!std::getline(visible, number, ',')) return std::to_string(index);
    }
    return number;
  }

  std::unique_ptr<Collectives> connect(Device& device, HostCommunicator& ranks) override {
    return connect_hccl(dynamic_cast<AscendDevice&>(device).collective_stream(), ranks);
  }

 private:
  uint32_t count_ = 0;
  Kernels kernels_;
  std::mutex mutex_;
  std::map<int, std::unique_ptr<AscendDevice>> devices_;
};

Platform& platform() {
  static auto* const platform =
      new AscendPlatform();  // never destroyed: CANN must not be called from a static destructor
  return *platform;
}

}  // namespace
}  // namespace upslope::ascend

const upslope::Plugin upslope_plugin{UPSLOPE_BUILD_ID, upslope::ascend::platform};

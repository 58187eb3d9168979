#include "upslope/core/platform.h"

#include <fmt/ranges.h>

#include <algorithm>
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

/// A digit must follow "Ascend910B", because the unsupported first-generation 910 has a model of just that name.
void require_supported_chip() {
  const std::string& name = chip_name();
  constexpr std::string_view family = "Ascend910B";
  const bool is_910b = name.starts_with(family) && std::isdigit(static_cast<unsigned char>(name[family.size()])) != 0;
  require_input(
      is_910b || name.starts_with("Ascend910_93") || is_950(),
      "{} is not served: Upslope needs bf16 and the fused operators of a 910B (Atlas A2), a 910C (Atlas A3) or a 950",
      name);
}

class CardMemory final : public CardMemorySource {
 public:
  explicit CardMemory(int device) : device_(device) {}

  // CANN's kernels read whole 32-byte blocks, and may read one block past the end.
  size_t padded(size_t bytes) const override { return ((bytes + 31) / 32 * 32) + 32; }

  void* allocate(size_t bytes) override {
    const DeviceScope scope(device_);
    void* data = nullptr;
    const Status status = resolve(cann::aclrtMalloc)(&data, bytes, cann::huge_pages_first);
    if (status == cann::out_of_memory) throw OutOfMemory("aclrtMalloc: {}", recent_error());
    check(status, cann::aclrtMalloc.name);
    return data;
  }

 private:
  Usage usage() override {
    const DeviceScope scope(device_);
    Usage usage{};
    call(cann::aclrtGetMemInfo, cann::hbm_memory, &usage.free, &usage.total);
    return usage;
  }

  void free_when_idle(void* data) override {
    synchronize_device_noexcept(device_);  // aclrtFree does not wait for queued work
    const DeviceScope scope(device_);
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
    add_packed_attention_kernels(table);
    add_product_kernels(table);
    add_convolution_kernels(table);
    add_quantized_kernels(table);
    add_lossy_attention_kernels(table);
  }

  KernelTable table;
  std::vector<std::string_view> composed;  // the ops that run composed because this CANN lacks an operator
};

DeviceTraits describe(int index, const Kernels& kernels) {
  std::string description = chip_name();
  if (!kernels.composed.empty()) {
    description +=
        fmt::format(" (composed, for want of operators in this CANN: {})", fmt::join(kernels.composed, ", "));
  }
  return {.name = fmt::format("npu:{}", index),
          .description = description,
          .default_dtype = DType::bf16,
          .maps_weights = false,
          .copies_views = true,
          .spreads_rotation = is_installed(cann::aclnnRotaryPositionEmbedding),
          .bounds_fp8 = false};
}

bool writes_an_input(const Call& call) {
  return std::ranges::any_of(call.outputs, [&](const Tensor& y) {
    return std::ranges::any_of(call.inputs, [&](const Tensor& x) { return x.shares_storage(y); });
  });
}

class AscendDevice final : public Device {
 public:
  AscendDevice(int index, const Kernels& kernels, Tuning& tuning)
      : Device(describe(index, kernels), std::make_unique<CardMemory>(index)),
        kernels_(&kernels),
        tuning_(&tuning),
        compute_(index),
        copy_(index) {}

  Stream& compute_stream() override { return compute_; }
  Stream& copy_stream() override { return copy_; }
  Stream& adopted_stream(uintptr_t handle) override {
    const std::scoped_lock lock(mutex_);
    return adopted_.try_emplace(handle, compute_.device(), std::bit_cast<Handle>(handle)).first->second;
  }
  AscendStream& collective_stream() { return collectives_ ? *collectives_ : collectives_.emplace(compute_.device()); }

  // Biases are kept in fp32, because CANN's matmul would otherwise cast a bf16 bias at every call.
  Tensor prepare(const Weight& weight, WeightUse use, DType dtype) override {
    if (use == WeightUse::convolution) return weight.upload(*this, dtype).permute({0, 2, 3, 4, 1});  // stays NCDHW
    const Tensor tensor = Device::prepare(weight, use, dtype);
    return use == WeightUse::bias && dtype == DType::bf16 && has_mixed_dtype_matmul() ? cast(tensor, DType::f32)
                                                                                      : tensor;
  }

  Tensor arrange(const Tensor& matrix) override { return to_nz_if_tuned(matrix); }
  Tuning* tuning() override { return tuning_; }

  Diagnostics diagnostics() override {
    return {.versions = {{"cann", version_}}, .declined = fallback_reasons(), .kernels = emulated_kernels()};
  }

  // If an operator declines, the op runs in its composed form, unless the kernel may already have overwritten an input.
  bool run(const Call& call) override {
    const uint64_t before = launch_count();
    try {
      return kernels_->table.run(call);
    } catch (const Declined& refusal) {
      if (call.rules.compose == nullptr) throw;
      require<Error>(launch_count() == before || !writes_an_input(call), "{}. UPSLOPE_COMPOSE={} does without it",
                     refusal.what(), call.name);
      note_fallback(refusal);
      return false;
    }
  }

 private:
  const Kernels* kernels_;
  Tuning* tuning_;
  std::string version_ = cann_version();
  AscendStream compute_;
  AscendStream copy_;
  std::optional<AscendStream> collectives_;
  std::mutex mutex_;
  std::map<uintptr_t, AscendStream> adopted_;
};

void with_driver_remedy(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    throw Error(
        "{}. Check the driver with `npu-smi info`; a container needs /dev/davinci* and /usr/local/Ascend/driver",
        error.what());
  }
}

class AscendPlatform final : public Platform {
 public:
  // Nothing after start_cann may throw here, because only a platform that was constructed is shut down.
  AscendPlatform() { with_driver_remedy(start_cann); }

  int device_count() override {
    uint32_t count = 0;
    with_driver_remedy([&] {
      call(cann::aclrtGetDeviceCount, &count);
      require<Error>(count > 0, "CANN sees no device");
    });
    require_supported_chip();
    return static_cast<int>(count);
  }

  Device& device(int index, const DeviceOptions& /*options*/) override {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<AscendDevice>& device = devices_[index];
    if (!tuning_) tuning_.emplace(fmt::format("{}-cann-{}", chip_name(), cann_version()));
    if (!device) device = std::make_unique<AscendDevice>(index, kernels_, *tuning_);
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

  void shut_down() override { shut_down_cann(); }

 private:
  Kernels kernels_;
  std::optional<Tuning> tuning_;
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

#include "upslope/core/shape_device.h"

#include <cstring>

#include "upslope/core/lossy_attributes.h"

namespace upslope {
namespace {

/// Hands out addresses that are never read.
class Addresses final : public MemorySource {
 public:
  void* allocate(size_t bytes) override {
    const uintptr_t address = next_;
    next_ += ((bytes / alignment) + 1) * alignment;
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void release(void* /*data*/) noexcept override {}
  size_t free_bytes() override { return size_t{1} << 50; }
  size_t peak_bytes() override { return 0; }

 private:
  uintptr_t next_ = alignment;
};

DeviceTraits renamed(DeviceTraits traits) {
  traits.name = "shapes";
  traits.description = "shapes only";
  return traits;
}

}  // namespace

ShapeDevice::ShapeDevice(bool maps_weights) : ShapeDevice({"", "", DType::f32, maps_weights}) {}

ShapeDevice::ShapeDevice(DeviceTraits traits) : Device(renamed(std::move(traits)), std::make_unique<Addresses>()) {}

// Declines the attention calls that some cards run composed, so that a dry run counts the memory of their scores, or of
// their result before it is quantised.
bool ShapeDevice::run(const Call& call) {
  if (const auto* lossy = call.as<op::LossyAttention>()) return !lossy->gives_fp8;
  if (const auto* sparse = call.as<op::SparseAttention>()) return !sparse->gives_fp8 && !traits().copies_views;
  if (call.name != op::Attention::name || traits().maps_weights) return true;
  const Tensor& q = call.inputs[0];
  return q.dtype() != DType::f32 && q.size(3) <= 128 && !call.inputs[3];
}

Tensor ShapeDevice::prepare(const Weight& weight, WeightUse use, DType dtype) {
  const Spec spec{weight.shape(), use == WeightUse::precise ? DType::f32 : dtype};
  if (traits().maps_weights && use == WeightUse::matrix) {
    return {spec, *this, nullptr, weight.slices().front().memory};
  }
  const Tensor tensor(spec, *this);
  return use == WeightUse::convolution ? tensor.permute({0, 2, 3, 4, 1}) : tensor;
}

void ShapeDevice::IdleStream::download(void* to, const void* /*from*/, size_t bytes) { std::memset(to, 0, bytes); }

}  // namespace upslope

#include "upslope/core/device.h"

#include <utility>

#include "upslope/core/copy.h"
#include "upslope/core/environment.h"

namespace upslope {
namespace {
thread_local const StreamScope* innermost_scope = nullptr;
thread_local Lender* innermost_lender = nullptr;
}  // namespace

Device::Device(DeviceTraits traits, std::unique_ptr<MemorySource> memory)
    : traits_(std::move(traits)), pool_(std::move(memory), !switched_on("UPSLOPE_NO_MEMORY_CACHE")) {}

Stream& Device::stream() {
  for (const StreamScope* scope = innermost_scope; scope != nullptr; scope = scope->outer_) {
    if (scope->device_ == this) return *scope->stream_;
  }
  return compute_stream();
}

Tensor Device::prepare(const Weight& weight, WeightUse use, DType dtype) {
  const Tensor tensor = weight.upload(*this, use == WeightUse::precise ? DType::f32 : dtype);
  return use == WeightUse::convolution ? contiguous(tensor.permute({0, 2, 3, 4, 1})) : tensor;
}

StreamScope::StreamScope(Device& device, Stream& stream) : device_(&device), stream_(&stream), outer_(innermost_scope) {
  innermost_scope = this;
}

StreamScope::~StreamScope() { innermost_scope = outer_; }

Lender::Lender(Device& device) : device_(&device), outer_(std::exchange(innermost_lender, this)) {}

Lender::~Lender() { innermost_lender = outer_; }

Lender* Lender::of(const Device& device) {
  return innermost_lender != nullptr && innermost_lender->device_ == &device ? innermost_lender : nullptr;
}

}  // namespace upslope

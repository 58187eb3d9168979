#include "upslope/core/weight.h"

#include <algorithm>
#include <cstring>

#include "upslope/core/copy.h"
#include "upslope/core/device.h"
#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"

namespace upslope {
namespace {

template <class Bits>
bool any_exponent_is_full(std::span<const std::byte> bytes, Bits exponent) {
  bool found = false;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[at], sizeof(Bits));
    found |= (bits & exponent) == exponent;
  }
  return found;
}

}  // namespace

Weight::Weight(const Spec& spec, const std::byte* data, std::shared_ptr<const HostMemory> memory) : shape_(spec.shape) {
  const size_t bytes = static_cast<size_t>(shape_.count()) * size_of(spec.dtype);
  slices_.push_back({{data, bytes}, spec.dtype, shape_[0], std::move(memory)});
}

Weight Weight::stack(std::span<const Weight> parts) {
  require(!parts.empty(), "stack: there are no weights");
  Weight stacked = parts.front();
  for (const Weight& part : parts.subspan(1)) {
    require(part.shape_.without(0) == stacked.shape_.without(0), "stack: the rows of {} and {} differ", stacked.shape_,
            part.shape_);
    stacked.shape_[0] += part.shape_[0];
    stacked.slices_.insert(stacked.slices_.end(), part.slices_.begin(), part.slices_.end());
  }
  return stacked;
}

Weight Weight::rows(int64_t start, int64_t count) const {
  require(start >= 0 && count >= 0 && start + count <= shape_[0], "rows {} to {} are outside the weight {}", start,
          start + count, shape_);
  Weight part = *this;
  part.shape_[0] = count;
  part.slices_.clear();
  for (const Slice& slice : slices_) {
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t taken = std::min(start + count, slice.rows) - first;
    if (taken > 0) {
      const size_t row_bytes = slice.bytes.size() / slice.rows;
      part.slices_.push_back(
          {slice.bytes.subspan(first * row_bytes, taken * row_bytes), slice.dtype, taken, slice.memory});
    }
    start -= slice.rows;
  }
  return part;
}

Weight Weight::with_row_shape(Shape row_shape) const {
  row_shape.insert(0, shape_[0]);
  require(row_shape.count() == shape_.count(), "the weight {} cannot become {}", shape_, row_shape);
  Weight reshaped = *this;
  reshaped.shape_ = row_shape;
  return reshaped;
}

bool Weight::is_finite() const {
  return std::ranges::none_of(slices_, [](const Slice& slice) {
    if (slice.dtype == DType::f32) return any_exponent_is_full<uint32_t>(slice.bytes, 0x7f800000);
    return any_exponent_is_full<uint16_t>(slice.bytes, slice.dtype == DType::bf16 ? 0x7f80 : 0x7c00);
  });
}

Tensor Weight::upload(Device& device, DType dtype) const {
  throw_if_interrupted();
  Tensor whole({shape_, dtype}, device);
  int64_t start = 0;
  for (const Slice& slice : slices_) {
    const Tensor place = whole.narrow(0, start, slice.rows);
    const Tensor stored = slice.dtype == dtype ? place : Tensor({place.shape(), slice.dtype}, device);
    device.stream().upload(stored.data(), slice.bytes.data(), slice.bytes.size());
    if (slice.dtype != dtype) copy(stored, place);
    slice.memory->evict(slice.bytes);
    start += slice.rows;
  }
  return whole;
}

}  // namespace upslope

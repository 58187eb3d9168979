#include "upslope/core/weight.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "upslope/core/copy.h"
#include "upslope/core/decode.h"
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

bool is_finite(const Weight::Slice& slice, int64_t row_values) {
  if (slice.dtype == DType::f32) return !any_exponent_is_full<uint32_t>(slice.bytes, 0x7f800000);
  if (slice.encoding == Encoding::plain) {
    return !any_exponent_is_full<uint16_t>(slice.bytes, slice.dtype == DType::bf16 ? 0x7f80 : 0x7c00);
  }
  std::vector<float> values(static_cast<size_t>(row_values));
  for (int64_t row = 0; row < slice.rows; ++row) {
    slice.read(row, values);
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return false;
  }
  return true;
}

std::vector<float> values_of_row(const Weight& weight, int64_t row) {
  std::vector<float> values(static_cast<size_t>(weight.shape().without(0).count()));
  weight.rows(row, 1).slices()[0].read(0, values);
  return values;
}

std::optional<Quantization> quantization_of(const Weight::Slice& slice) {
  const auto& [blocks, rotation, columns] = slice.scaling;
  if (blocks || columns) return std::nullopt;
  if (slice.encoding == Encoding::int8) return Quantization(DType::i8, rotation);
  if (slice.encoding == Encoding::fp8_e4m3 && rotation == 0) return DType::fp8;
  return std::nullopt;
}

/// Keeps its value alive, and evicts nothing.
template <class T>
struct Holder final : HostMemory {
  explicit Holder(T value) : held(std::move(value)) {}
  T held;
};

}  // namespace

void Scaling::apply(int64_t row, std::span<float> values) const {
  if (blocks) decode::scale_runs(values, values_of_row(*blocks, row));
  decode::rotate_groups(values, rotation);
  if (columns) decode::scale_runs(values, values_of_row(*columns, 0));
}

void Weight::Slice::read(int64_t row, std::span<float> values) const {
  const auto* stored = reinterpret_cast<const uint8_t*>(&bytes[row * (bytes.size() / rows)]);
  if (encoding != Encoding::plain) {
    decode::run(encoding, stored, std::ssize(values), values.data());
  } else if (dtype == DType::f32) {
    std::memcpy(values.data(), stored, values.size_bytes());
  } else {
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t bits = stored[2 * i] | (uint32_t{stored[(2 * i) + 1]} << 8);
      values[i] = dtype == DType::bf16 ? std::bit_cast<float>(bits << 16) : decode::from_half(bits);
    }
  }
  if (!scales.empty()) decode::scale_runs(values, {&scales[row], 1});
  scaling.apply(row, values);
}

Weight::Weight(const Spec& spec, const std::byte* data, std::shared_ptr<const HostMemory> memory) : shape_(spec.shape) {
  const size_t bytes = static_cast<size_t>(shape_.count()) * size_of(spec.dtype);
  slices_.push_back({{data, bytes}, spec.dtype, shape_[0], std::move(memory)});
}

Weight::Weight(const Shape& shape, Encoding encoding, const std::byte* data, std::shared_ptr<const HostMemory> memory,
               std::vector<float> scales, Scaling scaling)
    : shape_(shape) {
  const BlockSize block = block_size(encoding);
  require(encoding != Encoding::plain && shape.without(0).count() % block.values == 0,
          "the rows of {} are not whole blocks of {}", shape, block.values);
  if (scales.size() == 1) scales.assign(static_cast<size_t>(shape[0]), float{scales[0]});
  require(scales.empty() || std::ssize(scales) == shape[0], "{} scales do not fit the rows of {}", scales.size(),
          shape);
  const auto bytes = static_cast<size_t>(shape.count() / block.values * block.bytes);
  slices_.push_back(
      {{data, bytes}, DType::u8, shape[0], std::move(memory), encoding, std::move(scales), std::move(scaling)});
}

Weight::Weight(const Shape& shape, std::vector<float> values) : shape_(shape) {
  require(std::ssize(values) == shape.count(), "{} values do not fill the weight {}", values.size(), shape);
  const auto memory = std::make_shared<Holder<std::vector<float>>>(std::move(values));
  slices_.push_back({std::as_bytes(std::span(memory->held)), DType::f32, shape[0], memory});
}

Weight Weight::stack(std::span<const Weight> parts) {
  require(!parts.empty(), "stack: there are no weights");
  Weight stacked = parts.front();
  for (const Weight& part : parts.subspan(1)) {
    require(part.shape_.without(0) == stacked.shape_.without(0), "stack: the rows of {} and {} differ", stacked.shape_,
            part.shape_);
    for (Update update : part.updates_) {
      update.first_row += stacked.shape_[0];
      stacked.updates_.push_back(std::move(update));
    }
    stacked.shape_[0] += part.shape_[0];
    stacked.slices_.insert(stacked.slices_.end(), part.slices_.begin(), part.slices_.end());
  }
  return stacked;
}

Weight Weight::rows(int64_t start, int64_t count) const {
  require(start >= 0 && count >= 0 && start + count <= shape_[0], "rows {} to {} are outside the weight {}", start,
          start + count, shape_);
  Weight part;
  part.shape_ = shape_.with(0, count);
  for (const Update& update : updates_) {
    const int64_t first = std::max(start, update.first_row);
    const int64_t taken = std::min(start + count, update.first_row + update.row_count()) - first;
    if (taken > 0) part.updates_.push_back(update.rows(first - update.first_row, taken, first - start));
  }
  for (const Slice& slice : slices_) {
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t taken = std::min(start + count, slice.rows) - first;
    if (taken > 0) {
      const size_t row_bytes = slice.bytes.size() / slice.rows;
      part.slices_.push_back({slice.bytes.subspan(first * row_bytes, taken * row_bytes), slice.dtype, taken,
                              slice.memory, slice.encoding});
      Slice& cut = part.slices_.back();
      if (!slice.scales.empty()) cut.scales.assign(&slice.scales[first], &slice.scales[first] + taken);
      cut.scaling = slice.scaling;
      if (cut.scaling.blocks) cut.scaling.blocks = std::make_shared<Weight>(cut.scaling.blocks->rows(first, taken));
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

Weight Weight::with_update(Update update) const {
  const bool fits = update.first_row >= 0 && update.first_row + update.row_count() <= shape_[0] &&
                    update.fits(shape_.without(0).count());
  require(fits, "an update of {} and {} at row {} does not fit the weight {}", update.up->shape_,
          (update.down ? update.down : update.up)->shape_, update.first_row, shape_);
  Weight updated = *this;
  updated.updates_.push_back(std::move(update));
  return updated;
}

Weight Weight::staying_resident() const {
  Weight same = *this;
  for (Slice& slice : same.slices_) slice.memory = std::make_shared<Holder<decltype(slice.memory)>>(slice.memory);
  for (Update& update : same.updates_) {
    std::shared_ptr<const Weight>& direction = update.magnitudes.direction;
    if (direction) direction = std::make_shared<Weight>(direction->staying_resident());
  }
  return same;
}

bool Weight::is_plain() const {
  return updates_.empty() && std::ranges::all_of(slices_, [](const Slice& s) { return s.encoding == Encoding::plain; });
}

std::optional<Quantization> Weight::quantization() const {
  if (slices_.empty()) return std::nullopt;
  const std::optional<Quantization> first = quantization_of(slices_[0]);
  return std::ranges::all_of(slices_, [&](const Slice& s) { return quantization_of(s) == first; }) ? first
                                                                                                   : std::nullopt;
}

bool Weight::is_finite() const {
  const int64_t row_values = shape_.without(0).count();
  return std::ranges::all_of(slices_, [&](const Slice& slice) { return upslope::is_finite(slice, row_values); }) &&
         std::ranges::all_of(updates_, &Update::is_finite);
}

Tensor Weight::upload(Device& device, DType dtype) const {
  throw_if_interrupted();
  require(is_plain(), "upload: the weight {} is packed or has updates", shape_);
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

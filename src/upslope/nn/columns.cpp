#include "upslope/nn/columns.h"

#include "upslope/core/decode.h"
#include "upslope/core/shape_device.h"

namespace upslope::nn {
namespace {

struct Bytes final : HostMemory {
  explicit Bytes(int64_t count) : data(new std::byte[count]) {}
  std::unique_ptr<std::byte[]> data;  // NOLINT(modernize-avoid-c-arrays): a vector would write every page
};

Weight cut(const Weight::Slice& slice, int64_t width, std::span<const Range> columns, bool has_values) {
  const bool is_plain = slice.encoding == Encoding::plain;
  const BlockSize stored = is_plain ? BlockSize{1, static_cast<int>(size_of(slice.dtype))} : block_size(slice.encoding);
  const bool must_decode = std::ranges::any_of(columns, [&](const Range& range) {
    return range.first % stored.values != 0 || range.count % stored.values != 0;
  });
  const BlockSize block = must_decode ? BlockSize{1, sizeof(float)} : stored;
  Shape shape{slice.rows, 0};
  for (const Range& range : columns) shape[1] += range.count;

  const auto memory = std::make_shared<Bytes>(shape.count() / block.values * block.bytes);
  std::vector<float> decoded(must_decode ? width : 0);
  std::byte* to = memory->data.get();
  for (int64_t row = 0; has_values && row < slice.rows; ++row) {
    const std::byte* from = &slice.bytes[row * width / stored.values * stored.bytes];
    if (must_decode) {
      decode::run(slice.encoding, reinterpret_cast<const uint8_t*>(from), width, decoded.data());
      for (float& value : decoded) value *= slice.scales.empty() ? 1 : slice.scales[row];
      from = reinterpret_cast<const std::byte*>(decoded.data());
    }
    for (const Range& range : columns) {
      to = std::copy_n(from + (range.first / block.values * block.bytes), range.count / block.values * block.bytes, to);
    }
  }
  if (has_values) slice.memory->evict(slice.bytes);
  if (is_plain || must_decode) return {{shape, is_plain ? slice.dtype : DType::f32}, memory->data.get(), memory};
  return {shape, slice.encoding, memory->data.get(), memory, slice.scales};
}

}  // namespace

Weight columns_of(const Weight& weight, std::span<const Range> columns, const Device& device) {
  const bool has_values = dynamic_cast<const ShapeDevice*>(&device) == nullptr;
  std::vector<Weight> parts;
  for (const Weight::Slice& slice : weight.slices()) {
    parts.push_back(cut(slice, weight.shape().without(0).count(), columns, has_values));
  }
  Weight result = Weight::stack(parts);
  for (Weight::Update update : weight.updates()) {
    std::shared_ptr<const Weight>& wide = update.down ? update.down : update.up;
    wide = std::make_shared<Weight>(columns_of(*wide, columns, device));
    result = result.with_update(update);
  }
  return result;
}

}  // namespace upslope::nn

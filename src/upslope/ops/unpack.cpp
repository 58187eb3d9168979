#include "upslope/ops/unpack.h"

#include <functional>

#include "upslope/core/copy.h"
#include "upslope/core/decode.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/gather.h"

namespace upslope {
namespace {

/// Blocks [count, bytes], read with no operation on bits: a byte is an index into a table of its meanings.
class PackedBlocks {
 public:
  explicit PackedBlocks(Tensor bytes) : bytes_(std::move(bytes)) {}

  /// fp32 [count, length]
  Tensor meanings(int64_t start, int64_t length, const std::function<float(uint8_t)>& meaning) const {
    std::array<float, 256> table{};
    for (size_t byte = 0; byte < table.size(); ++byte) table[byte] = meaning(static_cast<uint8_t>(byte));
    const Tensor indices = cast(bytes_.narrow(1, start, length), DType::i32);
    return gather(Tensor::from_host(table, {256, 1}, bytes_.device()), indices).flatten(1, 2);
  }

  Tensor signed_bytes(int64_t start, int64_t length) const {
    return meanings(start, length, [](uint8_t byte) { return static_cast<float>(decode::signed_at(&byte)); });
  }

  Tensor field(int64_t start, int64_t length, int shift, int width) const {
    return meanings(start, length, [=](uint8_t byte) { return static_cast<float>(decode::field(byte, shift, width)); });
  }

  /// Every field of `width` bits: the lowest of each byte in a run of `run` bytes, then the next lowest, and so on.
  Tensor fields(int64_t start, int64_t length, int64_t run, int width) const {
    std::vector<Tensor> layers;
    for (int shift = 0; shift < 8; shift += width)
      layers.push_back(field(start, length, shift, width).unflatten(1, {-1, run}));
    return concatenate(layers, 2).flatten(1, 2);
  }

  /// fp32 [count, 1]
  Tensor half(int64_t start) const { return cast(bytes_.narrow(1, start, 2).reinterpret(DType::f16), DType::f32); }

  /// fp32 [count, 8, 1]: see decode::six_bits.
  Tensor six_bits(int64_t which) const {
    const Tensor later = field(12, 4, static_cast<int>(4 * which), 4) + 16 * field(4 + (4 * which), 4, 6, 2);
    return (half(2 * which) * concatenate(std::array{field(4 + (4 * which), 4, 0, 6), later}, 1)).unsqueeze(2);
  }

  Tensor values(Encoding encoding) const {
    switch (encoding) {
      case Encoding::fp8_e4m3: return meanings(0, 1, decode::from_e4m3);
      case Encoding::fp8_e5m2: return meanings(0, 1, [](uint8_t byte) { return decode::from_half(byte << 8); });
      case Encoding::q8_0: return half(0) * signed_bytes(2, 32);
      case Encoding::q4_0: return half(0) * (fields(2, 16, 16, 4) + -8);
      case Encoding::q6_k: {
        const Tensor levels = fields(0, 128, 64, 4) + affine(fields(128, 64, 32, 2), 16, -32);
        return (half(208) * signed_bytes(192, 16)).unsqueeze(2) * levels.unflatten(1, {16, -1});
      }
      default: {
        const Tensor levels =
            encoding == Encoding::q4_k ? fields(16, 128, 32, 4) : fields(48, 128, 32, 4) + 16 * fields(16, 32, 32, 1);
        return six_bits(0) * levels.unflatten(1, {8, -1}) - six_bits(1);
      }
    }
  }

 private:
  Tensor bytes_;
};

}  // namespace

namespace op {

static Spec infer(const Unpack& op, const Tensor& packed, const Tensor& scales) {
  const BlockSize block = block_size(op.encoding);
  require(op.encoding != Encoding::plain && is_floating(op.output), "it turns packed values into floating ones");
  require(packed.dtype() == DType::u8 && packed.rank() == 2 && packed.size(1) % block.bytes == 0,
          "packed is {} {}, but must be uint8 rows of blocks of {}", packed.dtype(), packed.shape(), block.bytes);
  if (scales) require_spec("scales", scales, {{packed.size(0)}, DType::f32}, packed);
  return {packed.shape().with(1, packed.size(1) / block.bytes * block.values), op.output};
}

static Tensor compose(const Unpack& op, const Tensor& packed, const Tensor& scales) {
  const PackedBlocks blocks(contiguous(packed).unflatten(1, {-1, block_size(op.encoding).bytes}).flatten(0, 1));
  const Tensor values = blocks.values(op.encoding).reshape(infer(op, packed, scales).shape);
  return cast(scales ? values * scales.unsqueeze(1) : values, op.output);
}

}  // namespace op

void unpack(const Tensor& packed, Encoding encoding, const Tensor& scales, const Tensor& into) {
  dispatch_into(into, op::Unpack{encoding, into.dtype()}, packed, scales);
}

}  // namespace upslope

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

/// Decodes quantised blocks [count, bytes] without bitwise ops, by using each byte to index a lookup table.
class PackedBlocks {
 public:
  explicit PackedBlocks(Tensor bytes) : bytes_(std::move(bytes)) {}

  /// Maps a range of each block's bytes through `meaning`, giving fp32 [count, length].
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
  Tensor fields(int64_t start, int64_t length, int64_t run, int width,
                const std::function<int(int)>& level = std::identity()) const {
    std::vector<Tensor> layers;
    for (int shift = 0; shift < 8; shift += width) {
      const auto meaning = [&](uint8_t byte) { return static_cast<float>(level(decode::field(byte, shift, width))); };
      layers.push_back(meanings(start, length, meaning).unflatten(1, {-1, run}));
    }
    return concatenate(layers, 2).flatten(1, 2);
  }

  /// Decodes an encoding whose blocks are one byte each.
  template <Encoding E>
  Tensor numbers() const {
    std::vector<Tensor> places;
    places.reserve(block_size(E).values);
    for (int i = 0; i < block_size(E).values; ++i)
      places.push_back(meanings(0, 1, [=](uint8_t byte) { return decode::number_in<E>(byte, i); }));
    return places.size() == 1 ? places[0] : concatenate(places, 1);
  }

  Tensor five_bits(int64_t start) const { return fields(start + 4, 16, 16, 4) + 16 * fields(start, 4, 1, 1); }

  /// Reads each block's fp16 number at `start`, as fp32 [count, 1].
  Tensor half(int64_t start) const { return cast(bytes_.narrow(1, start, 2).reinterpret(DType::f16), DType::f32); }

  /// fp32 [count, 8, 1]: see decode::six_bits.
  Tensor six_bits(int64_t which) const {
    const Tensor later = field(12, 4, static_cast<int>(4 * which), 4) + 16 * field(4 + (4 * which), 4, 6, 2);
    return (half(2 * which) * concatenate(std::array{field(4 + (4 * which), 4, 0, 6), later}, 1)).unsqueeze(2);
  }

  Tensor values(Encoding encoding) const {
    switch (encoding) {
      case Encoding::fp8_e4m3: return numbers<Encoding::fp8_e4m3>();
      case Encoding::fp8_e5m2: return numbers<Encoding::fp8_e5m2>();
      case Encoding::fp8_e8m0: return numbers<Encoding::fp8_e8m0>();
      case Encoding::fp4_e2m1: return numbers<Encoding::fp4_e2m1>();
      case Encoding::int4: return numbers<Encoding::int4>();
      case Encoding::int8: return numbers<Encoding::int8>();
      case Encoding::q8_0: return half(0) * signed_bytes(2, 32);
      case Encoding::q4_0: return half(0) * (fields(2, 16, 16, 4) + -8);
      case Encoding::q4_1: return half(0) * fields(4, 16, 16, 4) + half(2);
      case Encoding::q5_0: return half(0) * (five_bits(2) + -16);
      case Encoding::q5_1: return half(0) * five_bits(4) + half(2);
      case Encoding::iq4_nl: return half(0) * fields(2, 16, 16, 4, decode::nonlinear_level);
      case Encoding::iq4_xs: {
        const Tensor steps = half(0) * (fields(4, 4, 1, 4) + affine(fields(2, 2, 1, 2), 16, -32));
        return steps.unsqueeze(2) * fields(8, 128, 16, 4, decode::nonlinear_level).unflatten(1, {8, -1});
      }
      case Encoding::q2_k: {
        const Tensor steps = (half(80) * field(0, 16, 0, 4)).unsqueeze(2);
        return steps * fields(16, 64, 32, 2).unflatten(1, {16, -1}) - (half(82) * field(0, 16, 4, 4)).unsqueeze(2);
      }
      case Encoding::q3_k: {
        const Tensor steps = half(108) * (fields(96, 8, 8, 4) + affine(fields(104, 4, 4, 2), 16, -32));
        const Tensor levels = fields(32, 64, 32, 2) + affine(fields(0, 32, 32, 1), 4, -4);
        return steps.unsqueeze(2) * levels.unflatten(1, {16, -1});
      }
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

Tensor rotated_groups(Tensor x, int64_t group) {
  for (int64_t stride = 1; stride < group; stride *= 4) {
    const auto [a, b, c, d] = x.reshape({x.count() / (4 * stride), 4 * stride}).chunk<4>(1);
    const Tensor half = 0.5F * ((a + b) + (c + d));
    x = concatenate(std::array{half - d, half - c, half - b, half - a}, 1).reshape(x.shape());
  }
  return x;
}

namespace op {

static Spec infer(const Unpack& op, const Tensor& packed, const Tensor& row_scales, const Tensor& block_scales,
                  const Tensor& column_scales) {
  const BlockSize block = block_size(op.encoding);
  require(op.encoding != Encoding::plain && is_floating(op.output), "it turns packed values into floating ones");
  require(packed.dtype() == DType::u8 && packed.rank() == 2 && packed.size(1) % block.bytes == 0,
          "packed is {} {}, but must be uint8 rows of blocks of {}", packed.dtype(), packed.shape(), block.bytes);
  const int64_t rows = packed.size(0);
  const int64_t width = packed.size(1) / block.bytes * block.values;
  if (row_scales) require_spec("row_scales", row_scales, {{rows}, DType::f32}, packed);
  if (column_scales) require_spec("column_scales", column_scales, {{width}, DType::f32}, packed);
  if (block_scales) {
    const int64_t blocks = block_scales.size(-1);
    require_spec("block_scales", block_scales, {{rows, blocks}, DType::f32}, packed);
    require(blocks > 0 && width % blocks == 0, "rows of {} values are not {} equal blocks", width, blocks);
  }
  require(op.rotation == 0 || is_rotation_group(op.rotation, width),
          "the rotation is {}, but must be a power of 4 that divides {}", op.rotation, width);
  return {{rows, width}, op.output};
}

static Tensor compose(const Unpack& op, const Tensor& packed, const Tensor& row_scales, const Tensor& block_scales,
                      const Tensor& column_scales) {
  const PackedBlocks blocks(contiguous(packed).unflatten(1, {-1, block_size(op.encoding).bytes}).flatten(0, 1));
  Tensor values = blocks.values(op.encoding).reshape(infer(op, packed, row_scales, block_scales, column_scales).shape);
  if (block_scales)
    values = (values.unflatten(1, {block_scales.size(1), -1}) * block_scales.unsqueeze(2)).flatten(1, 2);
  if (row_scales) values = values * row_scales.unsqueeze(1);
  values = rotated_groups(values, op.rotation);
  return cast(column_scales ? values * column_scales : values, op.output);
}

}  // namespace op

void unpack(const PackedRows& rows, const Tensor& into) {
  dispatch_into(into, op::Unpack{rows.encoding, into.dtype(), rows.rotation}, rows.bytes, rows.row_scales,
                rows.block_scales, rows.column_scales);
}

}  // namespace upslope

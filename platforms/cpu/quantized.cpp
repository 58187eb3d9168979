// int8 products, with exact sums.
//
// Without VNNI the quickest instruction multiplies unsigned by signed bytes and adds each two products in 16 bits,
// where they can saturate; oneDNN lets them. We make the weights unsigned, and split the few quads of activations that
// could saturate into two halves, of which the second is multiplied on its own.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>

#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "upslope/core/lossy_attributes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantized.cpp"
#include <hwy/foreach_target.h>

#include "cpu/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace upslope::cpu::HWY_NAMESPACE {
namespace {

static_assert(op::quantized_multiple % lanes == 0);

constexpr int64_t task_rows = 96;
constexpr int64_t task_columns = 256;
constexpr int64_t quad = 4;       // the neighbours that share a lane
constexpr int64_t quad_rows = 4;  // of a register tile, which needs more temporaries than one of floats
constexpr int16_t lift = 128;     // makes a weight unsigned

using Ints = hn::Vec<decltype(ints)>;
constexpr hn::Repartition<int16_t, Floats> shorts;
constexpr hn::Repartition<int8_t, Floats> signed_bytes;
constexpr hn::Repartition<uint8_t, Floats> unsigned_bytes;

/// Gives the row's scale.
float quantize_row(const float* x, int8_t* y, int64_t width) {
  auto peaks = hn::Zero(ints);  // as bits, a NaN is above every magnitude
  for (int64_t i = 0; i < width; i += lanes) {
    peaks = hn::Max(peaks, hn::BitCast(ints, hn::Abs(hn::LoadU(floats, x + i))));
  }
  const float scale = std::bit_cast<float>(hn::ReduceMax(ints, peaks)) / op::largest_of(DType::i8);
  const Vector divisor = splat(scale > 0 ? scale : 1);
  const hn::Rebind<int8_t, Floats> bytes;
  for (int64_t i = 0; i < width; i += lanes) {
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(hn::Div(hn::LoadU(floats, x + i), divisor))), bytes, y + i);
  }
  return scale;
}

/// Quantises prepare(row, values, buffer) for each row of x.
template <class Prepare>
void quantize_rows(const Tensor& x, const Tensor& values, const Tensor& scales, const Prepare& prepare) {
  const Tensor rows = as_rows(x);
  const int64_t width = rows.size(1);
  const int64_t stride = rows.stride(0);
  parallel_for(x.device(), rows.size(0), width, 2 * width, [&](int64_t row, float* scratch) {
    const float* prepared = prepare(row, Run(rows, row * stride, width).read(scratch), scratch + width);
    scales.data<float>()[row] = quantize_row(prepared, values.data<int8_t>() + (row * width), width);
  });
}

void quantize(const op::Quantize& /*op*/, const Tensor& x, const Tensor& values, const Tensor& scales) {
  quantize_rows(x, values, scales,
                [](int64_t /*row*/, const float* row_values, float* /*buffer*/) { return row_values; });
}

void norm_quantize(const op::NormQuantize& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                   const Tensor& values, const Tensor& scales) {
  const Tensor factors = contiguous(scale);
  const Tensor shifts = contiguous(shift);
  const int64_t tokens = x.size(1);
  const int64_t width = x.size(2);
  quantize_rows(x, values, scales, [&](int64_t row, const float* row_values, float* normed) {
    const int64_t at = row / tokens * width;
    math::layer_norm(row_values, factors.data<float>() + at, op.scale_offset, shifts.data<float>() + at, op.epsilon,
                     normed, width);
    return normed;
  });
}

HWY_INLINE int32_t quad_at(const int8_t* values) {
  int32_t word = 0;
  std::memcpy(&word, values, quad);
  return word;
}

HWY_INLINE auto pair_products(Ints weights, Ints x) {
  return hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(unsigned_bytes, weights), hn::BitCast(signed_bytes, x));
}

HWY_INLINE Ints quad_products(Ints weights, Ints x) {
  return hn::WidenMulPairwiseAdd(ints, pair_products(weights, x), hn::Set(shorts, 1));
}

/// Rows of activations as quads whose pairs add up to 128 at most, which cannot saturate.
class SafeRows {
 public:
  explicit SafeRows(const Tensor& x)
      : x_(x),
        stride_(round_up(x.size(1) / quad, lanes)),
        quads_({{x.size(0), stride_}, DType::i32}, x.device()),
        halved_(quads_.spec(), x.device()),
        notes_({{x.size(0), 2}, DType::i32}, x.device()) {
    parallel_for(x.device(), x.size(0), x.size(1), 0, [&](int64_t row, float* /*scratch*/) HWY_ATTR { prepare(row); });
  }

  const int32_t* quads(int64_t row) const { return quads_.data<int32_t>() + (row * stride_); }

  /// Adds the row's second halves times the panel to its sums, and takes the weights' lift out of them.
  void complete(int64_t row, const int32_t* panel, int32_t* sums) const {
    const Notes& notes = notes_.data<Notes>()[row];
    const int32_t* halved = halved_.data<int32_t>() + (row * stride_);
    const int32_t* firsts = quads(row);
    const int8_t* values = values_of(row);
    Ints totals[panel_vectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector's attributes
    HWY_UNROLL(4)
    for (int64_t i = 0; i < panel_vectors; ++i) {
      totals[i] = hn::Sub(hn::LoadU(ints, sums + (i * lanes)), hn::Mul(hn::Set(ints, notes.sum), hn::Set(ints, lift)));
    }
    for (const int64_t at : std::span(halved, notes.halved)) {
      const auto second = hn::Sub(hn::BitCast(signed_bytes, hn::Set(ints, quad_at(values + (at * quad)))),
                                  hn::BitCast(signed_bytes, hn::Set(ints, firsts[at])));
      HWY_UNROLL(4)
      for (int64_t i = 0; i < panel_vectors; ++i) {
        const Ints weights = hn::LoadU(ints, panel + (at * panel_width) + (i * lanes));
        totals[i] = hn::Add(totals[i], quad_products(weights, hn::BitCast(ints, second)));
      }
    }
    HWY_UNROLL(4)
    for (int64_t i = 0; i < panel_vectors; ++i) hn::StoreU(totals[i], ints, sums + (i * lanes));
  }

 private:
  struct Notes {
    int32_t sum;
    int32_t halved;
  };

  const int8_t* values_of(int64_t row) const { return x_.data<int8_t>() + (row * x_stride_); }

  void prepare(int64_t row) const {
    const Ints ones = hn::BitCast(ints, hn::Set(unsigned_bytes, 1));
    int32_t* halved = halved_.data<int32_t>() + (row * stride_);
    int32_t* safe = quads_.data<int32_t>() + (row * stride_);
    const int64_t width = x_.size(1);
    Ints sums = hn::Zero(ints);
    size_t count = 0;
    for (int64_t at = 0; at < stride_; at += lanes) {
      const auto values = hn::LoadN(signed_bytes, values_of(row) + (at * quad), width - (at * quad));
      const Ints whole = hn::BitCast(ints, values);
      const auto is_large = hn::Gt(hn::Abs(pair_products(ones, whole)), hn::Set(shorts, lift));
      const auto is_halved = hn::Ne(hn::BitCast(ints, hn::VecFromMask(shorts, is_large)), hn::Zero(ints));
      hn::StoreU(hn::IfThenElse(is_halved, hn::BitCast(ints, hn::ShiftRight<1>(values)), whole), ints, safe + at);
      count += hn::CompressStore(hn::Iota(ints, at), is_halved, ints, halved + count);
      sums = hn::Add(sums, quad_products(ones, whole));
    }
    notes_.data<Notes>()[row] = {hn::ReduceSum(ints, sums), static_cast<int32_t>(count)};
  }

  Tensor x_;
  int64_t x_stride_ = x_.stride(0);
  int64_t stride_;
  Tensor quads_;
  Tensor halved_;  // each row's list
  Tensor notes_;
};

/// The rows of a weight as lifted quads, [panel, quad, row in the panel]. The last row fills up the last panel.
Tensor in_panels(const Tensor& weight) {
  const int64_t rows = weight.size(0);
  const int64_t depth = weight.size(1) / quad;
  const int64_t stride = weight.stride(0);
  Tensor panels({{divide_up(rows, panel_width), depth, panel_width}, DType::i32}, weight.device());
  const auto fill_panel = [&](int64_t panel, float* /*scratch*/) HWY_ATTR {
    const int8_t* from = weight.data<int8_t>() + (panel * panel_width * stride);
    uint32_t* to = panels.data<uint32_t>() + (panel * depth * panel_width);
    const int64_t last = rows - 1 - (panel * panel_width);
    for (int64_t i = 0; i < depth; ++i) {
      for (int64_t row = 0; row < panel_width; ++row) {
        *to++ = quad_at(from + (std::min(row, last) * stride) + (i * quad)) ^ 0x80808080U;
      }
    }
  };
  parallel_for(weight.device(), panels.size(0), depth * panel_width, 0, fill_panel);
  return panels;
}

/// Writes quad_rows of sums, task_columns apart.
HWY_NOINLINE void multiply_quads(std::array<const int32_t*, quad_rows> rows, const int32_t* panel, int64_t depth,
                                 int32_t* sums) {
  Ints totals[quad_rows * panel_vectors];  // NOLINT(modernize-avoid-c-arrays): as above
  HWY_UNROLL(16)
  for (Ints& total : totals) total = hn::Zero(ints);
  for (int64_t i = 0; i < depth; ++i, panel += panel_width) {
    HWY_UNROLL(16)
    for (int64_t at = 0; at < quad_rows * panel_vectors; ++at) {
      const Ints weights = hn::LoadU(ints, panel + (at % panel_vectors * lanes));
      totals[at] = hn::Add(totals[at], quad_products(weights, hn::Set(ints, rows[at / panel_vectors][i])));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
      asm volatile("" : "+v"(totals[at].raw));  // or GCC makes all the products first, and spills
#endif
    }
  }
  HWY_UNROLL(16)
  for (int64_t at = 0; at < quad_rows * panel_vectors; ++at) {
    hn::StoreU(totals[at], ints, sums + (at / panel_vectors * task_columns) + (at % panel_vectors * lanes));
  }
}

void quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& y) {
  const SafeRows safe(as_rows(x));
  const Tensor panels = in_panels(as_rows(weight));
  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Epilogue epilogue(op.activation, bias, gate, residual, y);
  const int64_t all_rows = x.size(0) * x.size(1);
  const int64_t all_columns = weight.size(0);
  const int64_t depth = panels.size(1);
  const int64_t bands = divide_up(all_rows, task_rows);

  const auto run_task = [&](int64_t task, float* scratch) HWY_ATTR {
    const int64_t first_row = task % bands * task_rows;
    const int64_t first_column = task / bands * task_columns;
    const int64_t rows = std::min(task_rows, all_rows - first_row);
    const int64_t columns = std::min(task_columns, all_columns - first_column);
    auto* sums = reinterpret_cast<int32_t*>(scratch + (2 * task_columns));
    const auto row_at = [&](int64_t row) { return safe.quads(first_row + std::min(row, rows - 1)); };
    for (int64_t column = 0; column < columns; column += panel_width) {
      const int32_t* panel = panels.data<int32_t>() + ((first_column + column) * depth);
      for (int64_t row = 0; row < rows; row += quad_rows) {
        multiply_quads({row_at(row), row_at(row + 1), row_at(row + 2), row_at(row + 3)}, panel, depth,
                       sums + (row * task_columns) + column);
      }
      for (int64_t row = 0; row < rows; ++row) {
        safe.complete(first_row + row, panel, sums + (row * task_columns) + column);
      }
    }
    const float* factors = column_scales.data<float>() + first_column;
    for (int64_t row = 0; row < rows; ++row) {
      const Vector row_scale = splat(row_scales.data<float>()[first_row + row]);
      for (int64_t i = 0; i < columns; i += lanes) {
        const Vector sum = hn::ConvertTo(floats, hn::LoadU(ints, sums + (row * task_columns) + i));
        hn::StoreU(hn::Mul(hn::Mul(sum, row_scale), hn::LoadU(floats, factors + i)), floats, scratch + i);
      }
      epilogue.write(first_row + row, first_column, columns, scratch, scratch + task_columns);
    }
  };
  parallel_for(y.device(), bands * divide_up(all_columns, task_columns), task_rows * task_columns * depth,
               (task_rows + 2) * task_columns, run_task);
}

}  // namespace
}  // namespace upslope::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace upslope::cpu {

HWY_EXPORT(quantize);
HWY_EXPORT(norm_quantize);
HWY_EXPORT(quantized_linear);

void add_quantized_kernels(KernelTable& table) {
  table.add(+[](const op::OffersQuantized& question) { return question.type == DType::i8; });
  table.add(HWY_DYNAMIC_POINTER(quantize));
  table.add(HWY_DYNAMIC_POINTER(norm_quantize));
  table.add(HWY_DYNAMIC_POINTER(quantized_linear));
}

}  // namespace upslope::cpu
#endif

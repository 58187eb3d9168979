// int8 products. Without VNNI, oneDNN's saturate silently. Ours widen the factors to int16, and multiply pairs of
// neighbours into int32 sums, which is exact.

#include <algorithm>
#include <bit>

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

// A task's rows stay in L2, and a slab of one panel in L1.
constexpr int64_t task_rows = 96;
constexpr int64_t task_columns = 256;
constexpr int64_t slab_pairs = 4096 / panel_width;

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

/// Two neighbours as int16.
HWY_INLINE int32_t pair_at(const int8_t* values) { return (values[1] * 65536) | (values[0] & 0xffff); }

/// The rows of x as pairs, [slab, row, pair in the slab].
Tensor in_slabs(const Tensor& x) {
  const int64_t rows = x.size(0);
  const int64_t pairs = x.size(1) / 2;
  const int64_t stride = x.stride(0);
  Tensor slabs({{divide_up(pairs, slab_pairs), rows, slab_pairs}, DType::i32}, x.device());
  parallel_for(x.device(), rows, pairs, 0, [&](int64_t row, float* /*scratch*/) HWY_ATTR {
    for (int64_t first = 0; first < pairs; first += slab_pairs) {
      const int8_t* from = x.data<int8_t>() + (row * stride) + (2 * first);
      int32_t* to = slabs.data<int32_t>() + (first * rows) + (row * slab_pairs);
      const int64_t count = std::min(slab_pairs, pairs - first);
      for (int64_t i = 0; i < count; ++i) to[i] = pair_at(from + (2 * i));
    }
  });
  return slabs;
}

/// The rows of a weight as pairs, [panel, pair, row in the panel]. The last row fills up the last panel.
Tensor in_panels(const Tensor& weight) {
  const int64_t rows = weight.size(0);
  const int64_t pairs = weight.size(1) / 2;
  const int64_t stride = weight.stride(0);
  Tensor panels({{divide_up(rows, panel_width), pairs, panel_width}, DType::i32}, weight.device());
  parallel_for(weight.device(), panels.size(0), pairs * panel_width, 0,
               [&](int64_t panel, float* /*scratch*/) HWY_ATTR {
                 const int8_t* from = weight.data<int8_t>() + (panel * panel_width * stride);
                 int32_t* to = panels.data<int32_t>() + (panel * pairs * panel_width);
                 const int64_t last = rows - 1 - (panel * panel_width);
                 for (int64_t i = 0; i < pairs; ++i) {
                   for (int64_t row = 0; row < panel_width; ++row)
                     *to++ = pair_at(from + (std::min(row, last) * stride) + (2 * i));
                 }
               });
  return panels;
}

HWY_NOINLINE void add_product(const int32_t* slab, int64_t rows, const int32_t* panel, int64_t pairs, int32_t* sums) {
  multiply_panel(slab, slab_pairs, rows, panel, pairs, [sums](int64_t row, int64_t column, auto more) HWY_ATTR {
    int32_t* at = sums + (row * task_columns) + column;
    hn::StoreU(hn::Add(hn::LoadU(ints, at), more), ints, at);
  });
}

void quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& y) {
  const Tensor slabs = in_slabs(as_rows(x));
  const Tensor panels = in_panels(as_rows(weight));
  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Epilogue epilogue(op.activation, bias, gate, residual, y);
  const int64_t all_rows = slabs.size(1);
  const int64_t all_columns = weight.size(0);
  const int64_t pairs = panels.size(1);
  const int64_t bands = divide_up(all_rows, task_rows);

  const auto run_task = [&](int64_t task, float* scratch) HWY_ATTR {
    const int64_t first_row = task % bands * task_rows;
    const int64_t first_column = task / bands * task_columns;
    const int64_t rows = std::min(task_rows, all_rows - first_row);
    const int64_t columns = std::min(task_columns, all_columns - first_column);
    auto* sums = reinterpret_cast<int32_t*>(scratch + (2 * task_columns));
    std::fill_n(sums, rows * task_columns, 0);
    for (int64_t pair = 0; pair < pairs; pair += slab_pairs) {
      for (int64_t column = 0; column < columns; column += panel_width) {
        add_product(slabs.data<int32_t>() + (pair * all_rows) + (first_row * slab_pairs), rows,
                    panels.data<int32_t>() + ((first_column + column) * pairs) + (pair * panel_width),
                    std::min(slab_pairs, pairs - pair), sums + column);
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
  parallel_for(y.device(), bands * divide_up(all_columns, task_columns), task_rows * task_columns * pairs,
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

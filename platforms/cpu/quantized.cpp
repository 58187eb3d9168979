// Quantisation to int8, and int8 matmuls with exact sums.

#include <algorithm>

#include "cpu/epilogue.h"
#include "cpu/kernels.h"
#include "upslope/core/lossy_attributes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantized.cpp"
#include <hwy/foreach_target.h>

#include "cpu/byte_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace upslope::cpu::HWY_NAMESPACE {
namespace {

static_assert(op::quantized_multiple % lanes == 0);

constexpr int64_t task_rows = 96;

/// Returns the row's scale.
float quantize_row(const float* x, int8_t* y, int64_t width) {
  const float scale = peak_of(x, width) / op::largest_of(DType::i8);
  const Vector divisor = splat(scale > 0 ? scale : 1);
  const hn::Rebind<int8_t, Floats> bytes;
  for (int64_t i = 0; i < width; i += lanes) {
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(hn::Div(hn::LoadU(floats, x + i), divisor))), bytes, y + i);
  }
  return scale;
}

/// Multiplies four values by the matrix whose Kronecker powers are ConvRot's.
template <class V>
HWY_INLINE void rotate_four(V& a, V& b, V& c, V& d) {
  const V half = hn::Mul(hn::Add(hn::Add(a, b), hn::Add(c, d)), hn::Set(hn::DFromV<V>(), 0.5F));
  const V first = a;
  const V second = b;
  a = hn::Sub(half, d);
  b = hn::Sub(half, c);
  c = hn::Sub(half, second);
  d = hn::Sub(half, first);
}

/// decode::rotate_fours, for a stride that is whole vectors.
template <class Tag>
void rotate_fours(Tag tag, float* x, int64_t width, int64_t stride) {
  for (float* start = x; start < x + width; start += 4 * stride) {
    for (float* at = start; at < start + stride; at += hn::Lanes(tag)) {
      auto a = hn::LoadU(tag, at);
      auto b = hn::LoadU(tag, at + stride);
      auto c = hn::LoadU(tag, at + (2 * stride));
      auto d = hn::LoadU(tag, at + (3 * stride));
      rotate_four(a, b, c, d);
      hn::StoreU(a, tag, at);
      hn::StoreU(b, tag, at + stride);
      hn::StoreU(c, tag, at + (2 * stride));
      hn::StoreU(d, tag, at + (3 * stride));
    }
  }
}

/// decode::rotate_groups, from x to y, which may be the same.
void rotate_groups(const float* x, float* y, int64_t width, int64_t group) {
  const hn::CappedTag<float, 4> few;
  for (int64_t i = 0; i < width; i += 4 * static_cast<int64_t>(hn::Lanes(few))) {
    auto a = hn::Zero(few);
    auto b = a;
    auto c = a;
    auto d = a;
    hn::LoadInterleaved4(few, x + i, a, b, c, d);
    rotate_four(a, b, c, d);
    hn::StoreInterleaved4(a, b, c, d, few, y + i);
  }
  if (group > 4) rotate_fours(few, y, width, 4);
  for (int64_t stride = 16; stride < group; stride *= 4) rotate_fours(floats, y, width, stride);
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

void rotate_quantize(const op::RotateQuantize& op, const Tensor& x, const Tensor& values, const Tensor& scales) {
  quantize_rows(x, values, scales, [&](int64_t /*row*/, const float* row_values, float* rotated) {
    rotate_groups(row_values, rotated, x.size(-1), op.group);
    return rotated;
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
    const float* row_shift = shifts.data<float>() + at;
    if (op.centres) {
      math::layer_norm(row_values, factors.data<float>() + at, op.scale_offset, row_shift, op.epsilon, normed, width);
    } else {
      math::rms_norm(row_values, factors.data<float>() + at, op.epsilon, normed, width);
      std::transform(normed, normed + width, row_shift, normed, std::plus());
    }
    if (op.rotation > 0) rotate_groups(normed, normed, width, op.rotation);
    return normed;
  });
}

/// Packs a weight's rows as quads of unsigned weights, [panel, quad, row in the panel]. The last panel is padded with
/// copies of the last row.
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
        *to++ = quad_at(from + (std::min(row, last) * stride) + (i * quad)) ^ zero_point_quad;
      }
    }
  };
  parallel_for(weight.device(), panels.size(0), depth * panel_width, 0, fill_panel);
  return panels;
}

void quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& /*y_scales*/, const Tensor& y) {
  const SafeRows safe(as_rows(x));
  const Tensor panels = in_panels(as_rows(weight));
  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Epilogue epilogue(op.activation, bias, gate, residual, y);
  const int64_t all_rows = x.size(0) * x.size(1);
  const int64_t all_columns = weight.size(0);
  const int64_t depth = panels.size(1);
  const int64_t row_blocks = divide_up(all_rows, task_rows);

  const auto run_task = [&](int64_t task, float* scratch) HWY_ATTR {
    const int64_t first_row = task % row_blocks * task_rows;
    const int64_t first_column = task / row_blocks * task_columns;
    const int64_t rows = std::min(task_rows, all_rows - first_row);
    const int64_t columns = std::min(task_columns, all_columns - first_column);
    auto* sums = reinterpret_cast<int32_t*>(scratch + (2 * task_columns));
    for (int64_t column = 0; column < columns; column += panel_width) {
      const int32_t* panel = panels.data<int32_t>() + ((first_column + column) * depth);
      multiply_rows(safe, first_row, rows, panel, depth, sums + column);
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
  parallel_for(y.device(), row_blocks * divide_up(all_columns, task_columns), task_rows * task_columns * depth,
               (task_rows + 2) * task_columns, run_task);
}

}  // namespace
}  // namespace upslope::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace upslope::cpu {

HWY_EXPORT(quantize);
HWY_EXPORT(rotate_quantize);
HWY_EXPORT(norm_quantize);
HWY_EXPORT(quantized_linear);

void add_quantized_kernels(KernelTable& table) {
  table.add(+[](const op::OffersQuantized& question) { return question.type == DType::i8; });
  table.add(HWY_DYNAMIC_POINTER(quantize));
  table.add(HWY_DYNAMIC_POINTER(rotate_quantize));
  table.add(HWY_DYNAMIC_POINTER(norm_quantize));
  table.add(HWY_DYNAMIC_POINTER(quantized_linear));
}

}  // namespace upslope::cpu
#endif

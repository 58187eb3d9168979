#include <cmath>

#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "cpu/vector_math.h"
#include "upslope/core/copy.h"

namespace upslope::cpu {
namespace {

/// Calls body(row, values, results) for each row along the last axis of x, and of y.
template <class Body>
void map_rows(const Tensor& x, const Tensor& y, const Body& body) {
  const Tensor rows = as_rows(x);
  const int64_t width = rows.size(1);
  const int64_t stride = rows.stride(0);
  parallel_for(x.device(), rows.size(0), width, 2 * width, [&](int64_t row, float* scratch) {
    const Run out(y, row * width, width);
    float* results = out.target(scratch + width);
    body(row, Run(rows, row * stride, width).read(scratch), results);
    out.write(results);
  });
}

/// The rows of x are shared evenly among the rows of `scale` and `shift`.
void scaled_layer_norm(const Tensor& x, const Tensor& scale, float scale_offset, const Tensor& shift, float epsilon,
                       const Tensor& y) {
  const Tensor scales = contiguous(scale);
  const Tensor shifts = contiguous(shift);
  const int64_t width = x.size(-1);
  const int64_t rows_per_scale = x.count() / scale.count();
  map_rows(x, y, [&](int64_t row, const float* values, float* results) {
    const int64_t at = row / rows_per_scale * width;
    math::layer_norm(values, scales.data<float>() + at, scale_offset, shifts.data<float>() + at, epsilon, results,
                     width);
  });
}

void layer_norm(const op::LayerNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  scaled_layer_norm(x, weight, 0, bias, op.epsilon, y);
}

void norm_modulate(const op::NormModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                   const Tensor& y) {
  scaled_layer_norm(x, scale, 1, shift, op.epsilon, y);
}

void rms_norm(const op::RmsNorm& op, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const Tensor weights = contiguous(weight);
  const int64_t width = x.size(-1);
  map_rows(x, y, [&](int64_t /*row*/, const float* values, float* results) {
    math::rms_norm(values, weights.data<float>(), op.epsilon, results, width);
    if (op.activation != Activation::none) math::unary({function_of(op.activation)}, results, results, width);
  });
}

void qk_norm_rotate(const op::QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                    const Tensor& k_weight, const Tensor& rotation, const Tensor& q_out, const Tensor& k_out) {
  const Tensor turns = contiguous(rotation);
  const int64_t tokens = q.size(1);
  const int64_t dim = q.size(3);
  const int64_t width = q.size(2) * dim;
  const auto norm_rotate = [&](const Tensor& x, const Tensor& weight, const Tensor& y) {
    map_rows(x.flatten(2, 3), y, [&](int64_t row, const float* values, float* results) {
      math::rms_norm(values, weight.data<float>(), op.epsilon, results, width);
      const float* turn = turns.data<float>() + (row % tokens * dim);
      for (int64_t head = 0; head < width; head += dim) math::rotate(results + head, turn, dim);
    });
  };
  norm_rotate(q, contiguous(q_weight), q_out);
  norm_rotate(k, contiguous(k_weight), k_out);
}

void softmax(const op::Softmax& op, const Tensor& x, const Tensor& y, const Tensor& log_sum_exp) {
  const int64_t width = x.size(-1);
  map_rows(x, y, [&](int64_t row, const float* values, float* results) {
    math::unary({UnaryFunction::affine, op.scale, 0}, values, results, width);
    const float peak = math::reduce(Reduction::max, results, width);
    math::unary({UnaryFunction::affine, 1, -peak}, results, results, width);
    math::unary({UnaryFunction::exp}, results, results, width);
    const float total = math::reduce(Reduction::sum, results, width);
    math::unary({UnaryFunction::affine, 1 / total, 0}, results, results, width);
    log_sum_exp.data<float>()[row] = peak + std::log(total);
  });
}

}  // namespace

void add_norm_kernels(KernelTable& table) {
  table.add(layer_norm);
  table.add(norm_modulate);
  table.add(rms_norm);
  table.add(qk_norm_rotate);
  table.add(softmax);
}

}  // namespace upslope::cpu

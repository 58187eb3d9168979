#include <cmath>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "cpu/vector_math.h"
#include "upslope/core/copy.h"
#include "upslope/core/training_attributes.h"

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

/// The rows of x are divided evenly among the rows of `scale` and `shift`.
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

void rms_modulate(const op::RmsModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                  const Tensor& y) {
  const Tensor scales = contiguous(scale);
  const Tensor shifts = contiguous(shift);
  const int64_t width = x.size(2);
  map_rows(x, y, [&](int64_t row, const float* values, float* results) {
    const int64_t at = row / x.size(1) * width;
    math::rms_norm(values, scales.data<float>() + at, op.epsilon, results, width);
    math::binary(BinaryFunction::add, results, shifts.data<float>() + at, results, width);
  });
}

void rms_norm(const op::RmsNorm& op, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const Tensor weights = contiguous(weight);
  const int64_t width = x.size(-1);
  map_rows(x, y, [&](int64_t /*row*/, const float* values, float* results) {
    math::rms_norm(values, weights.data<float>(), op.epsilon, results, width);
    if (op.activation != Activation::none) math::unary({function_of(op.activation)}, results, results, width);
  });
}

/// Returns f64 [2, channels]: the sum of each channel's values and of their squares, after subtracting `origin`.
std::vector<double> channel_sums(const Tensor& pixels, const std::vector<float>& origin) {
  constexpr int64_t row_blocks = 64;  // The count is fixed, so that the result does not depend on the threads.
  const int64_t count = pixels.size(0);
  const int64_t width = pixels.size(1);
  std::vector<double> sums(row_blocks * 2 * width);
  parallel_for(pixels.device(), row_blocks, pixels.count() / row_blocks, width, [&](int64_t block, float* buffer) {
    double* own = &sums[block * 2 * width];
    for (int64_t row = block * count / row_blocks; row < (block + 1) * count / row_blocks; ++row) {
      const float* values = Run(pixels, row * width, width).read(buffer);
      for (int64_t i = 0; i < width; ++i) {
        const double value = values[i] - origin[i];
        own[i] += value;
        own[width + i] += value * value;
      }
    }
  });
  for (size_t i = 2 * width; i < sums.size(); ++i) sums[i % (2 * width)] += sums[i];
  return sums;
}

void group_norm(const op::GroupNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  const int64_t width = x.size(2);
  const int64_t span = width / op.groups;
  const std::vector<float> offsets = bias.to_host();
  for (int64_t sample = 0; sample < x.size(0); ++sample) {
    const Tensor pixels = contiguous(x.select(0, sample));
    std::vector<float> means = pixels.select(0, 0).to_host();
    for (int64_t i = 0; i < width; ++i) means[i] = means[i / span * span];
    const std::vector<double> sums = channel_sums(pixels, means);
    std::vector<float> factors = weight.to_host();
    for (int64_t start = 0; start < width; start += span) {
      const auto mean_from = [&](int64_t at) {
        return std::accumulate(&sums[at], &sums[at + span], 0.0) / static_cast<double>(span * x.size(1));
      };
      const double mean = mean_from(start);
      const double deviation = std::sqrt(std::max(mean_from(width + start) - (mean * mean), 0.0) + op.epsilon);
      for (int64_t i = start; i < start + span; ++i) {
        means[i] += static_cast<float>(mean);
        factors[i] /= static_cast<float>(deviation);
      }
    }
    map_rows(pixels, y.select(0, sample), [&](int64_t /*row*/, const float* values, float* results) {
      math::binary(BinaryFunction::subtract, values, means.data(), results, width);
      math::binary(BinaryFunction::multiply, results, factors.data(), results, width);
      math::binary(BinaryFunction::add, results, offsets.data(), results, width);
      if (op.activation != Activation::none) math::unary({function_of(op.activation)}, results, results, width);
    });
  }
}

void qk_norm_rotate(const op::QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                    const Tensor& k_weight, const Tensor& rotation, const Tensor& q_out, const Tensor& k_out) {
  const Tensor turns = contiguous(rotation);
  const int64_t tokens = q.size(1);
  const int64_t dim = q.size(3);
  const int64_t width = q.size(2) * dim;
  const int64_t span = q_weight.size(0);
  const auto norm_rotate = [&](const Tensor& x, const Tensor& weight, const Tensor& y) {
    map_rows(x.flatten(2, 3), y, [&](int64_t row, const float* values, float* results) {
      for (int64_t at = 0; at < width; at += span) {
        math::rms_norm(values + at, weight.data<float>(), op.epsilon, results + at, span);
      }
      if (!turns) return;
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
  table.add(rms_modulate);
  table.add(rms_norm);
  table.add(group_norm);
  table.add(qk_norm_rotate);
  table.add(softmax);
}

}  // namespace upslope::cpu

#include "cuda/kernels.h"
#include "cuda/norm_and_rotate.cuh"
#include "cuda/rows.cuh"
#include "upslope/core/training_attributes.h"

namespace upslope::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(most_threads)
    layer_norm_kernel(Rows<T> rows, Vectors scales, float scale_offset, Vectors shifts, float epsilon, bool centres) {
  Row<T> row(rows);
  row.layer_norm(scales, scale_offset, shifts, epsilon, centres);
  row.write([](int /*column*/, Vec8& /*x*/) {});
}

template <class T>
__device__ void write_rms_norm(Row<T> row, const float* weights, op::RmsNorm op) {
  const float inverse = row.inverse_deviation(0, op.epsilon);
  row.write([&](int column, Vec8& x) {
    const Vec8 weight = load_vec8(weights + column);
    for (int i = 0; i < vec8_size; ++i) x.at[i] *= inverse * weight.at[i];
    if (op.activation == Activation::silu) {
      for (float& value : x.at) value = silu(value);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(most_threads) rms_norm_kernel(Rows<T> rows, const float* weights, op::RmsNorm op) {
  write_rms_norm(Row<T>(rows), weights, op);
}

template <class T>
__global__ void __launch_bounds__(most_threads)
    add_rms_norm_kernel(Rows<T> rows, Rows<T> residuals, const float* weights, float epsilon) {
  write_rms_norm(Row<T>(rows, residuals), weights, {epsilon, Activation::none});
}

template <class T>
__global__ void __launch_bounds__(most_threads)
    rms_norm_add_kernel(Rows<T> rows, Rows<T> residuals, const float* weights, float epsilon) {
  Row<T> row(rows);
  // The residual's loads start before the norm's reduction waits for the row.
  Row<T> residual(residuals);
  residual.add(row, row.inverse_deviation(0, epsilon), weights);
  residual.write([](int /*column*/, Vec8& /*x*/) {});
}

/// The sum goes to residuals.y, and its norm to rows.y.
template <class T>
__global__ void __launch_bounds__(most_threads)
    rms_norm_add_norm_kernel(Rows<T> rows, Rows<T> residuals, const float* weights, const float* next_weights,
                             op::RmsNormAddNorm op) {
  Row<T> row(rows);
  Row<T> sum(residuals);
  sum.add(row, row.inverse_deviation(0, op.epsilon), weights);
  sum.write([](int /*column*/, Vec8& x) { x = widened(narrowed<T>(x)); });
  write_rms_norm(sum.written_to(rows.y), next_weights, {op.next_epsilon, Activation::none});
}

struct Rotation {
  const float* table;  // may be null
  int64_t tokens;
  int dim;

  __device__ Vec8 at(int64_t row, int column) const {
    if (table == nullptr) return {{1, 0, 1, 0, 1, 0, 1, 0}};
    return load_vec8(table + ((row < tokens ? row : row % tokens) * dim) + (column % dim));
  }
};

// In the next two kernels, blockIdx.y is 0 for q and 1 for k.

template <class T>
__global__ void __launch_bounds__(most_threads)
    qk_norm_rotate_kernel(Rows<T> q, Rows<T> k, const float* q_weights, const float* k_weights, Rotation rotation,
                          float epsilon) {
  Row<T> row(blockIdx.y == 0 ? q : k);
  const float* weights = blockIdx.y == 0 ? q_weights : k_weights;
  const float inverse = row.inverse_deviation(0, epsilon);
  row.write([&](int column, Vec8& x) {
    x = norm_and_rotate(x, inverse, load_vec8(weights + column), rotation.at(row.index(), column));
  });
}

/// A head's vectors lie in neighbouring threads, so all of a thread's vectors are of the same channels.
template <class T>
__global__ void __launch_bounds__(most_threads)
    head_norm_rotate_kernel(Rows<T> q, Rows<T> k, const float* q_weights, const float* k_weights, Rotation rotation,
                            float epsilon) {
  Row<T> row(blockIdx.y == 0 ? q : k);
  const int sharing = rotation.dim / vec8_size;
  const int channel = static_cast<int>(threadIdx.x & (sharing - 1)) * vec8_size;
  const Vec8 weights = load_vec8((blockIdx.y == 0 ? q_weights : k_weights) + channel);
  const Vec8 turns = rotation.at(row.index(), channel);
  row.for_each_in_warps([&](Vec8& x) {
    float squares = 0;
    for (const float value : x.at) squares += value * value;
    const float mean_square =
        __fdividef(group_sum(squares, min(sharing, warp_threads)), static_cast<float>(rotation.dim));
    x = norm_and_rotate(x, rsqrtf(mean_square + epsilon), weights, turns);
  });
  row.write([](int /*column*/, Vec8& /*x*/) {});
}

bool scaled_layer_norm(const Tensor& x, const Tensor& scale, float scale_offset, const Tensor& shift, float epsilon,
                       bool centres, const Tensor& y) {
  const RowLaunch launch(x, y);
  const Tensor scales = as_rows(scale);
  const Tensor shifts = as_rows(shift);
  if (!launch.is_possible() || !has_aligned_rows(scales) || !has_aligned_rows(shifts)) return false;
  const auto vectors = [&](const Tensor& all) {
    return Vectors{all.data<float>(), all.stride(0), x.count() / all.count()};
  };
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    layer_norm_kernel<<<launch.blocks(), launch.threads(), 0, stream_of(y)>>>(
        launch.rows<T>(), vectors(scales), scale_offset, vectors(shifts), epsilon, centres);
  });
  return true;
}

bool layer_norm(const op::LayerNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  return scaled_layer_norm(x, weight, 0, bias, op.epsilon, /*centres=*/true, y);
}

bool norm_modulate(const op::NormModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                   const Tensor& y) {
  return scaled_layer_norm(x, scale, 1, shift, op.epsilon, /*centres=*/true, y);
}

bool rms_modulate(const op::RmsModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                  const Tensor& y) {
  return scaled_layer_norm(x, scale, 0, shift, op.epsilon, /*centres=*/false, y);
}

bool rms_norm(const op::RmsNorm& op, const Tensor& x, const Tensor& weight, const Tensor& y) {
  const RowLaunch launch(x, y);
  if (!launch.is_possible() || op.activation > Activation::silu) return false;
  const Tensor weights = packed(weight, DType::f32);
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    rms_norm_kernel<<<launch.blocks(), launch.threads(), 0, stream_of(y)>>>(launch.rows<T>(), weights.data<float>(),
                                                                            op);
  });
  return true;
}

bool add_rms_norm(const op::AddRmsNorm& op, const Tensor& x, const Tensor& residual, const Tensor& weight,
                  const Tensor& y, const Tensor& sum) {
  const RowLaunch launch(x, y);
  const RowLaunch residuals(residual, sum);
  if (!launch.is_possible() || !residuals.is_possible()) return false;
  const Tensor weights = packed(weight, DType::f32);
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    add_rms_norm_kernel<<<launch.blocks(), launch.threads(), 0, stream_of(y)>>>(launch.rows<T>(), residuals.rows<T>(),
                                                                                weights.data<float>(), op.epsilon);
  });
  return true;
}

bool rms_norm_add(const op::RmsNormAdd& op, const Tensor& x, const Tensor& weight, const Tensor& residual,
                  const Tensor& y) {
  const RowLaunch launch(x, y);
  const RowLaunch residuals(residual, y);
  if (!launch.is_possible() || !residuals.is_possible()) return false;
  const Tensor weights = packed(weight, DType::f32);
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    rms_norm_add_kernel<<<launch.blocks(), launch.threads(), 0, stream_of(y)>>>(launch.rows<T>(), residuals.rows<T>(),
                                                                                weights.data<float>(), op.epsilon);
  });
  return true;
}

bool rms_norm_add_norm(const op::RmsNormAddNorm& op, const Tensor& x, const Tensor& weight, const Tensor& residual,
                       const Tensor& next_weight, const Tensor& sum, const Tensor& normed) {
  const RowLaunch launch(x, normed);
  const RowLaunch residuals(residual, sum);
  if (!launch.is_possible() || !residuals.is_possible()) return false;
  const Tensor weights = packed(weight, DType::f32);
  const Tensor next_weights = packed(next_weight, DType::f32);
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    rms_norm_add_norm_kernel<<<launch.blocks(), launch.threads(), 0, stream_of(sum)>>>(
        launch.rows<T>(), residuals.rows<T>(), weights.data<float>(), next_weights.data<float>(), op);
  });
  return true;
}

bool qk_norm_rotate(const op::QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                    const Tensor& k_weight, const Tensor& rotation, const Tensor& q_out, const Tensor& k_out) {
  const RowLaunch queries(q.flatten(2, 3), q_out);
  const RowLaunch keys(k.flatten(2, 3), k_out);
  if (!queries.is_possible() || !keys.is_possible() || q.size(3) % vec8_size != 0) return false;
  const bool spans_heads = q_weight.size(0) == q.size(2) * q.size(3);
  const int64_t sharing = q.size(3) / vec8_size;
  if (!spans_heads && std::min<int64_t>(queries.group(), warp_threads) % sharing != 0) return false;
  const Tensor q_weights = packed(q_weight, DType::f32);
  const Tensor k_weights = packed(k_weight, DType::f32);
  const Tensor turns = packed(rotation, DType::f32);
  with_type(q.dtype(), [&]<class T>(T /*type*/) {
    const auto kernel = spans_heads ? qk_norm_rotate_kernel<T> : head_norm_rotate_kernel<T>;
    kernel<<<dim3(queries.blocks(), 2), queries.threads(), 0, stream_of(q)>>>(
        queries.rows<T>(), keys.rows<T>(), q_weights.data<float>(), k_weights.data<float>(),
        {turns.data<float>(), q.size(1), static_cast<int>(q.size(3))}, op.epsilon);
  });
  return true;
}

}  // namespace

void add_norm_kernels(KernelTable& table) {
  table.add(layer_norm);
  table.add(norm_modulate);
  table.add(rms_norm);
  table.add(rms_modulate);
  table.add(add_rms_norm);
  table.add(rms_norm_add);
  table.add(rms_norm_add_norm);
  table.add(qk_norm_rotate);
}

}  // namespace upslope::cuda

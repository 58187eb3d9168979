// Each row is read once, into the registers of a group of threads, and written once.

#include <bit>

#include "cuda/elements.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda {
namespace {

constexpr int octets_per_thread = 3;  // the models' widths are mostly 3 times a power of two
constexpr int most_threads = 1024;

/// Rows to read, and where their results go.
template <class T>
struct Rows {
  const T* x;
  int64_t stride;
  T* y;
  int64_t count;
  int width;
  int group;  // the threads that share a row
};

/// This thread's part of its row.
template <class T>
class Row {
 public:
  __device__ explicit Row(const Rows<T>& rows)
      : rows_(rows), index_((int64_t{blockIdx.x} * (blockDim.x / rows.group)) + (threadIdx.x / rows.group)) {
    for_each([&](int column, Octet& values) { values = load_octet(rows_.x + (index_ * rows_.stride) + column); });
  }

  __device__ int64_t index() const { return index_; }

  /// The mean of term(x) over the whole row.
  template <class Term>
  __device__ float mean_of(Term term) {
    float sum = 0;
    for_each([&](int /*column*/, const Octet& values) {
      for (const float value : values.at) sum += term(value);
    });
    return sum_across(sum, rows_.group) / static_cast<float>(rows_.width);
  }

  __device__ float inverse_deviation(float mean, float epsilon) {
    return rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
  }

  /// Writes each octet once change(column, values) has changed it.
  template <class Change>
  __device__ void write(Change change) {
    for_each([&](int column, Octet& values) {
      change(column, values);
      store_octet(rows_.y + (index_ * rows_.width) + column, values);
    });
  }

 private:
  template <class Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < octets_per_thread; ++i) {
      const int column = ((i * rows_.group) + static_cast<int>(threadIdx.x & (rows_.group - 1))) * octet_size;
      if (index_ < rows_.count && column < rows_.width) body(column, values_[i]);
    }
  }

  Rows<T> rows_;
  int64_t index_;
  Octet values_[octets_per_thread];
};

/// Vectors that each serve `rows` rows in turn.
struct Vectors {
  const float* data;
  int64_t stride;
  int64_t rows;

  __device__ const float* of(int64_t row) const { return data + (row < rows ? 0 : row / rows * stride); }
};

template <class T>
__global__ void __launch_bounds__(most_threads)
    layer_norm_kernel(Rows<T> rows, Vectors scales, float scale_offset, Vectors shifts, float epsilon) {
  Row<T> row(rows);
  const float mean = row.mean_of([](float x) { return x; });
  const float inverse = row.inverse_deviation(mean, epsilon);
  const float* row_scale = scales.of(row.index());
  const float* row_shift = shifts.of(row.index());
  row.write([&](int column, Octet& x) {
    const Octet scale = load_octet(row_scale + column);
    const Octet shift = load_octet(row_shift + column);
    for (int i = 0; i < octet_size; ++i)
      x.at[i] = ((x.at[i] - mean) * inverse * (scale_offset + scale.at[i])) + shift.at[i];
  });
}

template <class T>
__global__ void __launch_bounds__(most_threads) rms_norm_kernel(Rows<T> rows, const float* weights, op::RmsNorm op) {
  Row<T> row(rows);
  const float inverse = row.inverse_deviation(0, op.epsilon);
  row.write([&](int column, Octet& x) {
    const Octet weight = load_octet(weights + column);
    for (int i = 0; i < octet_size; ++i) x.at[i] *= inverse * weight.at[i];
    if (op.activation == Activation::silu) {
      for (float& value : x.at) value = silu(value);
    }
  });
}

/// The grid's second axis is 0 for q and 1 for k.
template <class T>
__global__ void __launch_bounds__(most_threads)
    qk_norm_rotate_kernel(Rows<T> q, Rows<T> k, const float* q_weights, const float* k_weights, const float* rotation,
                          int64_t tokens, int dim, float epsilon) {
  Row<T> row(blockIdx.y == 0 ? q : k);
  const float* weights = blockIdx.y == 0 ? q_weights : k_weights;
  const float* turns = rotation + ((row.index() < tokens ? row.index() : row.index() % tokens) * dim);
  const float inverse = row.inverse_deviation(0, epsilon);
  row.write([&](int column, Octet& x) {
    const Octet weight = load_octet(weights + column);
    const Octet turn = load_octet(turns + (column % dim));
    for (int i = 0; i < octet_size; i += 2) {
      const float a = x.at[i] * inverse * weight.at[i];
      const float b = x.at[i + 1] * inverse * weight.at[i + 1];
      x.at[i] = (a * turn.at[i]) - (b * turn.at[i + 1]);
      x.at[i + 1] = (a * turn.at[i + 1]) + (b * turn.at[i]);
    }
  });
}

/// How the rows of x are spread over threads.
class RowLaunch {
 public:
  RowLaunch(const Tensor& x, Tensor y)
      : x_(as_rows(x)),
        y_(std::move(y)),
        group_(static_cast<int64_t>(std::bit_ceil<uint64_t>(divide_up(x.size(-1), octets_per_thread * octet_size)))) {}

  bool is_possible() const {
    return x_.size(1) % octet_size == 0 && group_ <= most_threads && has_aligned_rows(x_) && has_aligned_rows(y_);
  }
  unsigned threads() const { return static_cast<unsigned>(std::max<int64_t>(group_, block_threads)); }
  unsigned blocks() const { return static_cast<unsigned>(divide_up(x_.size(0), threads() / group_)); }

  template <class T>
  Rows<T> rows() const {
    return {
        x_.data<T>(), x_.stride(0), y_.data<T>(), x_.size(0), static_cast<int>(x_.size(1)), static_cast<int>(group_)};
  }

 private:
  Tensor x_;
  Tensor y_;
  int64_t group_;
};

bool scaled_layer_norm(const Tensor& x, const Tensor& scale, float scale_offset, const Tensor& shift, float epsilon,
                       const Tensor& y) {
  const RowLaunch launch(x, y);
  const Tensor scales = as_rows(scale);
  const Tensor shifts = as_rows(shift);
  if (!launch.is_possible() || !has_aligned_rows(scales) || !has_aligned_rows(shifts)) return false;
  const auto vectors = [&](const Tensor& all) {
    return Vectors{all.data<float>(), all.stride(0), x.count() / all.count()};
  };
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    layer_norm_kernel<<<launch.blocks(), launch.threads(), 0, stream_of(y)>>>(launch.rows<T>(), vectors(scales),
                                                                              scale_offset, vectors(shifts), epsilon);
  });
  return true;
}

bool layer_norm(const op::LayerNorm& op, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  return scaled_layer_norm(x, weight, 0, bias, op.epsilon, y);
}

bool norm_modulate(const op::NormModulate& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                   const Tensor& y) {
  return scaled_layer_norm(x, scale, 1, shift, op.epsilon, y);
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

bool qk_norm_rotate(const op::QkNormRotate& op, const Tensor& q, const Tensor& k, const Tensor& q_weight,
                    const Tensor& k_weight, const Tensor& rotation, const Tensor& q_out, const Tensor& k_out) {
  if (!rotation || q_weight.size(0) != q.size(2) * q.size(3)) return false;
  const RowLaunch queries(q.flatten(2, 3), q_out);
  const RowLaunch keys(k.flatten(2, 3), k_out);
  if (!queries.is_possible() || !keys.is_possible() || q.size(3) % octet_size != 0) return false;
  const Tensor q_weights = packed(q_weight, DType::f32);
  const Tensor k_weights = packed(k_weight, DType::f32);
  const Tensor turns = packed(rotation, DType::f32);
  with_type(q.dtype(), [&]<class T>(T /*type*/) {
    qk_norm_rotate_kernel<<<dim3(queries.blocks(), 2), queries.threads(), 0, stream_of(q)>>>(
        queries.rows<T>(), keys.rows<T>(), q_weights.data<float>(), k_weights.data<float>(), turns.data<float>(),
        q.size(1), static_cast<int>(q.size(3)), op.epsilon);
  });
  return true;
}

}  // namespace

void add_norm_kernels(KernelTable& table) {
  table.add(layer_norm);
  table.add(norm_modulate);
  table.add(rms_norm);
  table.add(qk_norm_rotate);
}

}  // namespace upslope::cuda

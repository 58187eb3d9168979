// The blocks are persistent and loop over rows, so that each thread keeps its columns' weights and sums in registers.
// The next row is loaded while the current one is processed.

#include <bit>

#include "cuda/column_sums.cuh"
#include "cuda/kernels.h"
#include "cuda/rows.cuh"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"
#include "upslope/core/training_attributes.h"

namespace upslope::cuda {
namespace {

constexpr int resident_threads = 512;  // This many threads fit an SM, at 128 registers each.

template <class T>
struct NormRows {
  StridedRows<const T> dy;
  StridedRows<const T> x;
  StridedRows<const T> added;  // may be absent
  StridedRows<const float> weights;
  T* dx;
  float* weight_parts;  // [batch, slices, width]; these two may be absent
  float* bias_parts;
  int64_t tokens;
  int width;
  int group;  // the threads that share a row
  unsigned slices;
  op::NormBackward op;
};

/// With g = dy * weight and n the normalised x, dx = inverse * (g - mean(g) - n * mean(g * n)).
struct RowTerms {
  float mean;
  float inverse;
  float mean_gradient;
  float mean_product;
};

/// Calls body(slot, column) for each of this thread's vectors, be it inside the row or not.
template <int Vec8s, class Body>
__device__ void for_each_owned(int group, Body body) {
#pragma unroll
  for (int slot = 0; slot < Vec8s; ++slot) {
    body(slot, ((slot * group) + static_cast<int>(threadIdx.x & (group - 1))) * vec8_size);
  }
}

/// A thread's part of a row, with zeros outside the tensors.
template <class T, int Vec8s>
struct Fetched {
  Vec8Of<T> x[Vec8s];
  Vec8Of<T> dy[Vec8s];
  Vec8Of<T> added[Vec8s];
  Vec8Of<T> first;  // The first vector of x's row.
  int end;

  __device__ Fetched(const NormRows<T>& rows, unsigned sample, int64_t token)
      : first(fetch_vec8(rows.x.at(sample, token), token < rows.tokens && rows.op.centres)),
        end(token < rows.tokens ? rows.width : 0) {
    for_each_owned<Vec8s>(rows.group, [&](int slot, int column) {
      x[slot] = fetch_vec8(rows.x.at(sample, token) + column, column < end);
      dy[slot] = fetch_vec8(rows.dy.at(sample, token) + column, column < end);
      added[slot] = fetch_vec8(rows.added.at(sample, token) + column, column < end && rows.added.data != nullptr);
    });
  }
};

/// Computes the row's statistics. Every thread of the block must call this.
template <class T, int Vec8s>
__device__ RowTerms measure(const NormRows<T>& rows, const Fetched<T, Vec8s>& row, const Vec8 (&weights)[Vec8s]) {
  const float share = 1 / static_cast<float>(rows.width);
  float guess = sizeof(T) == 2 ? near_mean_of(row.first) : 0;
  if (rows.op.centres && sizeof(T) > 2) {
    for_each_owned<Vec8s>(rows.group, [&](int slot, int /*column*/) {
      for (const float value : widened(row.x[slot]).at) guess += value;
    });
    guess = group_sum(guess, rows.group) * share;
  }
  float sums[4] = {};
  for_each_owned<Vec8s>(rows.group, [&](int slot, int column) {
    if (column >= row.end) return;
    const Vec8 values = widened(row.x[slot]);
    const Vec8 gradients = widened(row.dy[slot]);
    for (int i = 0; i < vec8_size; ++i) {
      const float centred = values.at[i] - guess;
      const float weighted = gradients.at[i] * weights[slot].at[i];
      sums[0] += centred * centred;
      sums[1] += weighted;
      sums[2] += weighted * centred;
      sums[3] += centred;
    }
  });
  group_sum_each(sums, rows.group);
  const auto [miss, inverse] = spread_of(sums[3] * share, sums[0] * share, rows.op.centres, rows.op.epsilon);
  return {guess + miss, inverse, rows.op.centres ? sums[1] * share : 0, (sums[2] - (miss * sums[1])) * share * inverse};
}

template <class T, int Vec8s>
__device__ void write_part(const NormRows<T>& rows, Vec8 (&sums)[Vec8s], float* parts) {
  if (parts == nullptr) return;
  for_each_owned<Vec8s>(rows.group, [&](int slot, int column) {
    block_column_sum(sums[slot], rows.group);
    if (static_cast<int>(threadIdx.x) < rows.group && column < rows.width) {
      store_vec8(parts + (int64_t{blockIdx.x} * rows.width) + column, sums[slot]);
    }
  });
}

template <class T, int Vec8s, bool SumsBias>
__global__ void __launch_bounds__(resident_threads, 1) norm_backward_kernel(const __grid_constant__ NormRows<T> rows) {
  const unsigned sample = blockIdx.x / rows.slices;
  const unsigned rows_per_block = blockDim.x / rows.group;
  const unsigned step = rows_per_block * rows.slices;
  const unsigned own = threadIdx.x / rows.group;
  Vec8 weights[Vec8s];
  for_each_owned<Vec8s>(rows.group, [&](int slot, int column) {
    weights[slot] = fetch_vec8(rows.weights.at(sample, 0) + column, column < rows.width);
  });
  Vec8 weight_sums[Vec8s] = {};
  Vec8 bias_sums[Vec8s] = {};
  int64_t first = int64_t{blockIdx.x % rows.slices} * rows_per_block;
  for (Fetched<T, Vec8s> next(rows, sample, first + own); first < rows.tokens; first += step) {
    const Fetched<T, Vec8s> row = next;
    next = Fetched<T, Vec8s>(rows, sample, first + own + step);
    // LayerNorm computes more per row than RMSNorm, so it needs a prefetch to keep memory busy.
    if (const int64_t later = first + own + (2 * step); rows.op.centres && later < rows.tokens) {
      const int column = min(static_cast<int>(threadIdx.x & (rows.group - 1)) * Vec8s * vec8_size, rows.width - 1);
      prefetch(rows.x.at(sample, later) + column);
      prefetch(rows.dy.at(sample, later) + column);
    }
    const RowTerms terms = measure(rows, row, weights);
    T* result = rows.dx + (((sample * rows.tokens) + first + own) * rows.width);
    for_each_owned<Vec8s>(rows.group, [&](int slot, int column) {
      if (column >= row.end) return;
      const Vec8 values = widened(row.x[slot]);
      const Vec8 gradients = widened(row.dy[slot]);
      Vec8 dx = widened(row.added[slot]);
      for (int i = 0; i < vec8_size; ++i) {
        const float normalised = (values.at[i] - terms.mean) * terms.inverse;
        dx.at[i] += terms.inverse *
                    ((gradients.at[i] * weights[slot].at[i]) - terms.mean_gradient - (normalised * terms.mean_product));
        weight_sums[slot].at[i] += gradients.at[i] * normalised;
        if (SumsBias) bias_sums[slot].at[i] += gradients.at[i];
      }
      store_vec8(result + column, dx);
    });
  }
  write_part(rows, weight_sums, rows.weight_parts);
  if (SumsBias) write_part(rows, bias_sums, rows.bias_parts);
}

bool norm_backward(const op::NormBackward& op, const Tensor& dy, const Tensor& x, const Tensor& weight,
                   const Tensor& added, const Tensor& dx, const Tensor& dweight, const Tensor& dbias) {
  const int64_t batch = x.size(0);
  const int64_t width = x.size(2);
  // Four vectors per thread spill registers.
  const int64_t vec8s = width <= 2 * vec8_size * resident_threads ? 2 : 4;
  const auto group = static_cast<int64_t>(std::bit_ceil<uint64_t>(divide_up(width, vec8s * vec8_size)));
  if (width % vec8_size != 0 || group > resident_threads || batch * width > INT32_MAX) return false;
  if (x.count() == 0 || !has_aligned_rows(dx.flatten(0, 2))) return false;
  const int64_t threads = std::max<int64_t>(group, block_threads);
  const int64_t blocks = multiprocessor_count() * (resident_threads / threads);
  const int64_t slices = std::clamp<int64_t>(blocks / batch, 1, divide_up(x.size(1), threads / group));
  const auto parts_of = [&](const Tensor& sums) {
    return sums ? Tensor({{batch, slices, width}, DType::f32}, x.device()) : sums;
  };
  const Tensor weight_parts = parts_of(dweight);
  const Tensor bias_parts = parts_of(dbias);
  const Tensor inputs[] = {with_aligned_rows(dy), with_aligned_rows(x), with_aligned_rows(added),
                           with_aligned_rows(weight)};
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    const NormRows<T> rows{.dy = StridedRows<const T>(inputs[0]),
                           .x = StridedRows<const T>(inputs[1]),
                           .added = StridedRows<const T>(inputs[2]),
                           .weights = StridedRows<const float>(inputs[3]),
                           .dx = dx.data<T>(),
                           .weight_parts = weight_parts.data<float>(),
                           .bias_parts = bias_parts.data<float>(),
                           .tokens = x.size(1),
                           .width = static_cast<int>(width),
                           .group = static_cast<int>(group),
                           .slices = static_cast<unsigned>(slices),
                           .op = op};
    const auto usual = dbias ? norm_backward_kernel<T, 2, true> : norm_backward_kernel<T, 2, false>;
    const auto kernel = vec8s == 2 ? usual : norm_backward_kernel<T, 4, true>;
    kernel<<<batch * slices, threads, 0, stream_of(dx)>>>(rows);
  });
  if (dweight) sum_parts(weight_parts, dweight);
  if (dbias) sum_parts(bias_parts, dbias);
  return true;
}

template <class T>
struct RotatedHeads {
  StridedRows<const T> dy;
  StridedRows<const T> x;
  const float* weights;
  const float* rotation;
  StridedRows<T> dx;
  uint32_t vectors;
  uint32_t lanes;  // A head's vectors lie in this many neighbouring threads.
  uint32_t heads;
  uint32_t tokens;
  float epsilon;
};

template <class T>
__global__ void __launch_bounds__(block_threads) norm_rotate_backward_kernel(RotatedHeads<T> all) {
  const uint32_t vector = (blockIdx.x * block_threads) + threadIdx.x;
  const uint32_t row = min(vector, all.vectors - 1) / all.lanes;
  const uint32_t column = vector % all.lanes * vec8_size;
  const uint32_t head = row % all.heads;
  const uint32_t token = row / all.heads % all.tokens;
  const uint32_t sample = row / all.heads / all.tokens;
  const Vec8 x = load_vec8(all.x.at(sample, token, head) + column);
  const Vec8 dy = load_vec8(all.dy.at(sample, token, head) + column);
  const Vec8 turn = load_vec8(all.rotation + (int64_t{token} * all.lanes * vec8_size) + column);
  Vec8 g = load_vec8(all.weights + column);
  for (int i = 0; i < vec8_size; i += 2) {
    g.at[i] *= (dy.at[i] * turn.at[i]) + (dy.at[i + 1] * turn.at[i + 1]);
    g.at[i + 1] *= (dy.at[i + 1] * turn.at[i]) - (dy.at[i] * turn.at[i + 1]);
  }
  float sums[2] = {};
  for (int i = 0; i < vec8_size; ++i) {
    sums[0] += x.at[i] * x.at[i];
    sums[1] += g.at[i] * x.at[i];
  }
  group_sum_each(sums, static_cast<int>(all.lanes));
  const float share = 1 / static_cast<float>(all.lanes * vec8_size);
  const float inverse = rsqrtf((sums[0] * share) + all.epsilon);
  for (int i = 0; i < vec8_size; ++i) g.at[i] = inverse * (g.at[i] - (x.at[i] * inverse * inverse * sums[1] * share));
  if (vector < all.vectors) store_vec8(all.dx.at(sample, token, head) + column, g);
}

bool norm_rotate_backward(const op::NormRotateBackward& op, const Tensor& dy, const Tensor& x, const Tensor& weight,
                          const Tensor& rotation, const Tensor& dx) {
  const int64_t vectors = x.count() / vec8_size;
  if (x.size(3) % vec8_size != 0 || warp_threads % (x.size(3) / vec8_size) != 0) return false;
  if (vectors > INT32_MAX || !has_aligned_rows(dx)) return false;
  const Tensor inputs[] = {with_aligned_rows(dy), with_aligned_rows(x), packed(weight, DType::f32),
                           packed(rotation, DType::f32)};
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    norm_rotate_backward_kernel<T><<<divide_up(vectors, block_threads), block_threads, 0, stream_of(dx)>>>(
        {.dy = StridedRows<const T>(inputs[0]),
         .x = StridedRows<const T>(inputs[1]),
         .weights = inputs[2].data<float>(),
         .rotation = inputs[3].data<float>(),
         .dx = StridedRows<T>(dx),
         .vectors = static_cast<uint32_t>(vectors),
         .lanes = static_cast<uint32_t>(x.size(3) / vec8_size),
         .heads = static_cast<uint32_t>(x.size(2)),
         .tokens = static_cast<uint32_t>(x.size(1)),
         .epsilon = op.epsilon});
  });
  return true;
}

}  // namespace

void add_norm_backward_kernels(KernelTable& table) {
  table.add(norm_backward);
  table.add(norm_rotate_backward, KernelTable::Outputs::any_strides);
}

}  // namespace upslope::cuda

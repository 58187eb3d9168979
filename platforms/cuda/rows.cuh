#pragma once

// For kernels that read each row once, into the registers of a group of threads, and write it once.

#include <bit>

#include "cuda/elements.cuh"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda {

constexpr int vec8s_per_thread = 3;  // the models' widths are mostly 3 times a power of two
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
  int ahead;  // If this is not 0, each row prefetches the one that lies so much further on.
};

/// Scale or shift vectors, each of which applies to `rows` consecutive rows.
struct Vectors {
  const float* data;
  int64_t stride;
  int64_t rows;

  __device__ const float* of(int64_t row) const { return data + (row < rows ? 0 : row / rows * stride); }
};

/// Shifting by the mean of a row's first vector gives its mean and variance in one reduction. That loses at most
/// log2(width / 8) of fp32's 24 bits, which a 16-bit row can spare.
template <class T>
__device__ float near_mean_of(const Vec8Of<T>& first) {
  float sum = 0;
  for (const float value : widened(first).at) sum += value;
  return sum / vec8_size;
}

struct Spread {
  float miss;  // The mean minus the guess.
  float inverse;
};

/// Computes the statistics from the means of x - guess and of its square.
__device__ inline Spread spread_of(float mean, float mean_square, bool centres, float epsilon) {
  const float miss = centres ? mean : 0;
  return {miss, rsqrtf(fabsf(mean_square - (miss * miss)) + epsilon)};
}

/// This thread's part of its row.
template <class T>
class Row {
 public:
  __device__ explicit Row(const Rows<T>& rows) : rows_(rows), index_(index_among(rows)) {
    Vec8Of<T> fetched[vec8s_per_thread];
    fetch(rows_.x, rows_.stride, fetched);
    const Vec8Of<T> first = fetch_vec8(rows_.x + (index_ * rows_.stride), index_ < rows_.count);
    // A multiprocessor holds only a few wide rows, and its reads would pause while it computes them.
    if (const int64_t later = index_ + rows_.ahead; rows_.ahead > 0 && later < rows_.count) {
      for_each([&](int column, Vec8& /*x*/) { prefetch(rows_.x + (later * rows_.stride) + column); });
    }
#pragma unroll
    for (int i = 0; i < vec8s_per_thread; ++i) values_[i] = widened(fetched[i]);
    near_mean_ = near_mean_of(first);
  }

  /// Holds the row of rows + others, rounded to T, and also writes that sum to others.y.
  __device__ Row(const Rows<T>& rows, const Rows<T>& others) : rows_(rows), index_(index_among(rows)) {
    Vec8Of<T> fetched[2][vec8s_per_thread];
    fetch(rows.x, rows.stride, fetched[0]);
    fetch(others.x, others.stride, fetched[1]);
#pragma unroll
    for (int i = 0; i < vec8s_per_thread; ++i) {
      Vec8 sum = widened(fetched[0][i]);
      const Vec8 other = widened(fetched[1][i]);
      for (int j = 0; j < vec8_size; ++j) sum.at[j] += other.at[j];
      values_[i] = widened(narrowed<T>(sum));
      if (holds(i)) store_vec8(others.y + (index_ * rows.width) + column_of(i), sum);
    }
  }

  __device__ int64_t index() const { return index_; }

  /// Returns this row with another place for its result.
  __device__ Row written_to(T* y) const {
    Row other = *this;
    other.rows_.y = y;
    return other;
  }

  /// The mean of term(x) over the whole row.
  template <class Term>
  __device__ float mean_of(Term term) {
    float sum = 0;
    for_each([&](int /*column*/, const Vec8& values) {
      for (const float value : values.at) sum += term(value);
    });
    return group_sum(sum, rows_.group) / static_cast<float>(rows_.width);
  }

  __device__ float inverse_deviation(float mean, float epsilon) {
    return rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
  }

  /// Makes the row (x - mean) / deviation * (scale_offset + scale) + shift. The mean is 0 unless it `centres`.
  __device__ void layer_norm(const Vectors& scales, float scale_offset, const Vectors& shifts, float epsilon,
                             bool centres = true) {
    float guess = 0;
    if (centres) guess = sizeof(T) == 2 ? near_mean_ : mean_of([](float x) { return x; });
    float sums[2] = {};
    for_each([&](int /*column*/, const Vec8& values) {
      for (const float value : values.at) {
        sums[0] += value - guess;
        sums[1] += (value - guess) * (value - guess);
      }
    });
    group_sum_each(sums, rows_.group);
    const float share = 1 / static_cast<float>(rows_.width);
    const Spread spread = spread_of(sums[0] * share, sums[1] * share, centres, epsilon);
    const float mean = guess + spread.miss;
    const float* row_scale = scales.of(index_);
    const float* row_shift = shifts.of(index_);
    for_each([&](int column, Vec8& x) {
      const Vec8 scale = load_vec8(row_scale + column);
      const Vec8 shift = load_vec8(row_shift + column);
      for (int i = 0; i < vec8_size; ++i)
        x.at[i] = ((x.at[i] - mean) * spread.inverse * (scale_offset + scale.at[i])) + shift.at[i];
    });
  }

  /// Adds other * factor * weights to the row.
  __device__ void add(const Row& other, float factor, const float* weights) {
#pragma unroll
    for (int i = 0; i < vec8s_per_thread; ++i) {
      if (!holds(i)) continue;
      const Vec8 weight = load_vec8(weights + column_of(i));
      for (int j = 0; j < vec8_size; ++j) values_[i].at[j] += other.values_[i].at[j] * factor * weight.at[j];
    }
  }

  /// Writes each vector once change(column, values) has changed it.
  template <class Change>
  __device__ void write(Change change) {
    for_each([&](int column, Vec8& values) {
      change(column, values);
      store_vec8(rows_.y + (index_ * rows_.width) + column, values);
    });
  }

  /// Calls body(column, values) for each vector.
  template <class Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < vec8s_per_thread; ++i) {
      if (holds(i)) body(column_of(i), values_[i]);
    }
  }

  /// Calls body(values) in whole warps, so that it may shuffle. A thread that lacks the vector has zeros for it.
  template <class Body>
  __device__ void for_each_in_warps(Body body) {
#pragma unroll
    for (int i = 0; i < vec8s_per_thread; ++i) {
      if (__any_sync(full_warp_mask, holds(i))) body(values_[i]);
    }
  }

 private:
  __device__ static int64_t index_among(const Rows<T>& rows) {
    return (int64_t{blockIdx.x} * (blockDim.x / rows.group)) + (threadIdx.x / rows.group);
  }
  __device__ int column_of(int i) const {
    return ((i * rows_.group) + static_cast<int>(threadIdx.x & (rows_.group - 1))) * vec8_size;
  }
  __device__ bool holds(int i) const { return index_ < rows_.count && column_of(i) < rows_.width; }

  __device__ void fetch(const T* x, int64_t stride, Vec8Of<T> (&fetched)[vec8s_per_thread]) const {
#pragma unroll
    for (int i = 0; i < vec8s_per_thread; ++i) fetched[i] = fetch_vec8(x + (index_ * stride) + column_of(i), holds(i));
  }

  Rows<T> rows_;
  int64_t index_;
  Vec8 values_[vec8s_per_thread];
  float near_mean_ = 0;
};

/// How the rows of x are spread over threads.
class RowLaunch {
 public:
  /// Each run of `together` values, a power of two, is held by neighbouring threads as the same vector of each.
  RowLaunch(const Tensor& x, Tensor y, int64_t together = 0)
      : x_(as_rows(x)),
        y_(std::move(y)),
        group_(
            std::max(static_cast<int64_t>(std::bit_ceil<uint64_t>(divide_up(x.size(-1), vec8s_per_thread * vec8_size))),
                     together / vec8_size)) {}

  bool is_possible() const {
    return x_.size(1) % vec8_size == 0 && group_ <= most_threads && has_aligned_rows(x_) && has_aligned_rows(y_);
  }
  int64_t group() const { return group_; }
  unsigned threads() const { return static_cast<unsigned>(std::max<int64_t>(group_, block_threads)); }
  unsigned blocks() const { return static_cast<unsigned>(divide_up(x_.size(0), threads() / group_)); }

  template <class T>
  Rows<T> rows() const {
    return {
        x_.data<T>(), x_.stride(0), y_.data<T>(), x_.size(0), static_cast<int>(x_.size(1)), static_cast<int>(group_),
        rows_ahead()};
  }

 private:
  int rows_ahead() const {
    constexpr int64_t least = 160;  // a little more than a card has multiprocessors
    return group_ < 2 * warp_threads ? 0 : static_cast<int>(std::max(least, least * most_threads / (2 * group_)));
  }

  Tensor x_;
  Tensor y_;
  int64_t group_;
};

}  // namespace upslope::cuda

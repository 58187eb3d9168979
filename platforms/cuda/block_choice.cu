// Which blocks of keys sparse attention keeps.

#include "cuda/block_choice.h"
#include "cuda/elements.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"
#include "upslope/core/copy.h"

namespace upslope::cuda {
namespace {

/// The grid is [blocks, heads, batch].
__device__ float* means_of_block(float* y, int64_t dim) {
  return y + (((((int64_t{blockIdx.z} * gridDim.y) + blockIdx.y) * gridDim.x) + blockIdx.x) * dim);
}

/// Each row of threads reads one token.
template <class T>
__global__ void pool_kernel(StridedRows<const T> x, int tokens, int block, float* y) {
  __shared__ Vec8 partial[block_threads];
  const int first = static_cast<int>(blockIdx.x) * block;
  const int count = min(block, tokens - first);
  Vec8 sums{};
#pragma unroll 8
  for (auto token = static_cast<int>(threadIdx.y); token < count; token += static_cast<int>(blockDim.y)) {
    const Vec8 values = load_vec8(x.at(blockIdx.z, first + token, blockIdx.y) + (threadIdx.x * vec8_size));
    for (int i = 0; i < vec8_size; ++i) sums.at[i] += values.at[i];
  }
  const unsigned thread = (threadIdx.y * blockDim.x) + threadIdx.x;
  partial[thread] = sums;
  __syncthreads();
  const unsigned dim = blockDim.x * vec8_size;
  float* means = means_of_block(y, dim);
  for (unsigned d = thread; d < dim; d += blockDim.x * blockDim.y) {
    float sum = 0;
    for (unsigned row = 0; row < blockDim.y; ++row)
      sum += partial[(row * blockDim.x) + (d / vec8_size)].at[d % vec8_size];
    means[d] = sum / static_cast<float>(count);
  }
}

/// The same for any width and strides, which the weights between blocks have. Each thread takes whole channels.
template <class T>
__global__ void pool_channels_kernel(StridedRows<const T> x, int64_t channel_stride, int dim, int tokens, int block,
                                     float* y) {
  const int first = static_cast<int>(blockIdx.x) * block;
  const int count = min(block, tokens - first);
  for (auto d = static_cast<int>(threadIdx.x); d < dim; d += block_threads) {
    float sum = 0;
    for (int token = first; token < first + count; ++token) {
      sum += static_cast<float>(x.at(blockIdx.z, token, blockIdx.y)[d * channel_stride]);
    }
    means_of_block(y, dim)[d] = sum / static_cast<float>(count);
  }
}

/// Each thread block handles one row of scores. Rows are short, so a key block is ranked by counting higher scores.
__global__ void keep_kernel(op::KeepBlocks op, const float* scores, int query_blocks, int key_blocks, int32_t* kept) {
  extern __shared__ int32_t priorities[];  // NOLINT(readability-redundant-declaration)
  int32_t* is_kept = priorities + key_blocks;
  const auto for_each_block = [&](auto body) {
    for (auto block = static_cast<int>(threadIdx.x); block < key_blocks; block += block_threads) body(block);
    __syncthreads();
  };
  for_each_block([&](int block) {
    priorities[block] =
        op.priority(blockIdx.x % query_blocks, block, scores[(int64_t{blockIdx.x} * key_blocks) + block]);
  });
  for_each_block([&](int block) {
    const int32_t own = priorities[block];
    int above = 0;
    for (int other = 0; other < key_blocks; ++other) {
      above += priorities[other] > own || (priorities[other] == own && other < block) ? 1 : 0;
    }
    is_kept[block] = above < op.kept ? 1 : 0;
  });
  for_each_block([&](int block) {
    int place = 0;
    for (int other = 0; other < block; ++other) place += is_kept[other];
    if (is_kept[block] != 0) kept[(blockIdx.x * op.kept) + place] = block;
  });
}

bool keep_blocks(const op::KeepBlocks& op, const Tensor& scores, const Tensor& kept) {
  const size_t shared_bytes = 2 * scores.size(3) * sizeof(int32_t);
  if (shared_bytes > size_t{48} << 10) return false;  // The limit is 786,432 tokens.
  const Tensor rows = contiguous(scores);
  keep_kernel<<<kept.count() / op.kept, block_threads, shared_bytes, stream_of(kept)>>>(
      op, rows.data<float>(), static_cast<int>(scores.size(2)), static_cast<int>(scores.size(3)), kept.data<int32_t>());
  return true;
}

}  // namespace

bool pool_tokens(const op::PoolTokens& op, const Tensor& x, const Tensor& y) {
  if (std::max(y.size(0), y.size(1)) > UINT16_MAX) return false;
  const dim3 grid(y.size(2), y.size(1), y.size(0));
  const auto tokens = static_cast<int>(x.size(1));
  const auto block = static_cast<int>(op.block);
  const auto dim = static_cast<int>(x.size(3));
  const int vec8s = dim / vec8_size;
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    const StridedRows<const T> rows(x);
    if (dim % vec8_size == 0 && vec8s <= block_threads && has_aligned_rows(x)) {
      pool_kernel<<<grid, dim3(vec8s, block_threads / vec8s), 0, stream_of(y)>>>(rows, tokens, block, y.data<float>());
    } else {
      pool_channels_kernel<<<grid, block_threads, 0, stream_of(y)>>>(rows, x.stride(3), dim, tokens, block,
                                                                     y.data<float>());
    }
  });
  return true;
}

void add_block_choice_kernels(KernelTable& table) {
  table.add(pool_tokens);
  table.add(keep_blocks);
}

}  // namespace upslope::cuda

// The kernels that choose which blocks of keys block-sparse attention keeps.

#include "cpu/block_choice.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "cpu/vector_math.h"
#include "upslope/core/copy.h"

namespace upslope::cpu {

void pool_tokens(const op::PoolTokens& op, const Tensor& x, const Tensor& y) {
  const int64_t tokens = x.size(1);
  const int64_t blocks = y.size(2);
  const int64_t dim = y.size(3);
  parallel_for(x.device(), y.count() / dim, op.block * dim, dim, [&](int64_t index, float* buffer) {
    const int64_t first = index % blocks * op.block;
    const int64_t count = std::min(op.block, tokens - first);
    float* sums = y.data<float>() + (index * dim);
    std::fill_n(sums, dim, 0.0F);
    for (int64_t token = first; token < first + count; ++token) {
      math::binary(BinaryFunction::add, sums, head_vector(x, index / blocks, token).read(buffer), sums, dim);
    }
    math::unary({UnaryFunction::affine, 1 / static_cast<float>(count), 0}, sums, sums, dim);
  });
}

namespace {

void keep_blocks(const op::KeepBlocks& op, const Tensor& scores, const Tensor& kept) {
  const Tensor rows = contiguous(scores);
  const int64_t query_blocks = scores.size(2);
  const int64_t key_blocks = scores.size(3);
  parallel_for(rows.device(), rows.count() / key_blocks, key_blocks, key_blocks, [&](int64_t row, float* scratch) {
    const float* own = rows.data<float>() + (row * key_blocks);
    const std::span order(reinterpret_cast<int32_t*>(scratch), key_blocks);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::nth_element(order, order.begin() + op.kept - 1, std::greater(), [&](int32_t block) {
      return std::pair(op.priority(row % query_blocks, block, own[block]), -block);
    });
    std::ranges::sort(order.first(op.kept));
    std::ranges::copy(order.first(op.kept), kept.data<int32_t>() + (row * op.kept));
  });
}

}  // namespace

void add_block_choice_kernels(KernelTable& table) {
  table.add(pool_tokens);
  table.add(keep_blocks);
}

}  // namespace upslope::cpu

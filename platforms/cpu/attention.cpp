// Flash attention: keys are taken in blocks, with an online softmax. Queries lie across the vector lanes, so that the
// softmax needs no sum across lanes: scores are [key, query] and results are [dim, query].

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/block_choice.h"
#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "upslope/core/copy.h"
#include "upslope/core/lossy_attributes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/tiles.h"

HWY_BEFORE_NAMESPACE();
namespace upslope::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t block_keys = 128;
constexpr int64_t block_queries = 192;    // These queries share each block of keys while it is in the cache.
constexpr float negligible_power = -100;  // Smaller weights would make slow denormal products.

/// Holds keys and values as fp32 blocks. Each head and block has keys [key, dim] and then values [dim, key].
class PackedKeys {
 public:
  PackedKeys(const Tensor& k, const Tensor& v)
      : count_(k.size(1)),
        dim_(k.size(3)),
        blocks_(divide_up(count_, block_keys)),
        packed_({{k.size(0) * k.size(2) * blocks_, 2, block_keys * dim_}, DType::f32}, k.device()) {
    parallel_for(k.device(), packed_.size(0), 2 * block_keys * dim_, dim_, [&](int64_t index, float* buffer) HWY_ATTR {
      const int64_t head = index / blocks_;
      const int64_t first = index % blocks_ * block_keys;
      float* turned = values(head, first);
      for (int64_t key = 0; key < std::min(block_keys, count_ - first); ++key) {
        std::copy_n(head_vector(k, head, first + key).read(buffer), dim_, keys(head, first) + (key * dim_));
        const float* value = head_vector(v, head, first + key).read(buffer);
        for (int64_t d = 0; d < dim_; ++d) turned[(d * block_keys) + key] = value[d];
      }
    });
  }

  float* keys(int64_t head, int64_t first) const { return block_of(head, first) + (first % block_keys * dim_); }
  float* values(int64_t head, int64_t first) const {
    return block_of(head, first) + (block_keys * dim_) + (first % block_keys);
  }

 private:
  float* block_of(int64_t head, int64_t key) const {
    return packed_.data<float>() + (((head * blocks_) + (key / block_keys)) * 2 * block_keys * dim_);
  }

  int64_t count_;
  int64_t dim_;
  int64_t blocks_;
  Tensor packed_;
};

/// The online softmax's state for panel_width queries, in scratch memory. Scores are in base 2.
class QueryPanel {
 public:
  static int64_t floats_for(int64_t dim) { return ((2 * dim) + 3) * panel_width; }

  QueryPanel(float* scratch, int64_t dim)
      : dim_(dim),
        queries_(scratch),
        results_(queries_ + (dim * panel_width)),
        totals_(results_ + (dim * panel_width)),
        decays_(totals_ + panel_width),
        peaks_(decays_ + panel_width) {}

  void clear() {
    std::fill(queries_, peaks_, 0.0F);
    std::fill_n(peaks_, panel_width, std::numeric_limits<float>::lowest());
  }

  void set_query(int64_t column, const float* query, float scale) {
    for (int64_t d = 0; d < dim_; ++d) queries_[(d * panel_width) + column] = query[d] * scale * log2_e;
  }

  HWY_NOINLINE void score(const float* keys, int64_t count, float* scores) const {
    multiply_panel(keys, dim_, count, queries_, dim_, [&](int64_t key, int64_t column, Vector sums) HWY_ATTR {
      hn::StoreU(sums, floats, scores + (key * panel_width) + column);
    });
  }

  /// Turns scores into weights relative to the new running maximum, and records the factor that rescales the earlier
  /// sums.
  HWY_NOINLINE void weigh(float* scores, int64_t count) {
    for (int64_t column = 0; column < panel_width; column += lanes) {
      const Vector old_peak = hn::LoadU(floats, peaks_ + column);
      Vector peak = old_peak;
      for (int64_t key = 0; key < count; ++key) {
        peak = hn::Max(peak, hn::LoadU(floats, scores + (key * panel_width) + column));
      }
      Vector total = splat(0);
      for (int64_t key = 0; key < count; ++key) {
        float* score = scores + (key * panel_width) + column;
        const Vector weight = power_of_two(hn::Sub(hn::LoadU(floats, score), peak), negligible_power);
        hn::StoreU(weight, floats, score);
        total = hn::Add(total, weight);
      }
      const Vector decay = power_of_two(hn::Sub(old_peak, peak), negligible_power);
      hn::StoreU(hn::MulAdd(hn::LoadU(floats, totals_ + column), decay, total), floats, totals_ + column);
      hn::StoreU(decay, floats, decays_ + column);
      hn::StoreU(peak, floats, peaks_ + column);
    }
  }

  HWY_NOINLINE void accumulate(const float* values, int64_t count, const float* weights) {
    multiply_panel(values, block_keys, dim_, weights, count, [this](int64_t d, int64_t column, Vector sums) HWY_ATTR {
      float* result = results_ + (d * panel_width) + column;
      hn::StoreU(hn::MulAdd(hn::LoadU(floats, result), hn::LoadU(floats, decays_ + column), sums), floats, result);
    });
  }

  /// Writes one query's result, and returns its log-sum-exp.
  float finish(int64_t column, float* result) const {
    const float inverse = 1 / totals_[column];
    for (int64_t d = 0; d < dim_; ++d) result[d] = results_[(d * panel_width) + column] * inverse;
    return (peaks_[column] + std::log2(totals_[column])) / log2_e;
  }

 private:
  int64_t dim_;
  float* queries_;
  float* results_;
  float* totals_;
  float* decays_;
  float* peaks_;
};

/// Adds bias[head, query.., key..] to a block of scores.
void add_bias(const Tensor& bias, int64_t head, int64_t query, int64_t queries, int64_t key, int64_t keys,
              float* scores) {
  if (!bias) return;
  const int64_t heads = bias.shape().begin()[1];
  const int64_t* strides = bias.strides().begin();
  const float* corner = bias.data<float>() + (head / heads * strides[0]) + (head % heads * strides[1]) +
                        (query * strides[2]) + (key * strides[3]);
  for (int64_t column = 0; column < queries; ++column) {
    for (int64_t row = 0; row < keys; ++row) {
      scores[(row * panel_width) + column] += log2_e * corner[(column * strides[2]) + (row * strides[3])];
    }
  }
}

void add_to_row(float* scores, float bias) {
  for (int64_t column = 0; column < panel_width; ++column) scores[column] += bias;
}

/// The blocks of keys that each block of queries attends to, and the means that stand in for the others.
struct Sparsity {
  Tensor kept;  // This is contiguous.
  PackedKeys means;

  std::span<const int32_t> kept_by(int64_t query_block) const {
    return {kept.data<int32_t>() + (query_block * kept.size(3)), static_cast<size_t>(kept.size(3))};
  }
};

/// Adds the means of the blocks that `kept` leaves out to a panel's softmax. A short last block is among the kept.
void attend_to_means(QueryPanel panel, op::Blocks blocks, const PackedKeys& means, int64_t head, int64_t keys,
                     std::span<const int32_t> kept, float* scores) {
  const int64_t pooled = blocks.pooled_keys();
  const float count_bias = std::log2(static_cast<float>(pooled));
  for (int64_t first = 0; first < keys / pooled; first += block_keys) {
    const int64_t count = std::min(block_keys, (keys / pooled) - first);
    panel.score(means.keys(head, first), count, scores);
    for (int64_t row = 0; row < count; ++row) {
      const bool is_kept = std::ranges::binary_search(kept, (first + row) * pooled / blocks.keys);
      add_to_row(scores + (row * panel_width), is_kept ? -INFINITY : count_bias);
    }
    panel.weigh(scores, count);
    panel.accumulate(means.values(head, first), count, scores);
  }
}

/// Each task takes one block of queries. Attention is dense if `sparsity` is null.
void attend_blocks(const op::Attention& op, op::Blocks blocks, const Sparsity* sparsity, const Tensor& q,
                   const Tensor& k, const Tensor& v, const Tensor& bias, const Tensor& y, const Tensor& log_sum_exp) {
  const int64_t queries = q.size(1);
  const int64_t keys = k.size(1);
  const int64_t dim = q.size(3);
  const int64_t query_blocks = divide_up(queries, blocks.queries);
  std::vector<int32_t> all_blocks(static_cast<size_t>(divide_up(keys, blocks.keys)));
  std::iota(all_blocks.begin(), all_blocks.end(), 0);
  const int64_t panel_floats = QueryPanel::floats_for(dim);
  const int64_t query_block_floats = divide_up(blocks.queries, panel_width) * panel_floats;
  const float last_key_bias = std::log2(static_cast<float>(op.last_key_copies));
  const PackedKeys packed(k, v);

  const auto attend_query_block = [&](int64_t index, float* scratch) HWY_ATTR {
    const int64_t head = index / query_blocks;
    const int64_t start = index % query_blocks * blocks.queries;
    const int64_t count = std::min(blocks.queries, queries - start);
    float* scores = scratch + query_block_floats;
    float* buffer = scores + (block_keys * panel_width);
    const auto panel_of = [&](int64_t query) {
      return QueryPanel(scratch + (query / panel_width * panel_floats), dim);
    };

    for (int64_t i = 0; i < count; i += panel_width) panel_of(i).clear();
    for (int64_t i = 0; i < count; ++i) {
      panel_of(i).set_query(i % panel_width, head_vector(q, head, start + i).read(buffer), op.scale);
    }
    const std::span<const int32_t> seen =
        sparsity != nullptr ? sparsity->kept_by(index) : std::span<const int32_t>(all_blocks);
    for (const int32_t key_block : seen) {
      const int64_t key = key_block * blocks.keys;
      const int64_t block = std::min(blocks.keys, keys - key);
      for (int64_t i = 0; i < count; i += panel_width) {
        QueryPanel panel = panel_of(i);
        panel.score(packed.keys(head, key), block, scores);
        add_bias(bias, head, start + i, std::min(panel_width, count - i), key, block, scores);
        if (key + block == keys) add_to_row(scores + ((block - 1) * panel_width), last_key_bias);
        panel.weigh(scores, block);
        panel.accumulate(packed.values(head, key), block, scores);
      }
    }
    for (int64_t i = 0; sparsity != nullptr && i < count; i += panel_width) {
      attend_to_means(panel_of(i), blocks, sparsity->means, head, keys, seen, scores);
    }
    for (int64_t i = 0; i < count; ++i) {
      const float total = panel_of(i).finish(i % panel_width, buffer);
      head_vector(y, head, start + i).write(buffer);
      if (log_sum_exp) log_sum_exp.data<float>()[(head * queries) + start + i] = total;
    }
  };
  parallel_for(q.device(), q.size(0) * q.size(2) * query_blocks, blocks.queries * keys * dim,
               query_block_floats + (block_keys * panel_width) + dim, attend_query_block);
}

void attend(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
            const Tensor& y, const Tensor& log_sum_exp) {
  attend_blocks(op, {block_queries, block_keys}, nullptr, q, k, v, bias, y, log_sum_exp);
}

// This kernel always computes in fp32, even if the op allows 8 bits.
bool attend_sparsely(const op::SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& kept, const Tensor& key_means, const Tensor& /*least*/, const Tensor& y,
                     const Tensor& /*scales*/) {
  if (op.gives_fp8 || block_keys % op.blocks.keys != 0) return false;
  const Tensor value_means(key_means.spec(), v.device());
  pool_tokens({op.blocks.pooled_keys()}, v, value_means);
  const Sparsity sparsity{contiguous(kept), {key_means.transpose(1, 2), value_means.transpose(1, 2)}};
  attend_blocks({op.scale, 1, false}, op.blocks, &sparsity, q, k, v, {}, y, {});
  return true;
}

}  // namespace
}  // namespace upslope::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace upslope::cpu {

HWY_EXPORT(attend);
HWY_EXPORT(attend_sparsely);

void add_attention_kernels(KernelTable& table) {
  table.add(HWY_DYNAMIC_POINTER(attend));
  table.add(HWY_DYNAMIC_POINTER(attend_sparsely));
  table.add(+[](const op::OffersLossyAttention& question) { return !question.eight_bit; });
}

}  // namespace upslope::cpu
#endif

#include "cuda/ampere/attention.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda {
namespace {

/// The 16-bit kernel is assumed to reach two thirds of cuDNN's rate, and the means add a thirty-second of the keys.
constexpr float largest_useful_share = 0.6F;

bool takes_heads(DType dtype, int64_t dim) {
  return (dtype == DType::bf16 || dtype == DType::f16) && (dim == 128 || dim == 64);
}

bool takes(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y) {
  return takes_heads(q.dtype(), q.size(3)) && std::max(q.size(1), k.size(1)) < INT32_MAX / 2 &&
         std::max(q.size(0), q.size(2)) <= UINT16_MAX && has_aligned_rows(q) && has_aligned_rows(k) &&
         has_aligned_rows(v) && has_aligned_rows(y);
}

bool offers(const op::OffersLossyAttention& question) {
  return takes_heads(question.dtype, question.dim) &&
         (question.eight_bit || question.kept_share <= largest_useful_share) &&
         (question.kept_share == 1 || question.blocks == ampere::sparse_blocks);
}

/// Dense attention in 16 bits is left to cuDNN.
bool lossy_attention(const op::LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& least, const Tensor& y, const Tensor& scales) {
  if (!op.eight_bit || !takes(q, k, v, y)) return false;
  const OwnedResultScales result_scales(least, scales);
  ampere::attend_in_8_bits(
      {.scale = op.scale, .q = q, .k = k, .v = v, .y = y, .scales = result_scales, .centre = centre_of_keys(k)});
  return true;
}

bool sparse_attention(const op::SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& kept, const Tensor& key_means, const Tensor& least, const Tensor& y,
                      const Tensor& scales) {
  if (!takes(q, k, v, y) || op.blocks != ampere::sparse_blocks) return false;
  const OwnedResultScales result_scales(least, scales);
  const auto attend = op.eight_bit ? ampere::attend_in_8_bits : ampere::attend_in_16_bits;
  attend({.scale = op.scale,
          .q = q,
          .k = k,
          .v = v,
          .y = y,
          .scales = result_scales,
          .centre = op.eight_bit ? centre_of_keys(k) : Tensor(),
          .kept = contiguous(kept),
          .key_means = key_means});
  return true;
}

}  // namespace

void add_lossy_attention_kernels(KernelTable& table) {
  table.add(offers);
  table.add(lossy_attention, KernelTable::Outputs::any_strides);
  table.add(sparse_attention, KernelTable::Outputs::any_strides);
}

}  // namespace upslope::cuda

// Attention and convolution through cuDNN.

#include "cuda/cudnn_graphs.h"
#include "cuda/epilogue.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda {
namespace {

// What is declined runs composed, a band of queries at a time.
bool attention(const op::Attention& op, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
               const Tensor& y, const Tensor& log_sum_exp) {
  constexpr int64_t widest_head = 128;  // on every supported card
  if (q.dtype() == DType::f32 || bias || q.size(3) % 8 != 0 || q.size(3) > widest_head) return false;
  if (!has_aligned_rows(y)) return false;
  const auto by_head = [](const Tensor& x) { return (has_aligned_rows(x) ? x : packed(x, x.dtype())).transpose(1, 2); };
  return cudnn_attention(op.scale, by_head(q), by_head(repeat_last(k, 1, op.last_key_copies)),
                         by_head(repeat_last(v, 1, op.last_key_copies)), by_head(y), log_sum_exp);
}

bool convolution(const op::Convolution& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& residual, const Tensor& y) {
  const auto named = [&](const Tensor& tensor) { return packed(tensor, x.dtype()).permute({0, 4, 1, 2, 3}); };
  if (!cudnn_convolution(op, named(x), named(weight), named(y))) return false;
  finish_in_place(y, packed(bias, x.dtype()), {}, packed(residual, x.dtype()));
  return true;
}

}  // namespace

void add_cudnn_kernels(KernelTable& table) {
  table.add(attention, KernelTable::Outputs::any_strides);
  table.add(convolution);
}

}  // namespace upslope::cuda

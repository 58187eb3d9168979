#include "cuda/ampere/attention.cuh"
#include "cuda/ampere/eight_bit_products.cuh"
#include "cuda/ampere/sixteen_bit_products.cuh"
#include "cuda/block_choice.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"

namespace upslope::cuda::ampere {
namespace {

/// Returns the means of the keys and of the values as fp32 [batch, heads, means, dim].
std::array<Tensor, 2> means_of(const Arguments& arguments) {
  const Tensor value_means(arguments.key_means.spec(), arguments.v.device());
  pool_tokens({pooled_keys}, arguments.v, value_means);
  return {packed(arguments.key_means, DType::f32), value_means};
}

template <int Dim>
void attend_in_8_bits(const Arguments& arguments) {
  const Tensor& q = arguments.q;
  const int mean_tiles = arguments.kept ? tiles_of(arguments.key_means.size(2)) : 0;
  const int head_tiles = mean_tiles + (arguments.partial ? 0 : tiles_of(arguments.k.size(1)));
  const Tensor key_scales({{q.size(0), q.size(2), head_tiles}, DType::f32}, q.device());
  const Tensor memory = workspace(key_scales.count() * sizeof(ByteTile<Dim>), q.device());
  const ByteTiles<Dim> tiles{memory.data<ByteTile<Dim>>(), key_scales.data<float>(), mean_tiles, head_tiles};
  const auto pack = [&](const Tensor& k, const Tensor& v, bool has_means) {
    with_type(k.dtype(), [&]<class T>(T /*type*/) {
      pack_kernel<<<dim3(tiles_of(k.size(1)), k.size(2), k.size(0)), Dim, 0, stream_of(k)>>>(
          StridedRows<const T>(k), StridedRows<const T>(v), static_cast<int>(k.size(1)), arguments.centre.data<float>(),
          tiles, has_means, has_means ? nullptr : arguments.scales.of_values);
    });
  };
  if (!arguments.partial) pack(arguments.k, arguments.v, false);
  if (arguments.kept) {
    const std::array<Tensor, 2> means = means_of(arguments);
    pack(means[0].transpose(1, 2), means[1].transpose(1, 2), true);
  }
  launch_flash_attention<EightBitProducts<Dim>>(arguments, tiles);
}

template <class T, int Dim>
void attend_in_16_bits(const Arguments& arguments) {
  raise_to_values(arguments.v, arguments.scales.of_values);
  std::array<Tensor, 2> means = means_of(arguments);
  for (Tensor& x : means) x = packed(x, arguments.q.dtype()).transpose(1, 2);
  launch_flash_attention<SixteenBitProducts<T, Dim>>(arguments, {{arguments.k, arguments.v}, {means[0], means[1]}});
}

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
         (question.kept_share == 1 || question.blocks == sparse_blocks);
}

/// Dense attention in 16 bits is left to cuDNN.
bool lossy_attention(const op::LossyAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const Tensor& least, const Tensor& y, const Tensor& scales) {
  if (!op.eight_bit || !takes(q, k, v, y)) return false;
  const OwnedResultScales result_scales(least, scales);
  attend({.scale = op.scale, .q = q, .k = k, .v = v, .y = y, .scales = result_scales, .centre = centre_of_keys(k)});
  return true;
}

bool sparse_attention(const op::SparseAttention& op, const Tensor& q, const Tensor& k, const Tensor& v,
                      const Tensor& kept, const Tensor& key_means, const Tensor& least, const Tensor& y,
                      const Tensor& scales) {
  if (!takes(q, k, v, y) || op.blocks != sparse_blocks) return false;
  const OwnedResultScales result_scales(least, scales);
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

void attend(const Arguments& arguments) {
  const bool is_wide = arguments.q.size(3) == 128;
  if (arguments.centre) {
    (is_wide ? attend_in_8_bits<128> : attend_in_8_bits<64>)(arguments);
  } else if (arguments.q.dtype() == DType::bf16) {
    (is_wide ? attend_in_16_bits<__nv_bfloat16, 128> : attend_in_16_bits<__nv_bfloat16, 64>)(arguments);
  } else {
    (is_wide ? attend_in_16_bits<__half, 128> : attend_in_16_bits<__half, 64>)(arguments);
  }
}

void add_attention(KernelTable& table) {
  table.add(offers);
  table.add(lossy_attention, KernelTable::Outputs::any_strides);
  table.add(sparse_attention, KernelTable::Outputs::any_strides);
}

}  // namespace upslope::cuda::ampere

#include "upslope/models/vae/latent_norm.h"

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"

namespace upslope::vae {
namespace {

/// Repeats a patch's statistics over the rows and columns of x. A preview's last patches may be cut short.
Tensor tiled_over(const Tensor& statistics, const Tensor& x) {
  if (statistics.rank() == 1) return statistics;
  const int64_t side = statistics.size(0);
  const Shape patches{divide_up(x.size(2), side), side, divide_up(x.size(3), side), side, statistics.size(2)};
  const Tensor tiled = contiguous(statistics.unsqueeze(1).unsqueeze(0).expand(patches));
  return tiled.flatten(2, 3).flatten(0, 1).narrow(0, 0, x.size(2)).narrow(1, 0, x.size(3));
}

}  // namespace

LatentNorm::LatentNorm(const std::vector<float>& mean, const std::vector<float>& deviation, Device& device)
    : LatentNorm(Tensor::from_host(mean, {std::ssize(mean)}, device),
                 Tensor::from_host(deviation, {std::ssize(deviation)}, device)) {}

Tensor LatentNorm::denormalised(const Tensor& latents) const {
  const Tensor x = latents.permute({0, 2, 3, 4, 1});
  return x * tiled_over(deviation_, x) + tiled_over(mean_, x);
}

Posterior LatentNorm::posterior(const Tensor& moments) const {
  const auto [mean, log_variance] = cast(moments, DType::f32).chunk<2>(-1);
  const Tensor deviation = exp(0.5F * clamp(log_variance, -30, 20));  // The limits are diffusers'.
  const Tensor unit = tiled_over(deviation_, mean);
  const auto channels_first = [](const Tensor& x) { return contiguous(x.permute({0, 4, 1, 2, 3})); };
  return {channels_first((mean - tiled_over(mean_, mean)) / unit), channels_first(deviation / unit)};
}

}  // namespace upslope::vae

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

LatentNorm LatentNorm::of(const KlConfig& config, const nn::Parameters& vae) {
  const int64_t count = config.latent_channels;
  if (!config.has_batch_norm) {
    return {std::vector(count, config.shift), std::vector(count, 1 / config.scale), vae.device()};
  }
  // The batch norm's channels hold each latent channel's patch, row by row.
  const auto statistic = [&](std::string_view name) {
    const int64_t side = config.patch;
    return vae.precise(name, {count * side * side}).unflatten(0, {count, side, side}).permute({1, 2, 0});
  };
  return {statistic("bn.running_mean"), sqrt(statistic("bn.running_var") + config.batch_norm_epsilon)};
}

Tensor LatentNorm::normalised(const Tensor& x) const {
  return contiguous(((x - tiled_over(mean_, x)) / tiled_over(deviation_, x)).permute({0, 4, 1, 2, 3}));
}

Tensor LatentNorm::denormalised(const Tensor& latents) const {
  const Tensor x = latents.permute({0, 2, 3, 4, 1});
  return x * tiled_over(deviation_, x) + tiled_over(mean_, x);
}

Posterior LatentNorm::posterior(const Tensor& moments) const {
  const auto [mean, log_variance] = cast(moments, DType::f32).chunk<2>(-1);
  const Tensor deviation = exp(0.5F * clamp(log_variance, -30, 20));  // The limits are diffusers'.
  return {normalised(mean), contiguous((deviation / tiled_over(deviation_, mean)).permute({0, 4, 1, 2, 3}))};
}

}  // namespace upslope::vae

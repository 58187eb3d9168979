#include "upslope/models/mmdit/modulation.h"

#include "upslope/core/copy.h"
#include "upslope/models/mmdit/joint_block.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"

namespace upslope::mmdit {
namespace {

constexpr int64_t sinusoid_count = 256;

nn::Mlp embedder(const nn::Parameters& parameters, std::string_view name, int64_t in, int64_t width) {
  return nn::Mlp::embedder(parameters.in(DType::f32) / "time_text_embed" / name, in, Activation::silu, width);
}

}  // namespace

Modulation::Modulation(const nn::Parameters& parameters, const Layers& layers, int64_t width, int64_t pooled_width,
                       bool takes_guidance, nn::BlockOffloader& offloader)
    : placement_(parameters.placement()),
      width_(width),
      timestep_embedder_(embedder(parameters, "timestep_embedder", sinusoid_count, width)),
      layers_(
          parameters, {0, std::ssize(layers)},
          [layers, width](const nn::Parameters& all, int64_t index) {
            std::vector<Share> made;
            for (const auto& [name, rows] : layers[index]) {
              const Range own = nn::hidden_share(all, rows * width);
              made.push_back({{all / name, {.in = width, .out = rows * width, .own_outputs = own}}, own, rows * width});
            }
            return made;
          },
          offloader, /*rarely_used=*/true) {
  if (pooled_width > 0) text_embedder_ = embedder(parameters, "text_embedder", pooled_width, width);
  if (takes_guidance) guidance_embedder_ = embedder(parameters, "guidance_embedder", sinusoid_count, width);
  for (int64_t i = 0; i < layers_.size(); ++i) {
    starts_.push_back(starts_.back());
    for (const Layer& layer : layers[i]) starts_.back() += layers_.has(i) ? layer.rows : 0;
  }
}

Tensor Modulation::operator()(std::span<const float> timesteps, const Tensor& pooled, double guidance_scale) const {
  Device& device = *placement_.device;
  Tensor sum = timestep_embedder_(nn::sinusoidal_embedding(timesteps, sinusoid_count, device));
  if (text_embedder_) sum = sum + (*text_embedder_)(cast(pooled, DType::f32));
  if (guidance_embedder_) {
    const std::array guidance{1000 * static_cast<float>(guidance_scale)};
    sum = sum + (*guidance_embedder_)(nn::sinusoidal_embedding(guidance, sinusoid_count, device));
  }
  const Tensor embedding = cast(activate(sum, Activation::silu), placement_.dtype);

  const Tensor all = zeros({{embedding.size(0), starts_.back() * width_}, DType::f32}, device);
  int64_t start = 0;
  for (int64_t i = 0; i < layers_.size(); ++i) {
    if (!layers_.has(i)) continue;
    for (const Share& share : layers_[i]) {
      copy(share.layer(embedding), all.narrow(1, start + share.own.first, share.own.count));
      start += share.all;
    }
  }
  if (Communicator* const group = layers_.group()) group->all_reduce(all).wait();
  return all.unflatten(1, {-1, width_});
}

Tensor Modulation::for_head(const Tensor& x, const Tensor& all, const SequenceShard& shard) const {
  const auto [scale, shift] = of_block(all, layers_.size() - 1).chunk<2>(1);
  return norm_modulate(shard.rows_of("image").of(x, 1), scale, shift, epsilon);
}

}  // namespace upslope::mmdit

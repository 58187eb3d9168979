#include "upslope/models/mmdit/modulation.h"

#include "upslope/core/copy.h"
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
                       bool takes_guidance, nn::Residency& residency)
    : placement_(parameters.placement()),
      width_(width),
      of_time_(embedder(parameters, "timestep_embedder", sinusoid_count, width)),
      of_text_(embedder(parameters, "text_embedder", pooled_width, width)),
      layers_(
          parameters, std::ssize(layers),
          [layers, width](const nn::Parameters& all, int64_t index) {
            std::vector<nn::Linear> made;
            for (const auto& [name, rows] : layers[index])
              made.push_back({all / name, {.in = width, .out = rows * width}});
            return made;
          },
          residency, /*rarely_used=*/true) {
  if (takes_guidance) of_guidance_ = embedder(parameters, "guidance_embedder", sinusoid_count, width);
  for (const std::vector<Layer>& block : layers) {
    starts_.push_back(starts_.back());
    for (const Layer& layer : block) starts_.back() += layer.rows;
  }
}

Tensor Modulation::operator()(const Network::Task& task) const {
  Device& device = *placement_.device;
  Tensor sum =
      of_time_(nn::sinusoids(task.timesteps, sinusoid_count, device)) + of_text_(cast(task.prompt.pooled, DType::f32));
  if (of_guidance_) {
    const std::array guidance{1000 * static_cast<float>(task.guidance_scale)};
    sum = sum + (*of_guidance_)(nn::sinusoids(guidance, sinusoid_count, device));
  }
  const Tensor embedding = cast(activate(sum, Activation::silu), placement_.dtype);

  const Tensor all({{embedding.size(0), starts_.back() * width_}, DType::f32}, device);
  int64_t start = 0;
  for (int64_t i = 0; i < layers_.size(); ++i) {
    for (const nn::Linear& layer : layers_[i]) {
      const Tensor rows = layer(embedding);
      copy(rows, all.narrow(1, start, rows.size(1)));
      start += rows.size(1);
    }
  }
  return all.unflatten(1, {-1, width_});
}

}  // namespace upslope::mmdit

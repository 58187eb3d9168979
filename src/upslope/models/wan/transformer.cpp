#include "upslope/models/wan/transformer.h"

#include "upslope/core/copy.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"

namespace upslope::wan {
namespace {

nn::Mlp embedder(const nn::Parameters& parameters, int64_t in, Activation activation, int64_t width) {
  return {{parameters / "linear_1", {.in = in, .out = width}},
          activation,
          {parameters / "linear_2", {.in = width, .out = width}}};
}

}  // namespace

Transformer::Transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                         const std::function<void(int64_t)>& on_block)
    : config_(config),
      placement_{&parameters.device(), parameters.dtype()},
      patch_embedding_(parameters / "patch_embedding",
                       {.in = config.channels, .out = config.width(), .kernel = config.patch}),
      text_embedding_(embedder(parameters / "condition_embedder.text_embedder", config.text_dim, Activation::gelu_tanh,
                               config.width())),
      time_embedding_(embedder(parameters.in(DType::f32) / "condition_embedder.time_embedder", config.time_dim,
                               Activation::silu, config.width())),
      time_modulation_(parameters.in(DType::f32) / "condition_embedder.time_proj",
                       {.in = config.width(), .out = 6 * config.width()}),
      head_modulation_(parameters.precise("scale_shift_table", {1, 2, config.width()})),
      head_(parameters / "proj_out", {.in = config.width(), .out = config.patch.count() * config.channels}) {
  for (int64_t i = 0; i < config.layers; ++i) {
    blocks_.emplace_back(config, parameters / "blocks" / i);
    if (on_block) on_block(i + 1);
  }
}

// The padding is attended to, but its rows are all equal, so one of them stands for the rest.
Transformer::Text Transformer::text(const Tensor& encoded, int64_t rows) const {
  const int64_t tokens = encoded.size(1);
  const int64_t padding = rows - tokens;
  const Tensor padded =
      zeros({encoded.shape().with(1, padding > 0 ? tokens + 1 : tokens), placement_.dtype}, encoded.device());
  copy(encoded, padded.narrow(1, 0, tokens));
  const Tensor embedded = text_embedding_(padded);
  Text keys;
  for (const Block& block : blocks_) keys.push_back(block.keys_of(embedded, padding > 0 ? padding : 1));
  return keys;
}

std::vector<Transformer::Time> Transformer::times(std::span<const float> timesteps) const {
  const Tensor embedding = time_embedding_(nn::sinusoids(timesteps, config_.time_dim, *placement_.device));
  const Tensor modulation = time_modulation_(activate(embedding, Activation::silu)).unflatten(1, {6, -1});
  std::vector<Time> times;
  times.reserve(timesteps.size());
  for (int64_t step = 0; step < std::ssize(timesteps); ++step) {
    times.push_back(
        {.embedding = embedding.narrow(0, step, 1).unsqueeze(1), .modulation = modulation.narrow(0, step, 1)});
  }
  return times;
}

Transformer::Positions Transformer::positions(const Shape& latents) const {
  const Shape& patch = config_.patch;
  const Shape grid{latents[2] / patch[0], latents[3] / patch[1], latents[4] / patch[2]};
  const int64_t side = 2 * (config_.head_dim / 6);
  return {.grid = grid,
          .rotation = nn::grid_rotation(grid, {config_.head_dim - (2 * side), side, side}, *placement_.device)};
}

Tensor Transformer::embed(const Tensor& latents, const Conditions& /*given*/) const {
  const Shape& patch = config_.patch;
  const Tensor patches = latents.unflatten(4, {-1, patch[2]})
                             .unflatten(3, {-1, patch[1]})
                             .unflatten(2, {-1, patch[0]})
                             .permute({0, 2, 4, 6, 1, 3, 5, 7});  // [batch, grid..., channels, patch...]
  return patch_embedding_(cast(patches, placement_.dtype).flatten(4, 7).flatten(1, 3));
}

Tensor Transformer::block(int64_t index, Tensor x, const Conditions& given) const {
  return blocks_[index](std::move(x), given.time->modulation, (*given.text)[index], given.positions->rotation,
                        *given.attention);
}

Tensor Transformer::head(const Tensor& x, const Conditions& given) const {
  const Shape& patch = config_.patch;
  const auto [shift, scale] = (head_modulation_ + given.time->embedding).chunk<2>(1);
  const Tensor patches =
      head_(norm_modulate(x, scale, shift, config_.epsilon))
          .unflatten(2, {patch[0], patch[1], patch[2], -1})
          .unflatten(1, given.positions->grid)
          .permute({0, 7, 1, 4, 2, 5, 3, 6});  // the channels, then each grid axis with its patch axis
  return contiguous(cast(patches, DType::f32)).flatten(6, 7).flatten(4, 5).flatten(2, 3);
}

}  // namespace upslope::wan

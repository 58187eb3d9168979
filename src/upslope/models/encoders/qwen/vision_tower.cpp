#include "upslope/models/encoders/qwen/vision_tower.h"

#include <algorithm>
#include <map>

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/nn/norm.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/gather.h"
#include "upslope/ops/layer_scope.h"

namespace upslope::qwen {
namespace {

constexpr float vision_epsilon = 1e-6F;

/// The order of a picture's patches in the tower. The patches of a token are together, and so are the tokens of a
/// window, and windows of one size, which then attend as one batch.
struct PatchOrder {
  struct Windows {
    int64_t count;
    int64_t patches;
  };

  std::vector<Position> patches;
  std::vector<Windows> windows;
  std::vector<int32_t> places;  // where each token of the row-major grid is in this order

  PatchOrder(const VisionConfig& config, int64_t rows, int64_t columns) : places(rows * columns) {
    const int64_t side = config.is_qwen3 ? std::max(rows, columns) : config.window;
    const int64_t merge = config.merge;
    std::map<std::pair<int64_t, int64_t>, std::vector<int64_t>> by_window;
    for (int64_t token = 0; token < rows * columns; ++token) {
      by_window[{token / columns / side, token % columns / side}].push_back(token);
    }
    std::map<int64_t, std::vector<int64_t>> by_size;
    for (const auto& [window, tokens] : by_window)
      std::ranges::copy(tokens, std::back_inserter(by_size[std::ssize(tokens)]));
    int32_t place = 0;
    for (const auto& [size, tokens] : by_size) {
      windows.push_back({std::ssize(tokens) / size, size * merge * merge});
      for (const int64_t token : tokens) {
        places[token] = place++;
        for (int64_t i = 0; i < merge * merge; ++i) {
          patches.push_back({0, (token / columns * merge) + (i / merge), (token % columns * merge) + (i % merge)});
        }
      }
    }
  }
};

/// A picture on its way through the tower.
struct PictureState {
  PatchOrder order;
  Rope rope;
  Tensor x;  // [1, patches, width]
};

using Function = std::function<Tensor(const Tensor&)>;

Function vision_norm(const VisionConfig& config, const nn::Parameters& parameters, int64_t width) {
  if (config.is_qwen3) return nn::LayerNorm(parameters, width, vision_epsilon);
  return nn::RmsNorm(parameters, width, vision_epsilon);
}

/// llama.cpp splits Qwen2.5-VL's projection in three.
nn::Linear vision_qkv(const VisionConfig& c, const nn::Parameters& attention) {
  if (attention.has("qkv.weight")) return {attention / "qkv", {.in = c.width, .out = 3 * c.width}};
  return {std::array{attention / "q", attention / "k", attention / "v"}, {.in = c.width, .out = c.width}};
}

std::function<Tensor(const Tensor&, const Epilogue&)> vision_mlp(const VisionConfig& c, const nn::Parameters& mlp) {
  if (!c.is_qwen3) return GatedMlp(mlp, c.width, c.ffn_dim, c.activation, true);
  return
      [first = nn::Linear(mlp / "linear_fc1", {.in = c.width, .out = c.ffn_dim}),
       second = nn::Linear(mlp / "linear_fc2", {.in = c.ffn_dim, .out = c.width}), activation = c.activation](
          const Tensor& x, const Epilogue& epilogue) { return second(activate(first(x), {}, {activation}), epilogue); };
}

// q, k and v are [1, patches, heads, dim].
Tensor window_attention(const Tensor& q, const Tensor& k, const Tensor& v, const PatchOrder& order) {
  std::vector<Tensor> mixed;
  int64_t first = 0;
  for (const PatchOrder::Windows& windows : order.windows) {
    const int64_t length = windows.count * windows.patches;
    const auto batch = [&](const Tensor& x) {
      return x.select(0, 0).narrow(0, first, length).unflatten(0, {windows.count, windows.patches});
    };
    mixed.push_back(attention(batch(q), batch(k), batch(v)).flatten(0, 1));
    first += length;
  }
  return concatenate(mixed, 0).unsqueeze(0);
}

class VisionBlock {
 public:
  VisionBlock(const VisionConfig& c, const nn::Parameters& block, bool has_windows)
      : heads_(c.heads),
        has_windows_(has_windows),
        attention_norm_(vision_norm(c, block / "norm1", c.width)),
        qkv_(vision_qkv(c, block / "attn")),
        out_(block / "attn.proj", {.in = c.width, .out = c.width}),
        mlp_norm_(vision_norm(c, block / "norm2", c.width)),
        mlp_(vision_mlp(c, block / "mlp")) {}

  Tensor operator()(const PictureState& picture) const {
    const auto [queries, keys, values] = qkv_(attention_norm_(picture.x)).chunk<3>(-1);
    const Tensor q = picture.rope(by_head(queries, heads_));
    const Tensor k = picture.rope(by_head(keys, heads_));
    const Tensor v = by_head(values, heads_);
    const Tensor mixed = has_windows_ ? window_attention(q, k, v, picture.order) : attention(q, k, v);
    const Tensor x = out_(mixed.flatten(2, 3), {.residual = picture.x});
    return mlp_(mlp_norm_(x), {.residual = x});
  }

 private:
  int64_t heads_;
  bool has_windows_;
  Function attention_norm_;
  nn::Linear qkv_;
  nn::Linear out_;
  Function mlp_norm_;
  std::function<Tensor(const Tensor&, const Epilogue&)> mlp_;
};

/// Makes one token of each square of patches. DeepStack's mergers normalise the whole square, and the last one each
/// patch.
class PatchMerger {
 public:
  PatchMerger(const VisionConfig& c, const nn::Parameters& merger, bool is_deepstack)
      : merged_width_(c.width * c.merge * c.merge),
        norm_width_(is_deepstack ? merged_width_ : c.width),
        norm_(vision_norm(c, merger / (c.is_qwen3 ? "norm" : "ln_q"), norm_width_)),
        mlp_({merger / (c.is_qwen3 ? "linear_fc1" : "mlp.0"), {.in = merged_width_, .out = merged_width_}},
             Activation::gelu,
             {merger / (c.is_qwen3 ? "linear_fc2" : "mlp.2"), {.in = merged_width_, .out = c.out_width}}) {}

  /// Returns the tokens in row-major order.
  Tensor operator()(const PictureState& picture) const {
    const int64_t tokens = std::ssize(picture.order.places);
    const Tensor normed = norm_(picture.x.reshape({1, picture.x.count() / norm_width_, norm_width_}));
    const Tensor merged = mlp_(normed.reshape({1, tokens, merged_width_}));
    return gather(merged.select(0, 0), Tensor::from_host(picture.order.places, {1, tokens}, merged.device()));
  }

 private:
  int64_t merged_width_;
  int64_t norm_width_;
  Function norm_;
  nn::Mlp mlp_;
};

/// Stretches the `table` of a square of positions over a grid of patches, bilinearly and with the corners aligned.
Tensor interpolate_positions(const Tensor& table, int64_t side, const Position& grid,
                             std::span<const Position> patches) {
  const int64_t count = std::ssize(patches);
  Tensor sum;
  for (const Position& corner : {Position{0, 0, 0}, {0, 0, 1}, {0, 1, 0}, {0, 1, 1}}) {
    std::vector<int32_t> entries;
    std::vector<float> weights;
    for (const Position& patch : patches) {
      int64_t entry = 0;
      float weight = 1;
      for (const size_t axis : {1, 2}) {
        const float at =
            static_cast<float>(patch[axis] * (side - 1)) / static_cast<float>(std::max<int64_t>(grid[axis] - 1, 1));
        const int64_t neighbour = static_cast<int64_t>(at) + corner[axis];
        entry = (entry * side) + std::min(neighbour, side - 1);
        weight *= 1 - std::abs(at - static_cast<float>(neighbour));
      }
      entries.push_back(static_cast<int32_t>(entry));
      weights.push_back(weight);
    }
    const Tensor share = gather(table, Tensor::from_host(entries, {1, count}, table.device())) *
                         Tensor::from_host(weights, {1, count, 1}, table.device());
    sum = sum ? sum + share : share;
  }
  return sum;
}

PictureState embed_patches(const VisionConfig& c, const ImageProcessor& processor, const nn::Parameters& tower,
                           const Picture& fitted, const EncodeContext& context) {
  const Position grid{1, fitted.height / c.patch, fitted.width / c.patch};
  const PatchOrder order(c, grid[1] / c.merge, grid[2] / c.merge);
  const nn::Parameters projection = tower / "patch_embed.proj";
  const auto embed = encoder_layer(context, projection, [&] {
    return nn::Linear(projection,
                      {.in = 3, .out = c.width, .bias = c.is_qwen3, .kernel = {c.temporal_patch, c.patch, c.patch}});
  });
  Tensor x = (*embed)(cast(processor.pixels_of(fitted, order.patches, tower.device()), tower.dtype()));
  if (c.is_qwen3) {
    const nn::Parameters positions = tower / "pos_embed";
    const auto table = encoder_layer(
        context, positions, [&] { return positions.precise("weight", {c.position_side * c.position_side, c.width}); });
    x = x + cast(interpolate_positions(*table, c.position_side, grid, order.patches), x.dtype());
  }
  // Half of a head's pairs turn by the row, and half by the column.
  const int64_t steps = c.width / c.heads / 4;
  std::vector<int> axes(steps, 1);
  axes.resize(2 * steps, 2);
  return {order, Rope(order.patches, axes, steps, c.rope_theta, tower.device()), x};
}

}  // namespace

std::vector<PictureTokens> encode_pictures(const VisionConfig& config, const ImageProcessor& processor,
                                           const nn::Parameters& tower, std::span<const Picture> pictures,
                                           const EncodeContext& context) {
  const LayerScope tower_scope("visual");
  std::vector<PictureState> states;
  std::vector<PictureTokens> encoded;
  for (const Picture& picture : pictures) {
    const Picture fitted = processor.fit(picture);
    states.push_back(embed_patches(config, processor, tower, fitted, context));
    encoded.push_back(
        {config.image_token, fitted.height / config.patch / config.merge, fitted.width / config.patch / config.merge});
  }

  const auto merger_at = [&](const nn::Parameters& place, bool is_deepstack) {
    return encoder_layer(context, place, [&] { return PatchMerger(config, place, is_deepstack); });
  };
  for (int64_t index = 0; index < config.layers; ++index) {
    const LayerScope scope("block", index);
    const bool has_windows = !config.is_qwen3 && std::ranges::count(config.full_attention_layers, index) == 0;
    const nn::Parameters place = tower / "blocks" / index;
    const auto block = encoder_layer(context, place, [&] { return VisionBlock(config, place, has_windows); });
    for (PictureState& state : states) state.x = (*block)(state);
    if (const auto tap = std::ranges::find(config.deepstack_layers, index); tap != config.deepstack_layers.end()) {
      const auto merger = merger_at(tower / "deepstack_merger_list" / (tap - config.deepstack_layers.begin()), true);
      for (size_t i = 0; i < states.size(); ++i) encoded[i].deepstack.push_back((*merger)(states[i]));
    }
    context.on_layer();
  }

  const auto merger = merger_at(tower / "merger", false);
  for (size_t i = 0; i < states.size(); ++i) encoded[i].embeddings = (*merger)(states[i]);
  return encoded;
}

}  // namespace upslope::qwen

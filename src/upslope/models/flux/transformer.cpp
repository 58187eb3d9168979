#include "upslope/models/flux/transformer.h"

#include <fmt/format.h>

#include <algorithm>

#include "upslope/models/mmdit/modulation.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"

namespace upslope::flux {
namespace {

using mmdit::JointBlock;

/// One set of weights for all tokens, with attention and the feed-forward side by side.
class SingleBlock {
 public:
  SingleBlock(const mmdit::Sizes& sizes, const nn::Parameters& parameters)
      : heads_(sizes, parameters / "attn", mmdit::Heads::Of::image),
        up_(parameters / "proj_mlp", {.in = sizes.width(), .out = 4 * sizes.width()}),
        down_(parameters / "proj_out", {.in = 5 * sizes.width(), .out = sizes.width()}) {}

  Tensor operator()(const Tensor& x, const Tensor& modulation, const mmdit::Sequence& sequence) const {
    const int64_t width = x.size(2);
    const auto [shift, scale, gate] = modulation.chunk<3>(1);
    const Tensor normed = norm_modulate(x, scale, shift, mmdit::epsilon);
    const Tensor both({x.shape().with(2, 5 * width), x.dtype()}, x.device());
    heads_.attend(normed, sequence.rotation, *sequence.attention, both.narrow(2, 0, width));
    up_(normed, {.activation = Activation::gelu_tanh, .into = both.narrow(2, width, 4 * width)});
    return down_(both, {.gate = gate, .residual = x});
  }

 private:
  mmdit::Heads heads_;
  nn::Linear up_;
  nn::Linear down_;
};

mmdit::Modulation::Layers modulation_layers(const TransformerConfig& config) {
  mmdit::Modulation::Layers layers;
  for (int64_t i = 0; i < config.joint_layers; ++i) {
    layers.push_back({{fmt::format("transformer_blocks.{}.norm1_context.linear", i), 6},
                      {fmt::format("transformer_blocks.{}.norm1.linear", i), 6}});
  }
  for (int64_t i = 0; i < config.single_layers; ++i) {
    layers.push_back({{fmt::format("single_transformer_blocks.{}.norm.linear", i), 3}});
  }
  layers.push_back({{"norm_out.linear", 2}});
  return layers;
}

class Transformer final : public Network {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, nn::Residency& residency)
      : config_(c),
        placement_(parameters.placement()),
        image_embedding_(parameters / "x_embedder", {.in = c.patch_dim, .out = c.sizes.width()}),
        text_embedding_(parameters / "context_embedder", {.in = c.text_dim, .out = c.sizes.width()}),
        modulation_(parameters, modulation_layers(c), c.sizes.width(), c.pooled_dim, c.takes_guidance, residency),
        joint_blocks_(
            parameters / "transformer_blocks", c.joint_layers,
            [c](const nn::Parameters& all, int64_t i) { return JointBlock(c.sizes, all / i, {}); }, residency),
        single_blocks_(
            parameters / "single_transformer_blocks", c.single_layers,
            [c](const nn::Parameters& all, int64_t i) { return SingleBlock(c.sizes, all / i); }, residency),
        head_(parameters / "proj_out", {.in = c.sizes.width(), .out = c.patch_dim}) {}

  std::unique_ptr<Denoiser> bind(const Task& task) const override { return std::make_unique<Bound>(*this, task); }

 private:
  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& network, const Task& task)
        : network_(&network),
          shape_(task.latents),
          text_(network.text_embedding_(cast(task.prompt.tokens, network.placement_.dtype))),
          times_(network.modulation_(task)) {
      // Every token of the text has the position of the image's first.
      const Tensor image =
          nn::grid_rotation({1, shape_[3] / patch, shape_[4] / patch}, network.config_.rotary_widths, text_.device());
      const Tensor text = image.narrow(0, 0, 1).expand(image.shape().with(0, text_.size(1)));
      sequence_ = {text_.size(1), concatenate(std::array{text, image}, 0), task.attention};
    }

    int64_t depth() const override { return network_->joint_blocks_.size() + network_->single_blocks_.size(); }
    Tensor time(int64_t step) const override { return times_.narrow(0, step, 1); }

    Tensor embed(const Tensor& latents) const override {
      const Tensor image = network_->image_embedding_(cast(nn::to_patches(latents, patch), text_.dtype()));
      return concatenate(std::array{text_, image}, 1);
    }

    Tensor block(int64_t index, const Tensor& x, const Tensor& time) const override {
      constexpr float largest_fp16 = 65504;
      const Tensor modulation = network_->modulation_.of_block(time, index);
      const int64_t joint = network_->joint_blocks_.size();
      const Tensor y = index < joint ? network_->joint_blocks_[index](x, modulation, sequence_)
                                     : network_->single_blocks_[index - joint](x, modulation, sequence_);
      return y.dtype() == DType::f16 ? clamp(y, -largest_fp16, largest_fp16) : y;  // the real weights overflow it
    }

    Tensor head(const Tensor& x, const Tensor& time) const override {
      const auto [scale, shift] = network_->modulation_.of_block(time, depth()).chunk<2>(1);
      const Tensor patches = network_->head_(norm_modulate(sequence_.split(x)[1], scale, shift, mmdit::epsilon));
      return nn::from_patches(patches, shape_, patch, nn::PatchOrder::channels_first);
    }

   private:
    const Transformer* network_;
    Shape shape_;
    Tensor text_;
    Tensor times_;
    mmdit::Sequence sequence_{};
  };

  TransformerConfig config_;
  Placement placement_;
  nn::Linear image_embedding_;
  nn::Linear text_embedding_;
  mmdit::Modulation modulation_;
  nn::Blocks<JointBlock> joint_blocks_;
  nn::Blocks<SingleBlock> single_blocks_;
  nn::Linear head_;
};

}  // namespace

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("FluxTransformer2DModel")"});
  config.require_one_of("patch_size", {"1"});
  const std::vector<int64_t> axes = config.sizes("axes_dims_rope", {16, 56, 56});
  const int64_t head_dim = config.size("attention_head_dim", 128);
  config.require(axes.size() == 3 && axes[0] + axes[1] + axes[2] == head_dim &&
                     std::ranges::all_of(axes, [](int64_t width) { return width % 2 == 0; }),
                 "axes_dims_rope", "three even numbers that add up to attention_head_dim");
  const TransformerConfig read{.sizes = {config.size("num_attention_heads", 24), head_dim, true},
                               .joint_layers = config.size("num_layers", 19),
                               .single_layers = config.size("num_single_layers", 38),
                               .patch_dim = config.size("in_channels", 64),
                               .text_dim = config.size("joint_attention_dim", 4096),
                               .pooled_dim = config.size("pooled_projection_dim", 768),
                               .takes_guidance = config.flag("guidance_embeds", false),
                               .rotary_widths = {axes[0], axes[1], axes[2]}};
  config.require(config.size("out_channels", read.patch_dim) == read.patch_dim, "out_channels",
                 "the same as in_channels");
  return read;
}

std::unique_ptr<Network> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                          nn::Residency& residency) {
  return std::make_unique<Transformer>(config, parameters, residency);
}

}  // namespace upslope::flux

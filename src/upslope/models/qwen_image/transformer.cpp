#include "upslope/models/qwen_image/transformer.h"

#include <fmt/format.h>

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/io/json.h"
#include "upslope/models/mmdit/modulation.h"
#include "upslope/models/mmdit/rope_widths.h"
#include "upslope/nn/norm.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"

namespace upslope::qwen_image {
namespace {

using mmdit::JointBlock;

constexpr JointBlock::Options block_options{.image_ffn = "img_mlp", .text_ffn = "txt_mlp"};

mmdit::Modulation::Layers modulation_layers(int64_t blocks) {
  mmdit::Modulation::Layers layers;
  for (int64_t i = 0; i < blocks; ++i) {
    layers.push_back({{fmt::format("transformer_blocks.{}.txt_mod.1", i), 6},
                      {fmt::format("transformer_blocks.{}.img_mod.1", i), 6}});
  }
  layers.push_back({{"norm_out.linear", 2}});
  return layers;
}

/// Returns the paper's MSRoPE for the text and then the pictures. Each picture is a frame of its own, with rows and
/// columns counted from its centre. The text runs along the diagonal, from just outside the largest picture.
Tensor scalable_rope(const nn::Rope& rope, int64_t text_tokens, const std::vector<Shape>& grids, Device& device) {
  std::vector<Tensor> tables(1);
  int64_t edge = 0;
  for (int64_t frame = 0; frame < std::ssize(grids); ++frame) {
    const Shape& grid = grids[frame];
    tables.push_back(rope.grid(grid, device, {frame, (grid[1] / 2) - grid[1], (grid[2] / 2) - grid[2]}));
    edge = std::max({edge, grid[1] / 2, grid[2] / 2});
  }
  tables[0] = rope.line(text_tokens, {edge, edge, edge}, {1, 1, 1}, device);
  return concatenate(tables, 0);
}

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : config_(c),
        dtype_(parameters.dtype()),
        image_embedding_(parameters / "img_in", {.in = c.patch_dim, .out = c.sizes.width()}),
        text_norm_(parameters / "txt_norm", c.text_dim, mmdit::epsilon),
        text_embedding_(parameters / "txt_in", {.in = c.text_dim, .out = c.sizes.width()}),
        modulation_(parameters, modulation_layers(c.layers), c.sizes.width(), /*pooled_width=*/0,
                    /*takes_guidance=*/false, offloader),
        blocks_(
            parameters / "transformer_blocks", {0, c.layers},
            [c](const nn::Parameters& all, int64_t i) { return JointBlock(c.sizes, all / i, block_options); },
            offloader),
        head_(parameters / "proj_out", {.in = c.sizes.width(), .out = c.patch_dim}) {}

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& /*settings*/) const override {
    return std::make_unique<Bound>(*this, conditioning, latents[0]);
  }

 private:
  Tensor embed_patches(const Tensor& patches) const { return image_embedding_(cast(patches, dtype_)); }

  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, const Conditioning& conditioning, const LatentSpec& latents)
        : model_(&model),
          text_(model.text_embedding_(cast(model.text_norm_(conditioning.at(text_key)), model.dtype_))),
          sequence_{{Segment::text(text_.size(1)), latents.segment()}} {
      std::vector<Shape> grids{latents.grid()};
      std::vector<Tensor> references;
      for (size_t i = 0; conditioning.contains(reference_key(i)); ++i) {
        const Tensor& reference = conditioning.at(reference_key(i));
        grids.push_back({1, reference.size(3) / patch, reference.size(4) / patch});
        references.push_back(nn::patchify(reference, patch));
      }
      rotation_ = prepared_rotation(scalable_rope({model.config_.rotary_widths}, text_.size(1), grids, text_.device()),
                                    model.dtype_);
      if (references.empty()) return;
      references_ = model.embed_patches(concatenate(references, 1));
      sequence_.segments.push_back({"references", references_.size(1)});
      if (model.config_.zero_cond_t) time_zero_ = model.modulation_(std::array{0.0F}, {}, 0);
    }

    int64_t depth() const override { return model_->blocks_.size(); }
    int64_t width() const override { return text_.size(2); }
    const SequenceLayout& sequence() const override { return sequence_; }

    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      return model_->modulation_(timesteps, {}, 0);
    }

    Hidden embed(const Latents& patches, const SequenceShard& shard) const override {
      std::vector parts{shard.of("text").of(text_, 1), model_->embed_patches(patches.at("image"))};
      if (references_) parts.push_back(shard.of("references").of(references_, 1));
      return {concatenate(parts, 1)};
    }

    // diffusers clamps the result in fp16. The real weights overflow that type by far, so a clamp would only turn the
    // error about non-finite latents into a wrong picture.
    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const mmdit::Modulation& modulation = model_->modulation_;
      return {model_->blocks_[index](hidden[0], modulation.of_block(time, index),
                                     {&shard, shard.tokens.of(rotation_, 0)},
                                     time_zero_ ? modulation.of_block(time_zero_, index) : Tensor())};
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      return {{"image", cast(model_->head_(model_->modulation_.for_head(hidden[0], time, shard)), DType::f32)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& embedded, const SequenceShard& shard) const override {
      return JointBlock::modulated_image(block_options, embedded[0], time, shard);
    }

   private:
    const Transformer* model_;
    Tensor text_;
    SequenceLayout sequence_;
    Tensor rotation_;
    Tensor references_;  // The embedded tokens of all reference pictures, if there are any.
    Tensor time_zero_;   // The references' modulation, if it is not the image's.
  };

  TransformerConfig config_;
  DType dtype_;
  nn::Linear image_embedding_;
  nn::RmsNorm text_norm_;
  nn::Linear text_embedding_;
  mmdit::Modulation modulation_;
  nn::Blocks<JointBlock> blocks_;
  nn::Linear head_;
};

}  // namespace

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("QwenImageTransformer2DModel")"});
  for (const char* key : {"guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"})
    config.require_one_of(key, {"false"});
  const int64_t patch_dim = config.size("in_channels", 64);
  const int64_t side = config.size("patch_size", patch);
  const int64_t out_channels = config.size("out_channels", config.json().contains("out_channels") ? patch_dim : 16);
  config.require_equal("in_channels", patch_dim, side * side * out_channels, "patch_size squared times out_channels");

  const int64_t head_dim = config.size("attention_head_dim", 128);
  const Shape axes = mmdit::read_rope_widths(config, {16, 56, 56}, head_dim);
  return {.sizes = {config.size("num_attention_heads", 24), head_dim, true},
          .layers = config.size("num_layers", 60),
          .patch_dim = patch_dim,
          .text_dim = config.size("joint_attention_dim", 3584),
          .rotary_widths = axes,
          .zero_cond_t = config.flag("zero_cond_t", false)};
}

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, parameters, offloader);
}

}  // namespace upslope::qwen_image

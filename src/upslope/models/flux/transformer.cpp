#include "upslope/models/flux/transformer.h"

#include <fmt/format.h>

#include "upslope/core/copy.h"
#include "upslope/models/mmdit/modulation.h"
#include "upslope/models/mmdit/rope_widths.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"

namespace upslope::flux {
namespace {

using mmdit::JointBlock;

/// A single-stream block: text and image tokens share its weights, and attention and the MLP run in parallel.
class SingleBlock {
 public:
  SingleBlock(const mmdit::Sizes& sizes, const nn::Parameters& parameters)
      : head_dim_(sizes.head_dim),
        mixed_(sizes.own(parameters)),
        hidden_(nn::hidden_share(parameters, 4 * sizes.width())),
        qkv_(sizes, parameters / "attn", mmdit::QkvProjection::Modality::image),
        up_(parameters / "proj_mlp", {.in = sizes.width(), .out = 4 * sizes.width(), .own_outputs = hidden_}),
        down_(parameters / "proj_out", {.in = 5 * sizes.width(),
                                        .out = sizes.width(),
                                        .own_inputs = {mixed_, {sizes.width() + hidden_.first, hidden_.count}}}) {}

  Tensor operator()(const Tensor& x, const Tensor& modulation, const mmdit::Sequence& sequence) const {
    const auto [shift, scale, gate] = modulation.chunk<3>(1);
    const nn::Operand normed = nn::modulated(x, scale, shift, mmdit::epsilon);
    const auto plain = [&] { return attention_and_mlp(normed, sequence); };
    const auto in_fp8 = [&] { return attention_and_mlp_in_fp8(normed, sequence); };
    return down_(nn::Operand::piecewise(x, plain, up_.gives_fp8(), in_fp8),
                 {.gate = gate, .residual = x, .ends_block = true});
  }

 private:
  /// Allocates the input of proj_out, and returns it with the views that attention and the MLP write to.
  std::array<Tensor, 3> buffers_for(const Tensor& x, DType dtype) const {
    const Tensor both({x.shape().with(2, mixed_.count + hidden_.count), dtype}, x.device());
    return {both, both.narrow(2, 0, mixed_.count), both.narrow(2, mixed_.count, hidden_.count)};
  }

  Tensor attention_and_mlp(const nn::Operand& x, const mmdit::Sequence& sequence) const {
    const auto [both, mixed, hidden] = buffers_for(x.like(), x.like().dtype());
    sequence.shard->attention().attend(qkv_(x, sequence.rotation), mixed.unflatten(2, {-1, head_dim_}));
    up_(x, {.activation = Activation::gelu_tanh, .into = hidden});
    return both;
  }

  /// Each token has one fp8 scale, which must cover the outputs of both attention and the MLP.
  Quantized attention_and_mlp_in_fp8(const nn::Operand& x, const mmdit::Sequence& sequence) const {
    const auto [both, mixed, hidden] = buffers_for(x.like(), DType::fp8);
    Tensor scales = up_.scales_for(x);
    if (mixed_.count > 0)
      scales = sequence.shard->attention().attend_in_fp8(qkv_(x, sequence.rotation), {mixed, scales}).scales;
    up_.in_fp8(x, Activation::gelu_tanh, {hidden, scales});
    return {both, scales};
  }

  int64_t head_dim_;
  Range mixed_;
  Range hidden_;
  mmdit::QkvProjection qkv_;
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

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : config_(c),
        placement_(parameters.placement()),
        image_embedding_(parameters / "x_embedder", {.in = c.input_dim, .out = c.sizes.width()}),
        text_embedding_(parameters / "context_embedder", {.in = c.text_dim, .out = c.sizes.width()}),
        modulation_(parameters, modulation_layers(c), c.sizes.width(), c.pooled_dim, c.takes_guidance, offloader),
        joint_blocks_(
            parameters / "transformer_blocks", {0, c.joint_layers},
            [c](const nn::Parameters& all, int64_t i) { return JointBlock(c.sizes, all / i, {}); }, offloader),
        single_blocks_(
            parameters / "single_transformer_blocks", {c.joint_layers, c.single_layers},
            [c](const nn::Parameters& all, int64_t i) { return SingleBlock(c.sizes, all / i); }, offloader),
        head_(parameters / "proj_out", {.in = c.sizes.width(), .out = c.patch_dim}) {}

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& settings) const override {
    return std::make_unique<Bound>(*this, conditioning, latents[0], settings.guidance_scale);
  }

 private:
  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, const Conditioning& conditioning, const LatentSpec& latents, double guidance_scale)
        : model_(&model),
          text_(model.text_embedding_(cast(conditioning.at("text_embedding"), model.placement_.dtype))),
          pooled_(conditioning.at("pooled_projection")),
          guidance_scale_(guidance_scale),
          sequence_{{{"text", text_.size(1)}, latents.segment()}} {
      const auto patches_of = [&](const char* key) {
        return cast(nn::patchify(conditioning.at(key), patch), text_.dtype());
      };
      if (conditioning.contains(masked_key)) masked_ = patches_of(masked_key);

      // Every text token has RoPE position 0, like the image's first token. A reference is at 1 on the first axis.
      const nn::Rope rope{model.config_.rotary_widths};
      const Tensor image = rope.grid(latents.grid(), text_.device());
      std::vector<Tensor> tables{image.narrow(0, 0, 1).expand(image.shape().with(0, text_.size(1))), image};
      if (conditioning.contains(reference_key)) {
        const LatentSpec reference{"reference", conditioning.at(reference_key).shape(), patch};
        reference_ = model.image_embedding_(patches_of(reference_key));
        sequence_.segments.push_back({reference.name, reference_.size(1)});
        tables.push_back(rope.grid(reference.grid(), text_.device(), {1, 0, 0}));
      }
      rotation_ = prepared_rotation(concatenate(tables, 0), text_.dtype());
    }

    int64_t depth() const override { return model_->joint_blocks_.size() + model_->single_blocks_.size(); }
    int64_t width() const override { return text_.size(2); }
    const SequenceLayout& sequence() const override { return sequence_; }

    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      return model_->modulation_(timesteps, pooled_, guidance_scale_);
    }

    Hidden embed(const Latents& patches, const SequenceShard& shard) const override {
      Tensor image = cast(patches.at("image"), text_.dtype());
      if (masked_) image = concatenate(std::array{image, shard.of("image").of(masked_, 1)}, 2);
      std::vector<Tensor> segments{shard.of("text").of(text_, 1), model_->image_embedding_(image)};
      if (reference_) segments.push_back(shard.of("reference").of(reference_, 1));
      return {concatenate(segments, 1)};
    }

    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const Tensor modulation = model_->modulation_.of_block(time, index);
      const mmdit::Sequence sequence{&shard, shard.tokens.of(rotation_, 0)};
      const int64_t joint = model_->joint_blocks_.size();
      const Tensor y = index < joint ? model_->joint_blocks_[index](hidden[0], modulation, sequence)
                                     : model_->single_blocks_[index - joint](hidden[0], modulation, sequence);
      // The real weights overflow fp16.
      return {mmdit::clipped_if_fp16(y)};
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      return {{"image", cast(model_->head_(model_->modulation_.for_head(hidden[0], time, shard)), DType::f32)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& embedded, const SequenceShard& shard) const override {
      return JointBlock::modulated_image({}, embedded[0], time, shard);
    }

   private:
    const Transformer* model_;
    Tensor text_;
    Tensor pooled_;
    double guidance_scale_;
    SequenceLayout sequence_;
    Tensor rotation_;
    Tensor masked_;
    Tensor reference_;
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
  const int64_t head_dim = config.size("attention_head_dim", 128);
  const Shape axes = mmdit::read_rope_widths(config, {16, 56, 56}, head_dim);
  const int64_t inputs = config.size("in_channels", 64);
  return {.sizes = {config.size("num_attention_heads", 24), head_dim, true},
          .joint_layers = config.size("num_layers", 19),
          .single_layers = config.size("num_single_layers", 38),
          .input_dim = inputs,
          .patch_dim = config.size("out_channels", inputs),
          .text_dim = config.size("joint_attention_dim", 4096),
          .pooled_dim = config.size("pooled_projection_dim", 768),
          .takes_guidance = config.flag("guidance_embeds", false),
          .rotary_widths = axes};
}

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, parameters, offloader);
}

}  // namespace upslope::flux

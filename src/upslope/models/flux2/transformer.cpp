#include "upslope/models/flux2/transformer.h"

#include <fmt/format.h>

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/models/mmdit/rope_widths.h"
#include "upslope/nn/patches.h"
#include "upslope/ops/elementwise.h"

namespace upslope::flux2 {
namespace {

using mmdit::JointBlock;

nn::Linear unbiased(const nn::Parameters& parameters, int64_t in, int64_t out) {
  return {parameters, {.in = in, .out = out, .bias = false}};
}

/// A single-stream block: text and image tokens share its weights, and attention and the SwiGLU run in parallel.
class SingleBlock {
 public:
  SingleBlock(const TransformerConfig& c, const nn::Parameters& attn)
      : sizes_(c.sizes),
        mixed_(c.sizes.own(attn)),
        hidden_(nn::hidden_share(attn, c.swiglu_width)),
        qkv_(c.sizes, {part(c, attn, 0), part(c, attn, 1), part(c, attn, 2)}, {attn / "norm_q", attn / "norm_k"}),
        swiglu_(part(c, attn, 3), part(c, attn, 4), c.sizes.width(), c.swiglu_width),
        out_(attn / "to_out", {.in = c.sizes.width() + c.swiglu_width,
                               .out = c.sizes.width(),
                               .bias = false,
                               .own_inputs = {mixed_, {c.sizes.width() + hidden_.first, hidden_.count}}}) {}

  Tensor operator()(const Tensor& x, const Tensor& modulation, const mmdit::Sequence& sequence) const {
    const auto [shift, scale, gate] = modulation.chunk<3>(1);
    const nn::Operand normed = nn::modulated(x, scale, shift, sizes_.norm_epsilon);
    const Tensor both({x.shape().with(2, mixed_.count + hidden_.count), x.dtype()}, x.device());
    sequence.shard->attention().attend(qkv_(normed, sequence.rotation),
                                       both.narrow(2, 0, mixed_.count).unflatten(2, {-1, sizes_.head_dim}));
    swiglu_(normed, both.narrow(2, mixed_.count, hidden_.count));
    return out_(both, {.gate = gate, .residual = x, .ends_block = true});
  }

 private:
  /// Returns one of the five layers that are stored as one: q, k, v, and the SwiGLU's gate and value.
  static nn::Parameters part(const TransformerConfig& c, const nn::Parameters& attn, int64_t index) {
    const auto start = [&](int64_t i) {
      return (std::min<int64_t>(i, 3) * c.sizes.width()) + (std::max<int64_t>(i - 3, 0) * c.swiglu_width);
    };
    return (attn / "to_qkv_mlp_proj").slice({start(index), start(index + 1) - start(index)}, start(5));
  }

  mmdit::Sizes sizes_;
  Range mixed_;
  Range hidden_;
  mmdit::QkvProjection qkv_;
  nn::SwiGlu swiglu_;
  nn::Linear out_;
};

/// Computes adaLN's shifts, scales and gates from the timestep. All blocks of one kind share them.
class SharedModulation {
 public:
  static constexpr Range joint_rows{0, 12};
  static constexpr Range single_rows{12, 3};
  static constexpr Range head_rows{15, 2};

  SharedModulation(const TransformerConfig& c, const nn::Parameters& all)
      : placement_(all.placement()),
        sinusoids_(c.sinusoids),
        width_(c.sizes.width()),
        embedder_(embedder(all.in(DType::f32) / "time_guidance_embed.timestep_embedder")),
        layers_{unbiased(all / "double_stream_modulation_txt.linear", width_, 6 * width_),
                unbiased(all / "double_stream_modulation_img.linear", width_, 6 * width_),
                unbiased(all / "single_stream_modulation.linear", width_, 3 * width_),
                unbiased(all / "norm_out.linear", width_, 2 * width_)} {}

  /// Returns fp32 [steps, rows, width].
  Tensor operator()(std::span<const float> timesteps) const {
    const Tensor time = embedder_(nn::sinusoidal_embedding(timesteps, sinusoids_, *placement_.device));
    const Tensor embedding = cast(activate(time, Activation::silu), placement_.dtype);
    std::array<Tensor, 4> rows;
    std::ranges::transform(layers_, rows.begin(), [&](const nn::Linear& layer) { return layer(embedding); });
    return cast(concatenate(rows, 1), DType::f32).unflatten(1, {-1, width_});
  }

 private:
  nn::Mlp embedder(const nn::Parameters& parameters) const {
    return {unbiased(parameters / "linear_1", sinusoids_, width_), Activation::silu,
            unbiased(parameters / "linear_2", width_, width_)};
  }

  Placement placement_;
  int64_t sinusoids_;
  int64_t width_;
  nn::Mlp embedder_;
  std::array<nn::Linear, 4> layers_;
};

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : config_(c),
        dtype_(parameters.dtype()),
        image_embedding_(unbiased(parameters / "x_embedder", c.patch_dim, c.sizes.width())),
        text_embedding_(unbiased(parameters / "context_embedder", c.text_dim, c.sizes.width())),
        modulation_(
            parameters, {0, 1}, [c](const nn::Parameters& all, int64_t /*index*/) { return SharedModulation(c, all); },
            offloader, /*rarely_used=*/true),
        joint_blocks_(
            parameters / "transformer_blocks", {0, c.joint_layers},
            [c](const nn::Parameters& all, int64_t i) {
              return JointBlock(c.sizes, all / i, {.swiglu_width = c.swiglu_width});
            },
            offloader),
        single_blocks_(
            parameters / "single_transformer_blocks", {c.joint_layers, c.single_layers},
            [c](const nn::Parameters& all, int64_t i) { return SingleBlock(c, all / i / "attn"); }, offloader),
        head_(unbiased(parameters / "proj_out", c.sizes.width(), c.patch_dim)) {
    if (!c.has_guidance_embedder) return;
    // klein's pipelines give the transformer no guidance scale, so these weights are checked but not loaded.
    const nn::Parameters unused = parameters / "time_guidance_embed.guidance_embedder";
    unused.weight("linear_1.weight", {c.sizes.width(), c.sinusoids});
    unused.weight("linear_2.weight", {c.sizes.width(), c.sizes.width()});
  }

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& /*settings*/) const override {
    return std::make_unique<Bound>(*this, conditioning, latents[0]);
  }

 private:
  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, const Conditioning& conditioning, const LatentSpec& latents)
        : model_(&model),
          text_(model.text_embedding_(cast(conditioning.at("text_embedding"), model.dtype_))),
          sequence_{{{"text", text_.size(1)}, latents.segment()}} {
      const nn::Rope& rope = model.config_.rope;
      const auto positions_of = [&](const Shape& shape, int64_t index) {
        return rope.grid({1, shape[3] / patch, shape[4] / patch, 1}, text_.device(), {index, 0, 0, 0});
      };
      std::vector<Tensor> positions{rope.grid({1, 1, 1, text_.size(1)}, text_.device()),
                                    positions_of(latents.shape, 0)};
      std::vector<Tensor> references;
      for (int64_t i = 0; conditioning.contains(reference_key(i)); ++i) {
        const Tensor& reference = conditioning.at(reference_key(i));
        references.push_back(nn::patchify(reference, patch));
        positions.push_back(positions_of(reference.shape(), 10 * (i + 1)));
      }
      rotation_ = prepared_rotation(concatenate(positions, 0), model.dtype_);
      if (references.empty()) return;
      references_ = model.image_embedding_(cast(concatenate(references, 1), model.dtype_));
      sequence_.segments.push_back({"references", references_.size(1)});
    }

    int64_t depth() const override { return model_->joint_blocks_.size() + model_->single_blocks_.size(); }
    int64_t width() const override { return text_.size(2); }
    const SequenceLayout& sequence() const override { return sequence_; }

    // Every pipeline stage needs the modulation. The first keeps its weights, and the others load them for this call.
    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      return model_->modulation_[0](timesteps);
    }

    Hidden embed(const Latents& patches, const SequenceShard& shard) const override {
      std::vector<Tensor> parts{shard.of("text").of(text_, 1),
                                model_->image_embedding_(cast(patches.at("image"), text_.dtype()))};
      if (references_) parts.push_back(shard.of("references").of(references_, 1));
      return {concatenate(parts, 1)};
    }

    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const mmdit::Sequence sequence{&shard, shard.tokens.of(rotation_, 0)};
      const int64_t joint = model_->joint_blocks_.size();
      const Tensor y =
          index < joint
              ? model_->joint_blocks_[index](hidden[0], SharedModulation::joint_rows.of(time, 1), sequence)
              : model_->single_blocks_[index - joint](hidden[0], SharedModulation::single_rows.of(time, 1), sequence);
      // diffusers clips fp16's overflows too.
      return {mmdit::clipped_if_fp16(y)};
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const auto [scale, shift] = SharedModulation::head_rows.of(time, 1).chunk<2>(1);
      const Tensor image = shard.rows_of("image").of(hidden[0], 1);
      const Tensor normed = norm_modulate(image, scale, shift, model_->config_.sizes.norm_epsilon);
      return {{"image", cast(model_->head_(normed), DType::f32)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& embedded, const SequenceShard& shard) const override {
      return JointBlock::modulated_image({}, embedded[0], time, shard);
    }

   private:
    const Transformer* model_;
    Tensor text_;
    Tensor references_;  // This is absent if the job has none.
    SequenceLayout sequence_;
    Tensor rotation_;
  };

  TransformerConfig config_;
  DType dtype_;
  nn::Linear image_embedding_;
  nn::Linear text_embedding_;
  nn::Blocks<SharedModulation> modulation_;
  nn::Blocks<JointBlock> joint_blocks_;
  nn::Blocks<SingleBlock> single_blocks_;
  nn::Linear head_;
};

}  // namespace

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("Flux2Transformer2DModel")"});
  config.require_one_of("patch_size", {"1"});
  const mmdit::Sizes sizes{.heads = config.size("num_attention_heads", 48),
                           .head_dim = config.size("attention_head_dim", 128),
                           .has_qk_norm = true,
                           .has_bias = false,
                           .norm_epsilon = static_cast<float>(config.positive("eps", 1e-6))};
  const Shape axes = mmdit::read_rope_widths(config, {32, 32, 32, 32}, sizes.head_dim);
  const double swiglu_width = static_cast<double>(sizes.width()) * config.positive("mlp_ratio", 3);
  config.require(swiglu_width >= 1 && swiglu_width <= 0x1p20, "mlp_ratio", "one that gives 1 to 1048576 channels");
  const TransformerConfig read{.sizes = sizes,
                               .joint_layers = config.size("num_layers", 8),
                               .single_layers = config.size("num_single_layers", 48),
                               .swiglu_width = static_cast<int64_t>(swiglu_width),
                               .patch_dim = config.size("in_channels", 128),
                               .text_dim = config.size("joint_attention_dim", 15360),
                               .sinusoids = config.size("timestep_guidance_channels", 256),
                               .has_guidance_embedder = config.flag("guidance_embeds", true),
                               .rope = {axes, config.positive("rope_theta", 2000)}};
  config.require(config.size("out_channels", read.patch_dim) == read.patch_dim, "out_channels",
                 "the same as in_channels");
  return read;
}

std::string reference_key(int64_t index) { return fmt::format("reference_{}", index); }

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, parameters, offloader);
}

}  // namespace upslope::flux2

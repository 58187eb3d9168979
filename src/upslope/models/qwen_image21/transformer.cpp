// The sequence is a prefix of texts and pictures, and then the target. Attention is causal, except within a picture,
// and the prefix is modulated at time 0. Its keys and values are therefore the same at every step: bind() prefills a
// cache of them, and the steps run on the target alone.

#include "upslope/models/qwen_image21/transformer.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/models/mmdit/rope_widths.h"
#include "upslope/nn/norm.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/ops/masked_attention.h"
#include "upslope/ops/tape.h"

namespace upslope::qwen_image21 {
namespace {

nn::LinearShape unbiased(int64_t in, int64_t out) { return {.in = in, .out = out, .bias = false}; }

/// One timestep's scales and gates, which all blocks share. Each is fp32 [1, 1, width].
struct Modulation {
  Tensor attention_scale;
  Tensor attention_gate;
  Tensor mlp_scale;
  Tensor mlp_gate;
  Tensor head_scale;
  Tensor no_shift;

  /// `time` is one row of the result of TimeEmbedding.
  static Modulation of(const Tensor& time) {
    const std::array rows = time.chunk<6>(1);
    return {rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]};
  }
};

class TimeEmbedding {
 public:
  TimeEmbedding(const nn::Parameters& parameters, int64_t width)
      : placement_(parameters.placement()),
        embedder_(embedder_of(parameters.in(DType::f32) / "time_text_embed.timestep_embedder", width)),
        of_blocks_(parameters / "modulation.1", unbiased(width, 4 * width)),
        of_head_(parameters / "norm_out.linear", unbiased(width, width)) {}

  /// Returns each timestep's Modulation, as fp32 [timesteps, 6, width].
  Tensor operator()(std::span<const float> timesteps) const {
    const Tensor embedded = embedder_(nn::sinusoidal_embedding(timesteps, sinusoids, *placement_.device));
    const Tensor time = cast(activate(embedded, Activation::silu), placement_.dtype).unsqueeze(1);
    const auto [attention_scale, attention_gate, mlp_scale, mlp_gate] = cast(of_blocks_(time), DType::f32).chunk<4>(2);
    const Tensor head_scale = cast(of_head_(time), DType::f32);
    const Tensor no_shift = zeros(head_scale.spec(), *placement_.device);
    return concatenate(
        std::array{attention_scale, tanh(attention_gate), mlp_scale, tanh(mlp_gate), head_scale, no_shift}, 1);
  }

 private:
  static constexpr int64_t sinusoids = 256;

  static nn::Mlp embedder_of(const nn::Parameters& parameters, int64_t width) {
    return {{parameters / "linear_1", unbiased(sinusoids, width)},
            Activation::silu,
            {parameters / "linear_2", unbiased(width, width)}};
  }

  Placement placement_;
  nn::Mlp embedder_;
  nn::Linear of_blocks_;
  nn::Linear of_head_;
};

/// A block in two halves, between which its caller attends.
class Block {
 public:
  Block(const TransformerConfig& c, const nn::Parameters& parameters)
      : epsilon_(c.sizes.norm_epsilon),
        qkv_(c.sizes, parameters / "attn"),
        to_out_(mmdit::output_projection(c.sizes, parameters / "attn.to_out.0")),
        mlp_({parameters / "img_mlp.gate_layer", parameters / "img_mlp.proj", parameters / "img_mlp.out"},
             c.sizes.width(), c.ffn_dim) {}

  Qkv before_attention(const Tensor& x, const Modulation& by, const Tensor& rotation) const {
    return qkv_(nn::modulated(x, by.attention_scale, by.no_shift, epsilon_), rotation);
  }

  Tensor after_attention(const Tensor& x, const nn::Operand& mixed, const Modulation& by) const {
    const Tensor attended = to_out_(mixed, {.gate = by.attention_gate, .residual = x});
    const Tensor y =
        mlp_(nn::modulated(attended, by.mlp_scale, by.no_shift, epsilon_), {.gate = by.mlp_gate, .residual = attended});
    return mmdit::clipped_if_fp16(y);
  }

 private:
  float epsilon_;
  mmdit::QkvProjection qkv_;
  nn::Linear to_out_;
  nn::GatedMlp mlp_;
};

/// Gives texts and pictures their RoPE tables, in the order of the sequence.
class Positions {
 public:
  Positions(const Shape& widths, Device& device) : rope_{widths}, device_(&device) {}

  /// A text advances along all three axes.
  Tensor text(int64_t tokens) {
    const int64_t first = std::exchange(next_, next_ + tokens);
    return rope_.line(tokens, {first, first, first}, {1, 1, 1}, *device_);
  }

  void skip(int64_t tokens) { next_ += tokens; }

  /// A picture has one place on the first axis, and its rows and columns are centred on 0. What follows it starts its
  /// longer side further on.
  Tensor picture(int64_t rows, int64_t columns) {
    const int64_t first = std::exchange(next_, next_ + std::max(rows, columns));
    return rope_.grid({1, rows, columns}, *device_, {first, (rows / 2) - rows, (columns / 2) - columns});
  }

 private:
  nn::Rope rope_;
  Device* device_;
  int64_t next_ = 0;
};

/// The embedded tokens before the target.
struct Prefix {
  struct Part {
    Range rows;
    bool is_text;
  };

  Tensor x;
  Tensor rotation;
  std::vector<Part> parts;
};

/// Each part attends to all before it, and to itself: a picture wholly, and a text causally. No mask is stored.
Tensor block_causal_attention(const Qkv& qkv, std::span<const Prefix::Part> parts) {
  const auto& [q, k, v] = qkv;
  Tensor y(q.spec(), q.device());
  if (q.count() == 0) return y;  // Tensor parallelism may leave a rank with no head.
  const float scale = 1 / std::sqrt(static_cast<float>(q.size(3)));
  for (const auto& [rows, is_text] : parts) {
    const Range seen{0, rows.end()};
    if (is_text) {
      const op::Window causal{.after = 0, .diagonal = rows.first};
      copy(masked_attention(rows.of(q, 1), seen.of(k, 1), seen.of(v, 1), {}, {scale, causal})[0], rows.of(y, 1));
    } else {
      attention(rows.of(q, 1), seen.of(k, 1), seen.of(v, 1), {.into = rows.of(y, 1)});
    }
  }
  return y;
}

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : config_(c),
        placement_(parameters.placement()),
        time_embedding_(parameters, c.sizes.width()),
        // This norm's weight is stored less 1.
        text_norm_((parameters / "txt_in.text_norm").precise("weight", {c.text_dim}) + 1, c.sizes.norm_epsilon),
        text_embedding_({parameters / "txt_in.in_layer", unbiased(c.text_dim, c.sizes.width())}, Activation::gelu_tanh,
                        {parameters / "txt_in.out_layer", unbiased(c.sizes.width(), c.sizes.width())}),
        image_embedding_(parameters / "img_in", unbiased(c.channels, c.sizes.width())),
        blocks_(
            parameters / "transformer_blocks", {0, c.layers},
            [c](const nn::Parameters& all, int64_t i) { return Block(c, all / i); }, offloader),
        head_(parameters / "proj_out", unbiased(c.sizes.width(), c.channels)) {}

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& settings) const override {
    Positions positions(config_.rotary_widths, *placement_.device);
    std::vector<KvPrefix> kv_cache = prefill(embed_prefix(conditioning, positions));
    positions.skip(text_padding.of(settings).value_or(0));
    const Tensor rotation = positions.picture(latents[0].shape[3], latents[0].shape[4]);
    return std::make_unique<Bound>(*this, std::move(kv_cache), prepared_rotation(rotation, placement_.dtype),
                                   latents[0].segment());
  }

 private:
  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, std::vector<KvPrefix> kv_cache, Tensor rotation, const Segment& target)
        : model_(&model), kv_cache_(std::move(kv_cache)), rotation_(std::move(rotation)), sequence_{{target}} {}

    int64_t depth() const override { return model_->blocks_.size(); }
    int64_t width() const override { return model_->config_.sizes.width(); }
    const SequenceLayout& sequence() const override { return sequence_; }

    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      return model_->time_embedding_(timesteps);
    }

    Hidden embed(const Latents& patches, const SequenceShard& /*shard*/) const override {
      return {model_->embed_image(patches.at("image"))};
    }

    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const Block& layers = model_->blocks_[index];
      const Tensor& x = hidden[0];
      const Modulation by = Modulation::of(time);
      const Qkv qkv = layers.before_attention(x, by, shard.tokens.of(rotation_, 0));
      return {layers.after_attention(x, nn::attended(shard.attention().with_prefix(kv_cache_[index]), qkv, x), by)};
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& /*shard*/) const override {
      const Modulation by = Modulation::of(time);
      const Tensor normed = norm_modulate(hidden[0], by.head_scale, by.no_shift, epsilon());
      return {{"image", cast(model_->head_(normed), DType::f32)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& embedded, const SequenceShard& /*shard*/) const override {
      const Modulation by = Modulation::of(time);
      return norm_modulate(embedded[0], by.attention_scale, by.no_shift, epsilon());
    }

   private:
    float epsilon() const { return model_->config_.sizes.norm_epsilon; }

    const Transformer* model_;
    std::vector<KvPrefix> kv_cache_;
    Tensor rotation_;
    SequenceLayout sequence_;
  };

  Tensor embed_image(const Tensor& patches) const { return image_embedding_(cast(patches, placement_.dtype)); }

  Prefix embed_prefix(const Conditioning& conditioning, Positions& positions) const {
    std::vector<Tensor> tokens;
    std::vector<Tensor> rotations;
    std::vector<Prefix::Part> parts;
    const auto append = [&](const Tensor& x, const Tensor& rotation, bool is_text) {
      parts.push_back({{parts.empty() ? 0 : parts.back().rows.end(), x.size(1)}, is_text});
      tokens.push_back(x);
      rotations.push_back(rotation);
    };
    for (size_t i = 0; conditioning.contains(text_key(i)); ++i) {
      if (i > 0) {
        const Tensor& latents = conditioning.at(picture_key(i - 1));
        append(embed_image(nn::patchify(latents, 1)), positions.picture(latents.size(3), latents.size(4)), false);
      }
      // The encoder's states have had no norm, and may not fit fp16 before this one.
      const Tensor text = cast(text_norm_(conditioning.at(text_key(i))), placement_.dtype);
      append(text_embedding_(text), positions.text(text.size(1)), true);
    }
    return {concatenate(tokens, 1), prepared_rotation(concatenate(rotations, 0), placement_.dtype), parts};
  }

  /// Returns a block's output for the prefix, and beside it the keys and the values.
  Tensor prefix_block(int64_t index, const Tensor& x, const Prefix& prefix, const Modulation& at_zero) const {
    const Block& layers = blocks_[index];
    const Qkv qkv = layers.before_attention(x, at_zero, prefix.rotation);
    const bool is_read = index + 1 < blocks_.size();  // Nothing reads the prefix after the last block.
    const Tensor y =
        is_read ? layers.after_attention(x, block_causal_attention(qkv, prefix.parts).flatten(2, 3), at_zero) : x;
    return concatenate(std::array{y, qkv[1].flatten(2, 3), qkv[2].flatten(2, 3)}, 2);
  }

  /// Returns the prefix's keys and values in each block of this pipeline stage.
  std::vector<KvPrefix> prefill(const Prefix& prefix) const {
    const Modulation at_zero = Modulation::of(time_embedding_(std::array{0.F}));
    std::vector<KvPrefix> kv_cache(static_cast<size_t>(blocks_.size()));
    blocks_.prefill(prefix.x, [&](int64_t index, const Tensor& x) {
      const LayerScope scope("blocks", index);
      // Training would otherwise keep every block's weights and activations until the end of its backward pass.
      const Tensor all =
          Tape::recomputed([=, this](const Tensor& input) { return prefix_block(index, input, prefix, at_zero); }, x);
      const int64_t width = (all.size(2) - x.size(2)) / 2;
      const auto heads_at = [&](int64_t first) {
        const Tensor heads({{1, x.size(1), width / config_.sizes.head_dim, config_.sizes.head_dim}, x.dtype()},
                           x.device());
        copy(all.narrow(2, first, width), heads.flatten(2, 3));
        return heads;
      };
      kv_cache[index] = {heads_at(x.size(2)), heads_at(x.size(2) + width)};
      return contiguous(all.narrow(2, 0, x.size(2)));
    });
    return kv_cache;
  }

  TransformerConfig config_;
  Placement placement_;
  TimeEmbedding time_embedding_;
  nn::RmsNorm text_norm_;
  nn::Mlp text_embedding_;
  nn::Linear image_embedding_;
  nn::Blocks<Block> blocks_;
  nn::Linear head_;
};

}  // namespace

TransformerConfig TransformerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("QwenImage21Transformer2DModel")"});
  config.require_one_of("patch_size", {"1"});
  config.require(config.flag("causal_condition", true), "causal_condition",
                 "true, since Upslope computes the prompt's and the pictures' keys and values only once");
  const mmdit::Sizes sizes{.heads = config.size("num_attention_heads", 32),
                           .head_dim = config.size("attention_head_dim", 128),
                           .has_qk_norm = true,
                           .has_bias = false,
                           .norm_epsilon = static_cast<float>(config.positive("eps", 1e-6))};
  const Shape axes = mmdit::read_rope_widths(config, {16, 56, 56}, sizes.head_dim);
  const int64_t channels = config.size("in_channels", 64);
  config.require_equal("out_channels", config.size("out_channels", channels), channels, "as in_channels is");
  return {.sizes = sizes,
          .layers = config.size("num_layers", 32),
          .channels = channels,
          .text_dim = config.size("context_in_dim", 4096),
          .ffn_dim = sizes.width() * config.size("mlp_ratio", 3),
          .rotary_widths = axes};
}

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, parameters, offloader);
}

}  // namespace upslope::qwen_image21

#include "upslope/models/krea2/transformer.h"

#include "upslope/models/krea2/text_fusion.h"
#include "upslope/ops/elementwise.h"

namespace upslope::krea2 {
namespace {

/// A block takes a scale, a shift and a gate for attention, and then the same for the feed-forward.
constexpr int64_t block_rows = 6;

/// A single-stream block. Its norms' weights are part of the modulation's scales.
class Block {
 public:
  Block(const BlockSizes& sizes, const nn::Parameters& parameters)
      : epsilon_(sizes.epsilon), attention_(sizes, parameters / "attn"), ffn_(feed_forward(sizes, parameters / "ff")) {}

  Tensor operator()(const Tensor& x, const Tensor& modulation, const Tensor& rotation,
                    const SequenceShard& shard) const {
    const auto [scale, shift, gate, ffn_scale, ffn_shift, ffn_gate] = modulation.chunk<block_rows>(1);
    const auto attend = [&](const Qkv& qkv) { return shard.attention().attend(qkv, {}); };
    const Tensor attended =
        attention_(nn::rms_modulated(x, scale, shift, epsilon_), rotation, attend, {.gate = gate, .residual = x});
    return ffn_(nn::rms_modulated(attended, ffn_scale, ffn_shift, epsilon_),
                {.gate = ffn_gate, .residual = attended, .ends_block = true});
  }

 private:
  float epsilon_;
  GatedAttention attention_;
  nn::GatedMlp ffn_;
};

/// adaLN-single (Chen et al. 2023): all blocks share one projection of the timestep, and each adds a table of its own.
class Modulation {
 public:
  Modulation(const TransformerConfig& config, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : placement_(parameters.placement()),
        sinusoids_(config.sinusoids),
        shared_(
            parameters, {0, 1},
            [config](const nn::Parameters& all, int64_t /*index*/) {
              const int64_t width = config.sizes.width();
              return Shared{
                  nn::Mlp::embedder(all.in(DType::f32) / "time_embed", config.sinusoids, Activation::gelu_tanh, width),
                  {all / "time_mod_proj", {.in = width, .out = block_rows * width}}};
            },
            offloader, /*rarely_used=*/true),
        of_head_{(parameters / "final_layer").precise("scale_shift_table", {2, config.sizes.width()}),
                 {norm_weight(parameters / "final_layer.norm", config.sizes.width())}} {
    const int64_t width = config.sizes.width();
    for (int64_t i = 0; i < config.layers; ++i) {
      const nn::Parameters block = parameters / "transformer_blocks" / i;
      of_blocks_.push_back({block.precise("scale_shift_table", {block_rows, width}),
                            {norm_weight(block / "norm1", width), norm_weight(block / "norm2", width)}});
    }
  }

  /// Returns fp32 [steps, rows, width]: each block's rows, and then the head's scale and shift.
  Tensor operator()(std::span<const float> timesteps) const {
    const auto& [embedder, projection] = shared_[0];
    const Tensor embedding = embedder(nn::sinusoidal_embedding(timesteps, sinusoids_, *placement_.device));
    const Tensor projected = projection(cast(activate(embedding, Activation::gelu_tanh), placement_.dtype));
    const Tensor shared = cast(projected, DType::f32).unflatten(1, {block_rows, -1});

    const int64_t blocks = std::ssize(of_blocks_);
    Tensor all({shared.shape().with(1, (blocks * block_rows) + 2), DType::f32}, shared.device());
    for (int64_t i = 0; i < blocks; ++i) of_blocks_[i].add_to(shared, of_block(all, i));
    of_head_.add_to(embedding.unsqueeze(1), of_head(all));
    return all;
  }

  static Tensor of_block(const Tensor& all, int64_t index) { return all.narrow(1, index * block_rows, block_rows); }
  static Tensor of_head(const Tensor& all) { return all.narrow(1, all.size(1) - 2, 2); }

 private:
  struct Shared {
    nn::Mlp embedder;
    nn::Linear projection;
  };

  struct Table {
    Tensor rows;
    std::vector<Tensor> norm_weights;  // The norms' scales are every third row.

    /// Writes shared + rows to `into`, with each scale replaced by its norm's weight times (1 + scale).
    void add_to(const Tensor& shared, const Tensor& into) const {
      copy(shared + rows, into);
      for (int64_t i = 0; i < std::ssize(norm_weights); ++i) {
        const Tensor scale = into.select(1, 3 * i);
        copy((scale + 1) * norm_weights[i], scale);
      }
    }
  };

  Placement placement_;
  int64_t sinusoids_;
  nn::Blocks<Shared> shared_;
  Table of_head_;
  std::vector<Table> of_blocks_;
};

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, int64_t train_timesteps, const nn::Parameters& parameters,
              nn::BlockOffloader& offloader)
      : config_(c),
        timestep_scale_(1000 / static_cast<float>(train_timesteps)),
        dtype_(parameters.dtype()),
        image_embedding_(parameters / "img_in", {.in = c.patch_dim, .out = c.sizes.width()}),
        text_fusion_(c, parameters, offloader),
        modulation_(c, parameters, offloader),
        blocks_(
            parameters / "transformer_blocks", {0, c.layers},
            [sizes = c.sizes](const nn::Parameters& all, int64_t i) { return Block(sizes, all / i); }, offloader),
        head_(parameters / "final_layer.linear", {.in = c.sizes.width(), .out = c.patch_dim}) {}

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& /*settings*/) const override {
    return std::make_unique<Bound>(*this, conditioning, latents[0]);
  }

 private:
  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, const Conditioning& conditioning, const LatentSpec& latents)
        : model_(&model),
          text_(cast(model.text_fusion_(conditioning.at(hidden_states_key)), model.dtype_)),
          sequence_{{Segment::text(text_.size(1)), latents.segment()}} {
      const nn::Rope& rope = model.config_.rope;
      const Tensor text = rope.line(text_.size(1), {0, 0, 0}, {0, 0, 0}, text_.device());
      const Tensor image = rope.grid(latents.grid(), text_.device());
      rotation_ = prepared_rotation(concatenate(std::array{text, image}, 0), model.dtype_);
    }

    int64_t depth() const override { return model_->blocks_.size(); }
    int64_t width() const override { return text_.size(2); }
    const SequenceLayout& sequence() const override { return sequence_; }

    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      std::vector<float> scaled(timesteps.begin(), timesteps.end());
      for (float& timestep : scaled) timestep *= model_->timestep_scale_;
      return model_->modulation_(scaled);
    }

    Hidden embed(const Latents& patches, const SequenceShard& shard) const override {
      const Tensor image = model_->image_embedding_(cast(patches.at("image"), text_.dtype()));
      return {concatenate(std::array{shard.of("text").of(text_, 1), image}, 1)};
    }

    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const Tensor modulation = Modulation::of_block(time, index);
      return {model_->blocks_[index](hidden[0], modulation, shard.tokens.of(rotation_, 0), shard)};
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const Tensor normed = modulated_image(hidden[0], Modulation::of_head(time), shard);
      return {{"image", cast(model_->head_(normed), DType::f32)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& embedded, const SequenceShard& shard) const override {
      return modulated_image(embedded[0], Modulation::of_block(time, 0), shard);
    }

   private:
    /// The scale and the shift are the first two rows of `modulation`.
    Tensor modulated_image(const Tensor& x, const Tensor& modulation, const SequenceShard& shard) const {
      const auto [scale, shift] = modulation.narrow(1, 0, 2).chunk<2>(1);
      return rms_modulate(shard.rows_of("image").of(x, 1), scale, shift, model_->config_.sizes.epsilon);
    }

    const Transformer* model_;
    Tensor text_;
    SequenceLayout sequence_;
    Tensor rotation_;
  };

  TransformerConfig config_;
  float timestep_scale_;  // The model's time runs up to 1000, whatever the scheduler's does.
  DType dtype_;
  nn::Linear image_embedding_;
  TextFusion text_fusion_;
  Modulation modulation_;
  nn::Blocks<Block> blocks_;
  nn::Linear head_;
};

}  // namespace

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, int64_t train_timesteps,
                                                   const nn::Parameters& parameters, nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, train_timesteps, parameters, offloader);
}

}  // namespace upslope::krea2

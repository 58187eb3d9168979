#include "upslope/models/z_image/transformer.h"

#include <algorithm>

#include "upslope/models/z_image/block.h"
#include "upslope/nn/norm.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"
#include "upslope/parallel/sequence_parallel.h"

namespace upslope::z_image {
namespace {

constexpr int64_t sinusoid_count = 256;
constexpr int64_t time_hidden_dim = 1024;
constexpr float final_norm_epsilon = 1e-6F;

int64_t time_dim(const TransformerConfig& config) { return std::min<int64_t>(config.width, 256); }
int64_t patch_dim(const TransformerConfig& config) { return patch * patch * config.channels; }

/// The picture and the text are each filled to a multiple of 32 with a learned token, which is attended to.
int64_t padded_length(int64_t tokens) { return 32 * divide_up(tokens, 32); }

nn::Parameters block_parameters(const TransformerConfig& config, const nn::Parameters& all, int64_t index) {
  return index < config.refiner_layers ? all / "noise_refiner" / index
                                       : all / "layers" / (index - config.refiner_layers);
}

/// A block's adaLN. It multiplies the norms before attention and the feed-forward by 1 + scale, and those after them by
/// tanh(gate).
class AdaLn {
 public:
  AdaLn(const TransformerConfig& config, const nn::Parameters& block)
      : linear_(block / "adaLN_modulation.0", {.in = time_dim(config), .out = norms_in_block * config.width}),
        norm_weights_(load_norm_weights(config, block)) {}

  /// Writes the modulated weights of each step to `into`, which is fp32 [steps, norms_in_block, width].
  void operator()(const Tensor& embedding, const Tensor& into) const {
    const auto in_pairs = [](const Tensor& rows) { return rows.unflatten(1, {2, 2}).chunk<2>(2); };
    const auto [scales, gates] = in_pairs(cast(linear_(embedding), DType::f32).reshape(into.shape()));
    const auto [before, after] = in_pairs(norm_weights_.unsqueeze(0));
    const auto [scaled, gated] = in_pairs(into);
    copy((scales + 1) * before, scaled);
    copy(tanh(gates) * after, gated);
  }

 private:
  nn::Linear linear_;
  Tensor norm_weights_;
};

/// The text's embedding and its refiners. They do not depend on the timestep, so they run once for a prompt.
class TextRefiner {
 public:
  TextRefiner(const TransformerConfig& c, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : dtype_(parameters.dtype()),
        norm_(parameters / "cap_embedder.0", c.text_dim, c.epsilon),
        embedding_(parameters / "cap_embedder.1", {.in = c.text_dim, .out = c.width}),
        pad_token_(parameters.precise("cap_pad_token", {1, c.width})) {
    // Each refiner takes the first block's place, so that all of them are in the first pipeline stage.
    for (int64_t layer = 0; layer < c.refiner_layers; ++layer) {
      const auto make = [c](const nn::Parameters& block, int64_t /*index*/) {
        return Unmodulated{Block(c, block), load_norm_weights(c, block)};
      };
      refiners_.emplace_back(parameters / "context_refiner" / layer, Range{0, 1}, make, offloader, true);
    }
  }

  /// Returns the padded text, whole on every rank of the first pipeline stage.
  Tensor operator()(const Tensor& encoded, const Tensor& rotation) const {
    const Range prompt{0, encoded.size(1)};
    Tensor x({{1, rotation.size(0), pad_token_.size(1)}, dtype_}, encoded.device());
    embedding_(cast(norm_(encoded), dtype_), {.into = prompt.of(x, 1)});
    copy(pad_token_, x.narrow(1, prompt.count, x.size(1) - prompt.count));

    const Mesh alone;
    const SequenceLayout layout{{Segment::text(x.size(1))}};
    SequenceParallel sequence(alone, layout);
    const SequenceShard whole = sequence.begin(whole_sequence, {});
    for (const nn::Blocks<Unmodulated>& refiner : refiners_) {
      const auto& [block, norm_weights] = refiner[0];
      x = block(x, norm_weights, rotation, whole.attention());
    }
    return x;
  }

 private:
  struct Unmodulated {
    Block block;
    Tensor norm_weights;
  };

  DType dtype_;
  nn::RmsNorm norm_;
  nn::Linear embedding_;
  Tensor pad_token_;
  std::vector<nn::Blocks<Unmodulated>> refiners_;
};

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, nn::BlockOffloader& offloader)
      : config_(c),
        placement_(parameters.placement()),
        image_embedding_(parameters / "all_x_embedder.2-1", {.in = patch_dim(c), .out = c.width}),
        pad_token_(parameters.precise("x_pad_token", {1, c.width})),
        text_refiner_(c, parameters, offloader),
        time_embedding_(
            {parameters.in(DType::f32) / "t_embedder.mlp.0", {.in = sinusoid_count, .out = time_hidden_dim}},
            Activation::silu,
            {parameters.in(DType::f32) / "t_embedder.mlp.2", {.in = time_hidden_dim, .out = time_dim(c)}}),
        modulations_(
            parameters, {0, c.depth()},
            [c](const nn::Parameters& all, int64_t i) { return AdaLn(c, block_parameters(c, all, i)); }, offloader,
            /*rarely_used=*/true),
        blocks_(
            parameters, {0, c.depth()},
            [c](const nn::Parameters& all, int64_t i) { return Block(c, block_parameters(c, all, i)); }, offloader),
        head_scale_(parameters.in(DType::f32) / "all_final_layer.2-1.adaLN_modulation.1",
                    {.in = time_dim(c), .out = c.width}),
        head_(parameters / "all_final_layer.2-1.linear", {.in = c.width, .out = patch_dim(c)}) {}

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& /*settings*/) const override {
    return std::make_unique<Bound>(*this, conditioning.at("text_embedding"), latents[0]);
  }

 private:
  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, const Tensor& encoded, const LatentSpec& latents)
        : model_(&model), padded_image_{0, padded_length(latents.segment().tokens)} {
      const TransformerConfig& config = model.config_;
      const int64_t padding = padded_image_.count - latents.segment().tokens;
      const int64_t text = padded_length(encoded.size(1));
      sequence_ = {{latents.segment(), {"image_padding", padding}, Segment::text(text)}};

      // Along RoPE's first axis, the text counts from 1 and the picture follows it. The picture's padding is at 0.
      const auto [device, dtype] = model.placement_;
      const nn::Rope rope{config.rotary_widths, config.rope_theta};
      const std::array tables{rope.grid(latents.grid(), *device, {text + 1, 0, 0}),
                              rope.line(padding, {0, 0, 0}, {0, 0, 0}, *device),
                              rope.line(text, {1, 0, 0}, {1, 0, 0}, *device)};
      rotation_ = rotation_for_blocks(config, concatenate(tables, 0), dtype);
      if (model.blocks_.has(0)) text_ = model.text_refiner_(encoded, sequence_.of("text").of(rotation_, 0));
    }

    int64_t depth() const override { return model_->config_.depth(); }
    int64_t width() const override { return model_->config_.width; }
    const SequenceLayout& sequence() const override { return sequence_; }

    /// Each step has the norms' weights of every block, and then the head's scale and its shift, which is 0.
    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      const auto [device, dtype] = model_->placement_;
      std::vector<float> times;
      for (const float timestep : timesteps) times.push_back(time_at(timestep) * model_->config_.time_scale);
      const Tensor embedding = model_->time_embedding_(nn::sinusoidal_embedding(times, sinusoid_count, *device));
      const Tensor rounded = cast(embedding, dtype);
      Tensor all = zeros({{std::ssize(times), (norms_in_block * depth()) + 2, width()}, DType::f32}, *device);
      for (int64_t i = 0; i < depth(); ++i) {
        if (model_->modulations_.has(i)) model_->modulations_[i](rounded, of_block(all, i));
      }
      copy(model_->head_scale_(activate(embedding, Activation::silu)), all.select(1, norms_in_block * depth()));
      return all;
    }

    Hidden embed(const Latents& patches, const SequenceShard& shard) const override {
      const Tensor channels_last = patches.at("image").unflatten(2, {-1, patch * patch}).transpose(2, 3);
      const Tensor x({{1, shard.tokens.count, width()}, text_.dtype()}, text_.device());
      model_->image_embedding_(contiguous(cast(channels_last, x.dtype())).flatten(2, 3),
                               {.into = shard.rows_of("image").of(x, 1)});
      copy(model_->pad_token_, shard.rows_of("image_padding").of(x, 1));
      copy(shard.of("text").of(text_, 1), shard.rows_of("text").of(x, 1));
      return {x};
    }

    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const Block& block = model_->blocks_[index];
      const Tensor norm_weights = of_block(time, index).select(0, 0);
      const Tensor rotation = shard.tokens.of(rotation_, 0);
      if (index >= model_->config_.refiner_layers) return {block(hidden[0], norm_weights, rotation, shard.attention())};

      // A refiner sees only the picture, and the text passes it by.
      const Range rows = padded_image_.within(shard.tokens);
      const Tensor y(hidden[0].spec(), hidden[0].device());
      block(rows.of(hidden[0], 1), norm_weights, rows.of(rotation, 0), shard.attention_among(padded_image_),
            rows.of(y, 1));
      copy(shard.rows_of("text").of(hidden[0], 1), shard.rows_of("text").of(y, 1));
      return {y};
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const auto [scale, shift] = time.narrow(1, norms_in_block * depth(), 2).chunk<2>(1);
      const Tensor normed = norm_modulate(shard.rows_of("image").of(hidden[0], 1), scale, shift, final_norm_epsilon);
      // The model's velocity points towards the picture, and the samplers' towards the noise.
      return {{"image", -1 * nn::channels_first(model_->head_(normed), patch)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& embedded, const SequenceShard& shard) const override {
      return rms_norm(shard.rows_of("image").of(embedded[0], 1), time.select(0, 0).select(0, 0),
                      model_->config_.epsilon);
    }

   private:
    static Tensor of_block(const Tensor& time, int64_t index) {
      return time.narrow(1, norms_in_block * index, norms_in_block);
    }

    const Transformer* model_;
    Range padded_image_;
    SequenceLayout sequence_;
    Tensor rotation_;
    Tensor text_;  // Only the first pipeline stage has it.
  };

  TransformerConfig config_;
  Placement placement_;
  nn::Linear image_embedding_;
  Tensor pad_token_;
  TextRefiner text_refiner_;
  nn::Mlp time_embedding_;
  nn::Blocks<AdaLn> modulations_;
  nn::Blocks<Block> blocks_;
  nn::Linear head_scale_;
  nn::Linear head_;
};

}  // namespace

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, parameters, offloader);
}

}  // namespace upslope::z_image

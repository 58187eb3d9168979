#include "upslope/models/wan/transformer.h"

#include "upslope/models/wan/block.h"
#include "upslope/models/wan/options.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"

namespace upslope::wan {
namespace {

class ImageEmbedding {
 public:
  ImageEmbedding(const nn::Parameters& parameters, int64_t in, int64_t out, int64_t positions)
      : dtype_(parameters.dtype()),
        positions_(positions > 0 ? parameters.precise("pos_embed", {1, positions, in}) : Tensor()),
        before_(parameters / "norm1", in, epsilon),
        mlp_(nn::Mlp::feed_forward(parameters / "ff", in, in, Activation::gelu, out)),
        after_(parameters / "norm2", out, epsilon) {}

  Tensor operator()(const Tensor& x) const {
    return after_(mlp_(before_(cast(positions_ ? cast(x, DType::f32) + positions_ : x, dtype_))));
  }

 private:
  static constexpr float epsilon = 1e-5F;

  DType dtype_;
  Tensor positions_;
  nn::LayerNorm before_;
  nn::Mlp mlp_;
  nn::LayerNorm after_;
};

/// A block of the main stream, or of VACE's control stream.
struct StackedBlock {
  Block block;
  std::optional<nn::Linear> hint{};  // A VACE block projects its output to a hint, which the main stream adds.
};

/// Where a block is stored: its index in `blocks`, or in `vace_blocks`.
struct BlockPlace {
  int64_t index;
  bool is_vace;
};

/// The control stream depends on the main stream only through its input. So each VACE block can run just before its
/// hint is added, no hint is kept, and both kinds form one stack that is streamed and split into stages evenly.
std::vector<BlockPlace> block_order(const TransformerConfig& config) {
  std::vector<BlockPlace> order;
  int64_t hints = 0;
  for (int64_t i = 0; i < config.layers; ++i) {
    order.push_back({i, false});
    if (std::ranges::binary_search(config.vace_layers, i)) order.push_back({hints++, true});
  }
  return order;
}

StackedBlock load_block(const TransformerConfig& config, const nn::Parameters& all, BlockPlace place) {
  if (!place.is_vace) return {Block(config, all / "blocks" / place.index)};
  const nn::Parameters own = all / "vace_blocks" / place.index;
  return {Block(config, own), nn::Linear(own / "proj_out", {.in = config.width(), .out = config.width()})};
}

/// Makes the input of VACE's control stream.
class ControlEmbedding {
 public:
  ControlEmbedding(const TransformerConfig& c, const nn::Parameters& parameters)
      : patch_embedding_(parameters / "vace_patch_embedding",
                         {.in = c.vace_channels, .out = c.width(), .kernel = {1, c.patch, c.patch}}),
        projection_(parameters / "vace_blocks.0.proj_in", {.in = c.width(), .out = c.width()}) {}

  /// x is the main stream's input. A token's embedding is zero where the optional `is_given` [1, tokens, 1] is.
  Tensor operator()(const Tensor& patches, const Tensor& is_given, const Tensor& x) const {
    const Tensor embedded = patch_embedding_(patches);
    return projection_(is_given ? embedded * is_given : embedded, {.residual = x});
  }

 private:
  nn::Linear patch_embedding_;
  nn::Linear projection_;
};

class Transformer final : public TransformerModel {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, const nn::Parameters& conditions,
              nn::BlockOffloader& offloader)
      : config_(c),
        placement_(parameters.placement()),
        has_kv_cache_(!parameters.is_trainable()),
        patch_embedding_(parameters / "patch_embedding",
                         {.in = c.in_channels, .out = c.width(), .kernel = {1, c.patch, c.patch}}),
        text_embedding_(nn::Mlp::embedder(conditions / "text_embedder", c.text_dim, Activation::gelu_tanh, c.width())),
        time_embedding_(
            nn::Mlp::embedder(conditions.in(DType::f32) / "time_embedder", c.time_dim, Activation::silu, c.width())),
        time_modulation_(conditions.in(DType::f32) / "time_proj", {.in = c.width(), .out = 6 * c.width()}),
        order_(block_order(c)),
        blocks_(
            parameters, {0, c.depth()},
            [this](const nn::Parameters& all, int64_t i) { return load_block(config_, all, order_[i]); }, offloader),
        head_modulation_(parameters.precise("scale_shift_table", {1, 2, c.width()})),
        head_(parameters / "proj_out", {.in = c.width(), .out = c.patch * c.patch * c.channels}) {
    if (c.image_dim > 0) {
      image_embedding_.emplace(conditions / "image_embedder", c.image_dim, c.width(), c.image_positions);
    }
    if (!c.vace_layers.empty()) control_embedding_.emplace(c, parameters);
  }

  std::unique_ptr<Denoiser> bind(const Conditioning& conditioning, const LatentSpecs& latents,
                                 const Settings& settings) const override {
    return std::make_unique<Bound>(*this, conditioning, latents[0], settings);
  }

 private:
  // Wan pads the text with zeros to `text_length`, and attends to the padding. Those rows are equal, so one row stands
  // for all of them.
  Context context_of(const Conditioning& conditioning, int64_t text_length) const {
    const Tensor& text = conditioning.at("text_embedding");
    const int64_t padding = std::max<int64_t>(text_length - text.size(1), 0);
    const int64_t kept = text.device().traits().copies_views ? padding : std::min<int64_t>(padding, 1);
    const Tensor padded = zeros({text.shape().with(1, text.size(1) + kept), placement_.dtype}, text.device());
    copy(text, padded.narrow(1, 0, text.size(1)));
    return {.text = text_embedding_(padded),
            .last_row_copies = padding - kept + 1,
            .image = image_embedding_ ? (*image_embedding_)(conditioning.at("clip_feature")) : Tensor()};
  }

  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& model, const Conditioning& conditioning, const LatentSpec& latents,
          const Settings& settings)
        : model_(&model), sequence_{{latents.segment()}} {
      const TransformerConfig& c = model.config_;
      const int64_t side = 2 * (c.head_dim / 6);
      const Tensor table =
          nn::Rope{{c.head_dim - (2 * side), side, side}}.grid(latents.grid(), *model.placement_.device);
      rotation_ = prepared_rotation(latents.in_token_order(table.flatten(1, 2).unsqueeze(0)).reshape(table.shape()),
                                    model.placement_.dtype);
      const Context context = model.context_of(conditioning, settings.max_sequence_length);
      if (!model.has_kv_cache_) context_ = context;
      for (int64_t i = 0; model.has_kv_cache_ && i < c.depth(); ++i) {
        kv_caches_.push_back(model.blocks_.has(i) ? model.blocks_[i].block.kv_cache_of(context) : KvCache());
      }
      if (model.control_embedding_) bind_control(conditioning.at("control_latent"), latents, settings);
      if (!conditioning.contains("first_frame_latent")) return;
      const Tensor given = nn::patchify(conditioning.at("first_frame_latent"), c.patch);
      if (c.in_channels > c.channels) {
        image_channels_ = latents.in_token_order(given);
        return;
      }
      first_frame_ = given;
      timestep_zero_ = embed_timesteps(std::array{0.0F});
      sequence_.grain = latents.grid()[2];
    }

    int64_t depth() const override { return model_->blocks_.size(); }
    int64_t width() const override { return model_->config_.width(); }
    const SequenceLayout& sequence() const override { return sequence_; }

    // VACE's control stream passes from block to block beside the main stream.
    std::vector<Shape> hidden_shapes(const SequenceShard& shard) const override {
      return std::vector(control_ ? 2 : 1, Shape{1, shard.tokens.count, width()});
    }

    // Returns fp32 [timesteps, 7, width]: six rows of modulation for the blocks, and one for the head.
    Tensor embed_timesteps(std::span<const float> timesteps) const override {
      const Tensor embedding = model_->time_embedding_(
          nn::sinusoidal_embedding(timesteps, model_->config_.time_dim, *model_->placement_.device));
      return concatenate(std::array{model_->time_modulation_(activate(embedding, Activation::silu)), embedding}, 1)
          .unflatten(1, {7, -1});
    }

    // TI2V's given first frame has timestep 0. The shard's tokens then form equal groups, each with its own embedding.
    Tensor time_for(const Tensor& now, const SequenceShard& shard) const override {
      const int64_t given = first_frame_in(shard).count;
      if (given == 0) return now;
      const int64_t group = std::gcd(given, shard.tokens.count);
      const auto for_tokens = [&](const Tensor& time, int64_t count) {
        return time.expand(time.shape().with(0, count / group));
      };
      return concatenate(std::array{for_tokens(timestep_zero_, given), for_tokens(now, shard.tokens.count - given)}, 0);
    }

    Hidden embed(const Latents& patches, const SequenceShard& shard) const override {
      Tensor x = patches.at("video");
      if (image_channels_) x = concatenate(std::array{x, shard.tokens.of(image_channels_, 1)}, 2);
      if (const Range given = first_frame_in(shard); given.count > 0) {
        x = concatenate(std::array{given.of(first_frame_, 1), x.narrow(1, given.count, x.size(1) - given.count)}, 1);
      }
      x = model_->patch_embedding_(cast(x, model_->placement_.dtype));
      if (!model_->control_embedding_) return {x};
      return {x, (*model_->control_embedding_)(shard.tokens.of(control_, 1), shard.tokens.of(has_control_, 1), x)};
    }

    Hidden block(int64_t index, const Hidden& hidden, const Tensor& time, const SequenceShard& shard) const override {
      const auto& [block, hint] = model_->blocks_[index];
      const KvCache keys = model_->has_kv_cache_ ? kv_caches_[index] : block.kv_cache_of(context_);
      Hidden next = hidden;
      Tensor& x = next[hint ? 1 : 0];
      x = block(by_time(x, time), time.narrow(1, 0, 6), keys, shard.tokens.of(rotation_, 0), shard.attention())
              .reshape(x.shape());
      if (hint) next[0] = (*hint)(x, {.gate = hint_gates_[model_->order_[index].index], .residual = next[0]});
      return next;
    }

    Latents head(const Hidden& hidden, const Tensor& time, const SequenceShard& /*shard*/) const override {
      const Tensor& x = hidden[0];
      const auto [shift, scale] = (model_->head_modulation_ + time.narrow(1, 6, 1)).chunk<2>(1);
      const Tensor normed = norm_modulate(by_time(x, time), scale, shift, model_->config_.epsilon).reshape(x.shape());
      return {{"video", nn::channels_first(model_->head_(normed), model_->config_.patch)}};
    }

    Tensor teacache_signal(const Tensor& time, const Hidden& /*embedded*/,
                           const SequenceShard& /*shard*/) const override {
      return time.narrow(1, 6, 1);
    }

   private:
    // The control stays as patches. Its embedding is the same at every step, but is many times as large, and costs less
    // than a tenth of a block. It may be shorter than the video.
    void bind_control(const Tensor& latents, const LatentSpec& spec, const Settings& settings) {
      const TransformerConfig& c = model_->config_;
      const auto padded = [&](const Tensor& given) {
        const Tensor all =
            zeros({given.shape().with(1, spec.grid().count()), model_->placement_.dtype}, given.device());
        copy(given, all.narrow(1, 0, given.size(1)));
        return spec.in_token_order(all);
      };
      const Tensor patches = nn::patchify(latents, c.patch);
      control_ = padded(patches);
      if (patches.size(1) < control_.size(1)) {
        has_control_ = padded(zeros({patches.shape().with(2, 1), DType::f32}, patches.device()) + 1);
      }
      std::vector<float> scales = conditioning_scale.of(settings).value_or(std::vector{1.0F});
      scales.resize(c.vace_layers.size(), scales[0]);
      for (const float scale : scales) {
        Tensor& gate = hint_gates_.emplace_back();
        if (scale == 1) continue;
        gate = Tensor({{1, 1, c.width()}, DType::f32}, latents.device());
        fill(gate, scale);
      }
    }

    static Tensor by_time(const Tensor& x, const Tensor& time) {
      return x.select(0, 0).unflatten(0, {time.size(0), -1});
    }

    Range first_frame_in(const SequenceShard& shard) const {
      return shard.tokens.within({0, first_frame_ ? first_frame_.size(1) : 0});
    }

    const Transformer* model_;
    SequenceLayout sequence_;
    Tensor rotation_;
    std::vector<KvCache> kv_caches_;
    Context context_{};      // This is kept only if there is no cache.
    Tensor image_channels_;  // Image-to-video adds these to the latents' channels: the mask and the image's latents.
    Tensor first_frame_;     // In TI2V, these patches of the input image replace the noisy first frame.
    Tensor timestep_zero_;   // This is the embedding of timestep 0.
    Tensor control_;
    Tensor has_control_;              // This is absent if every token has a control.
    std::vector<Tensor> hint_gates_;  // Each VACE block has its conditioning scale here, unless that is 1.
  };

  TransformerConfig config_;
  Placement placement_;
  bool has_kv_cache_;  // Training takes one pass for each prompt, for which a cache would only load every block again.
  nn::Linear patch_embedding_;
  nn::Mlp text_embedding_;
  std::optional<ImageEmbedding> image_embedding_;
  nn::Mlp time_embedding_;
  nn::Linear time_modulation_;
  std::optional<ControlEmbedding> control_embedding_;
  std::vector<BlockPlace> order_;
  nn::Blocks<StackedBlock> blocks_;
  Tensor head_modulation_;
  nn::Linear head_;
};

}  // namespace

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader) {
  return std::make_unique<Transformer>(config, parameters, parameters / "condition_embedder", offloader);
}

}  // namespace upslope::wan

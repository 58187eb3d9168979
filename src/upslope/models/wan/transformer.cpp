#include "upslope/models/wan/transformer.h"

#include "upslope/models/wan/block.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"

namespace upslope::wan {
namespace {

class ImageEmbedding {
 public:
  ImageEmbedding(const nn::Parameters& parameters, int64_t in, int64_t out)
      : before_(parameters / "norm1", in, epsilon),
        mlp_(nn::Mlp::feed_forward(parameters / "ff", in, in, Activation::gelu, out)),
        after_(parameters / "norm2", out, epsilon) {}

  Tensor operator()(const Tensor& x) const { return after_(mlp_(before_(x))); }

 private:
  static constexpr float epsilon = 1e-5F;

  nn::LayerNorm before_;
  nn::Mlp mlp_;
  nn::LayerNorm after_;
};

class Transformer final : public Network {
 public:
  Transformer(const TransformerConfig& c, const nn::Parameters& parameters, const nn::Parameters& conditions,
              nn::Residency& residency)
      : config_(c),
        placement_(parameters.placement()),
        patch_embedding_(parameters / "patch_embedding",
                         {.in = c.in_channels, .out = c.width(), .kernel = {1, c.patch, c.patch}}),
        text_embedding_(nn::Mlp::embedder(conditions / "text_embedder", c.text_dim, Activation::gelu_tanh, c.width())),
        time_embedding_(
            nn::Mlp::embedder(conditions.in(DType::f32) / "time_embedder", c.time_dim, Activation::silu, c.width())),
        time_modulation_(conditions.in(DType::f32) / "time_proj", {.in = c.width(), .out = 6 * c.width()}),
        blocks_(
            parameters / "blocks", c.layers, [c](const nn::Parameters& all, int64_t i) { return Block(c, all / i); },
            residency),
        head_modulation_(parameters.precise("scale_shift_table", {1, 2, c.width()})),
        head_(parameters / "proj_out", {.in = c.width(), .out = c.patch * c.patch * c.channels}) {
    if (c.image_dim > 0) image_embedding_.emplace(conditions / "image_embedder", c.image_dim, c.width());
  }

  std::unique_ptr<Denoiser> bind(const Task& task) const override { return std::make_unique<Bound>(*this, task); }

 private:
  // The text counts as filled up with zeros, which are attended to. Those rows are equal, so one stands for the rest.
  Context context_of(const Task& task) const {
    const Tensor& text = task.prompt.tokens;
    const int64_t padding = task.max_sequence_length - text.size(1);
    const Tensor padded =
        zeros({text.shape().with(1, text.size(1) + (padding > 0 ? 1 : 0)), placement_.dtype}, text.device());
    copy(text, padded.narrow(1, 0, text.size(1)));
    return {.text = text_embedding_(padded),
            .last_row_copies = std::max<int64_t>(padding, 1),
            .image = image_embedding_ ? (*image_embedding_)(cast(task.image.tokens, placement_.dtype)) : Tensor()};
  }

  /// fp32 [timesteps, 7, width]: the blocks' modulation, and then the head's.
  Tensor times_of(std::span<const float> timesteps) const {
    const Tensor embedding = time_embedding_(nn::sinusoids(timesteps, config_.time_dim, *placement_.device));
    return concatenate(std::array{time_modulation_(activate(embedding, Activation::silu)), embedding}, 1)
        .unflatten(1, {7, -1});
  }

  class Bound final : public Denoiser {
   public:
    Bound(const Transformer& network, const Task& task)
        : network_(&network),
          shape_(task.latents),
          attention_(task.attention),
          times_(network.times_of(task.timesteps)) {
      const TransformerConfig& c = network.config_;
      const int64_t side = 2 * (c.head_dim / 6);
      rotation_ = nn::grid_rotation({shape_[2], shape_[3] / c.patch, shape_[4] / c.patch},
                                    {c.head_dim - (2 * side), side, side}, times_.device());
      const Context context = network.context_of(task);
      for (int64_t i = 0; i < c.layers; ++i) keys_.push_back(network.blocks_[i].keys_of(context));
      (c.in_channels > c.channels ? more_channels_ : first_frame_) = task.image.latents;
      if (first_frame_) no_noise_ = network.times_of(std::array{0.0F});
    }

    int64_t depth() const override { return network_->blocks_.size(); }

    Tensor time(int64_t step) const override {
      Tensor now = times_.narrow(0, step, 1);
      if (!first_frame_) return now;
      return concatenate(std::array{no_noise_, now.expand(now.shape().with(0, shape_[2] - 1))}, 0);
    }

    Tensor with_given(const Tensor& latents) const override {
      return first_frame_ ? concatenate(std::array{first_frame_, latents.narrow(2, 1, shape_[2] - 1)}, 2) : latents;
    }

    Tensor embed(const Tensor& latents) const override {
      const Tensor input = more_channels_ ? concatenate(std::array{latents, more_channels_}, 1) : with_given(latents);
      return network_->patch_embedding_(
          nn::to_patches(cast(input, network_->placement_.dtype), network_->config_.patch));
    }

    Tensor block(int64_t index, const Tensor& x, const Tensor& time) const override {
      return network_->blocks_[index](by_time(x, time), time.narrow(1, 0, 6), keys_[index], rotation_, *attention_)
          .reshape(x.shape());
    }

    Tensor head(const Tensor& x, const Tensor& time) const override {
      const auto [shift, scale] = (network_->head_modulation_ + time.narrow(1, 6, 1)).chunk<2>(1);
      const Tensor normed = norm_modulate(by_time(x, time), scale, shift, network_->config_.epsilon).reshape(x.shape());
      return nn::from_patches(network_->head_(normed), shape_, network_->config_.patch, nn::PatchOrder::channels_last);
    }

   private:
    static Tensor by_time(const Tensor& x, const Tensor& time) {
      return x.select(0, 0).unflatten(0, {time.size(0), -1});
    }

    const Transformer* network_;
    Shape shape_;
    AttentionStrategy* attention_;
    Tensor times_;
    Tensor rotation_;
    std::vector<ContextKeys> keys_;
    Tensor more_channels_;
    Tensor first_frame_;
    Tensor no_noise_;  // the first frame's time
  };

  TransformerConfig config_;
  Placement placement_;
  nn::Linear patch_embedding_;
  nn::Mlp text_embedding_;
  std::optional<ImageEmbedding> image_embedding_;
  nn::Mlp time_embedding_;
  nn::Linear time_modulation_;
  nn::Blocks<Block> blocks_;
  Tensor head_modulation_;
  nn::Linear head_;
};

}  // namespace

std::unique_ptr<Network> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                          nn::Residency& residency) {
  return std::make_unique<Transformer>(config, parameters, parameters / "condition_embedder", residency);
}

}  // namespace upslope::wan

#include "upslope/models/vae/decoder.h"

#include <algorithm>
#include <optional>

#include "upslope/core/copy.h"
#include "upslope/nn/convolution.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"
#include "upslope/nn/strip.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"

// Throughout, x is [1, 1, height, width, channels].

namespace upslope::vae {
namespace {

constexpr float epsilon = 1e-6F;

class NormedConvolution {
 public:
  NormedConvolution(const nn::Parameters& norm, const nn::Parameters& convolution, int64_t in, int64_t out,
                    int64_t groups)
      : norm_(norm, in, groups, epsilon), convolution_(convolution, in, out, 3) {}

  Tensor operator()(const Tensor& x, const nn::Strip& strip, const Tensor& residual = {}) const {
    Communicator* const sharers = strip.sharers();
    const Tensor normed =
        sharers == nullptr ? norm_(x, Activation::silu) : norm_(x, strip.own_rows(x), *sharers, Activation::silu);
    return convolution_(normed, residual);
  }

 private:
  nn::GroupNorm norm_;
  nn::Convolution2d convolution_;
};

using Layer = std::function<Tensor(const Tensor&, nn::Strip&)>;

Layer residual_block(const nn::Parameters& parameters, int64_t in, int64_t out, int64_t groups) {
  const NormedConvolution first(parameters / "norm1", parameters / "conv1", in, out, groups);
  const NormedConvolution second(parameters / "norm2", parameters / "conv2", out, out, groups);
  if (in == out) return [=](const Tensor& x, nn::Strip& strip) { return second(first(x, strip), strip, x); };
  const nn::Linear shortcut(parameters / "conv_shortcut", {.in = in, .out = out, .kernel = {1, 1}});
  return [=](const Tensor& x, nn::Strip& strip) { return second(first(x, strip), strip, shortcut(x)); };
}

/// One head, over all pixels.
Layer attention_block(const nn::Parameters& parameters, int64_t channels, int64_t groups) {
  const nn::LinearShape square{.in = channels, .out = channels};
  const nn::GroupNorm norm(parameters / "group_norm", channels, groups, epsilon);
  const nn::Projections<3> qkv({parameters / "to_q", parameters / "to_k", parameters / "to_v"}, square);
  const nn::Linear out(parameters / "to_out.0", square);
  return [=](const Tensor& x, nn::Strip& /*whole*/) {
    const auto [q, k, v] = qkv(norm(x).flatten(1, 3).unsqueeze(2));
    return out(attention(q, k, v).reshape(x.shape()), {.residual = x});
  };
}

Layer upsampler(const nn::Parameters& parameters, int64_t channels) {
  return
      [convolution = nn::Convolution2d(parameters / "conv", channels, channels, 3)](const Tensor& x, nn::Strip& strip) {
        strip = strip.doubled();
        return convolution(nn::doubled(x));
      };
}

class ImageDecoder final : public Decoder {
 public:
  ImageDecoder(const DecoderConfig& c, const nn::Parameters& vae)
      : scale_(c.scale), shift_(c.shift), dtype_(vae.dtype()) {
    const nn::Parameters decoder = vae / "decoder";
    const auto add = [&](Layer layer) { layers_.push_back(std::move(layer)); };
    const auto add_plain = [&](const auto& layer) {
      add([layer](const Tensor& x, nn::Strip& /*strip*/) { return layer(x); });
    };
    if (c.mixes_latents) {
      add_plain(
          nn::Linear(vae / "post_quant_conv", {.in = c.latent_channels, .out = c.latent_channels, .kernel = {1, 1}}));
    }
    int64_t width = c.channels.back();
    add_plain(nn::Convolution2d(decoder / "conv_in", c.latent_channels, width, 3));
    add(residual_block(decoder / "mid_block.resnets.0", width, width, c.groups));
    if (c.has_attention) add(attention_block(decoder / "mid_block.attentions.0", width, c.groups));
    add(residual_block(decoder / "mid_block.resnets.1", width, width, c.groups));
    for (int64_t i = 0; i < std::ssize(c.channels); ++i) {
      const nn::Parameters level = decoder / "up_blocks" / i;
      const int64_t out = c.channels.rbegin()[i];
      const int64_t margin = nn::Strip::margin(2 * (c.residual_blocks + 1), std::ssize(c.channels) - 1 - i);
      add([margin](const Tensor& x, nn::Strip& strip) { return strip.crop(x, margin); });
      for (int64_t block = 0; block <= c.residual_blocks; ++block) {
        add(residual_block(level / "resnets" / block, std::exchange(width, out), out, c.groups));
      }
      if (i + 1 < std::ssize(c.channels)) add(upsampler(level / "upsamplers.0", width));
    }
    add(NormedConvolution(decoder / "conv_norm_out", decoder / "conv_out", width, 3, c.groups));
  }

  void decode(const Tensor& latents, Communicator& group, const OnFrame& on_frame) const override {
    Tensor x = cast(affine(latents.permute({0, 2, 3, 4, 1}), 1 / scale_, shift_), dtype_);
    nn::Strip strip(group, x.size(2));
    for (int64_t i = 0; i < std::ssize(layers_); ++i) x = in_layer("layers", i, [&] { return layers_[i](x, strip); });
    on_frame(clamp(affine(cast(strip.own_rows(x), DType::f32), 0.5F, 0.5F), 0, 1).flatten(0, 2));
  }

 private:
  float scale_;
  float shift_;
  DType dtype_;
  std::vector<Layer> layers_;
};

}  // namespace

DecoderConfig DecoderConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("AutoencoderKL")"});
  config.require_one_of("act_fn", {R"("silu")"});
  config.require_one_of("out_channels", {"3"});
  DecoderConfig c{.latent_channels = config.size("latent_channels", 4),
                  .channels = config.sizes("block_out_channels", {64}),
                  .residual_blocks = config.size("layers_per_block", 1),
                  .groups = config.size("norm_num_groups", 32),
                  .scale = static_cast<float>(config.positive("scaling_factor", 0.18215)),
                  .shift = static_cast<float>(config.number("shift_factor", 0)),
                  .mixes_latents = config.flag("use_post_quant_conv", true),
                  .has_attention = config.flag("mid_block_add_attention", true),
                  .overflows_fp16 = config.flag("force_upcast", true)};
  config.require(!c.channels.empty() && c.channels.size() <= 8, "block_out_channels", "a list of 1 to 8 numbers");
  config.require(std::ranges::all_of(c.channels, [&](int64_t count) { return count % c.groups == 0; }),
                 "norm_num_groups", "a factor of each of block_out_channels");
  return c;
}

std::unique_ptr<Decoder> load_decoder(const DecoderConfig& config, WeightSource& weights, Placement placement) {
  if (placement.dtype == DType::f16 && config.overflows_fp16) placement.dtype = DType::f32;
  auto decoder = std::make_unique<ImageDecoder>(config, nn::Parameters(weights, placement));
  weights.require_all_taken(std::array<std::string_view, 2>{"encoder.", "quant_conv."});
  return decoder;
}

}  // namespace upslope::vae

#include "upslope/models/encoders/clip/image_encoder.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/nn/patches.h"
#include "upslope/ops/elementwise.h"

namespace upslope::clip {
namespace {

/// Embeds a picture's patches after the class token, and normalises them.
class PatchEmbeddings {
 public:
  PatchEmbeddings(const TowerConfig& c, const nn::Parameters& tower, int64_t side, int64_t patch)
      : embed_(tower / "embeddings.patch_embedding",
               {.in = 3, .out = c.width, .bias = false, .kernel = {patch, patch}}),
        class_token_(table(tower, "class_embedding", {c.width}).reshape({1, 1, c.width})),
        positions_(table(tower, "position_embedding.weight", {1 + ((side / patch) * (side / patch)), c.width})),
        norm_(tower / "pre_layrnorm", c.width, c.epsilon) {}  // The misspelling is transformers' own.

  Tensor operator()(const Tensor& patches) const {
    return norm_(concatenate(std::array{class_token_, embed_(patches)}, 1) + positions_);
  }

 private:
  static Tensor table(const nn::Parameters& tower, std::string_view name, const Shape& shape) {
    return nn::load((tower / "embeddings").weight(name, shape), tower.device(), tower.dtype());
  }

  nn::Linear embed_;
  Tensor class_token_;
  Tensor positions_;
  nn::LayerNorm norm_;
};

}  // namespace

ImageEncoder::ImageEncoder(const Config& processor, const Config& config, WeightSource& weights)
    : tower_(TowerConfig::read(config, 768, 12)),
      side_(config.size("image_size", 224)),
      patch_(config.size("patch_size", 32)),
      mean_(processor.numbers("image_mean", {0.48145466F, 0.4578275F, 0.40821073F})),
      deviation_(processor.numbers("image_std", {0.26862954F, 0.26130258F, 0.27577711F})),
      weights_(&weights) {
  config.require_one_of("model_type", {R"("clip_vision_model")"});
  config.require(side_ % patch_ == 0 && side_ <= 4096, "image_size", "a multiple of patch_size, up to 4096");
  for (const char* step : {"do_resize", "do_rescale", "do_normalize"}) processor.require_one_of(step, {"true"});
  processor.require_one_of("resample", {"3"});
  processor.require(std::abs((processor.number("rescale_factor", 1.0 / 255) * 255) - 1) < 1e-6, "rescale_factor",
                    "1/255");
  processor.require(mean_.size() == 3, "image_mean", "three numbers");
  processor.require(deviation_.size() == 3, "image_std", "three numbers");

  const Json size = processor.json().value("size", Json(224));
  center_crops_ = size == side_ || size == Json{{"shortest_edge", side_}};
  processor.require(
      center_crops_ ? processor.flag("do_center_crop", true) : size == Json{{"height", side_}, {"width", side_}},
      "size", fmt::format("{} a side, as the image encoder takes", side_));
  const Json crop = processor.json().value("crop_size", Json(side_));
  processor.require(
      !processor.flag("do_center_crop", true) || crop == side_ || crop == Json{{"height", side_}, {"width", side_}},
      "crop_size", fmt::format("{} a side, as the image encoder takes", side_));
}

Tensor ImageEncoder::pixels_of(const Picture& image, Device& device) const {
  const int64_t shortest = std::min(image.height, image.width);
  const auto length = [&](int64_t own) { return center_crops_ ? std::min(side_ * own / shortest, 64 * side_) : side_; };
  const Picture fitted = resize(image, length(image.height), length(image.width), Resampling::bicubic);
  const int64_t corner = ((fitted.height - side_) / 2 * fitted.width) + ((fitted.width - side_) / 2);
  std::vector<float> values;
  for (int64_t channel = 0; channel < 3; ++channel) {
    for (int64_t at = 0; at < side_ * side_; ++at) {
      const float value = fitted.pixels[((corner + (at / side_ * fitted.width) + (at % side_)) * 3) + channel];
      values.push_back(((value / 255) - mean_[channel]) / deviation_[channel]);
    }
  }
  return Tensor::from_host(values, {1, 3, 1, side_, side_}, device);
}

Tensor ImageEncoder::operator()(const Picture& image, const EncodeContext& context) const {
  const nn::Parameters tower = nn::Parameters(*weights_, context.placement) / "vision_model";
  const auto embeddings = encoder_layer(context, tower, [&] { return PatchEmbeddings(tower_, tower, side_, patch_); });
  Tensor x = (*embeddings)(cast(nn::patchify(pixels_of(image, tower.device()), patch_), tower.dtype()));
  for (int64_t index = 0; index < layers(); ++index) {
    x = (*Layer::of(tower_, tower, index, context))(x, {});
    context.on_layer();
  }
  const std::string last_layer = fmt::format("vision_model.encoder.layers.{}.", layers());
  weights_->require_all_taken(std::array<std::string_view, 4>{
      last_layer, "vision_model.post_layernorm.", "vision_model.embeddings.position_ids", "visual_projection."});
  return x;
}

}  // namespace upslope::clip

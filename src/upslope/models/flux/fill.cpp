#include "upslope/models/flux/fill.h"

#include "upslope/models/flux/text_to_image.h"
#include "upslope/models/pixels.h"
#include "upslope/nn/patches.h"

namespace upslope::flux {
namespace {

/// Returns the picture with mid-grey wherever the mask is 1. Both must outlive the result.
Frames masked(Frames picture, std::span<const float> mask) {
  picture.frame = [whole = picture.frame, mask](int64_t index) {
    std::vector<float> values = whole(index);
    const size_t channels = values.size() / mask.size();
    for (size_t i = 0; i < values.size(); ++i) values[i] *= 1 - mask[i / channels];
    return values;
  };
  return picture;
}

/// Returns [1, scale * scale, 1, height / scale, width / scale]: each latent's pixels become its channels.
Tensor pixel_unshuffle(std::span<const float> mask, ImageSize size, int64_t scale, Device& device) {
  const Tensor pixels = Tensor::from_host(mask, {1, 1, 1, size.height, size.width}, device);
  return contiguous(nn::patchify(pixels, scale).transpose(1, 2))
      .reshape({1, scale * scale, 1, size.height / scale, size.width / scale});
}

class Fill final : public Flux {
 public:
  explicit Fill(const ModelFiles& files) : Flux(files, /*takes_mask=*/true) {}

  std::vector<InputSpec> own_inputs() const override {
    return {{.name = "image", .is_required = true}, {.name = "mask", .is_required = true}};
  }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{
        .size = ImageToImage::Size::of_model, .inpainting_strength = 1, .mask = ImageToImage::Mask::condition};
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    Conditioning encoded = Model::encode_inputs(inputs, settings, context);
    const ImageSize size{settings.height, settings.width};
    const std::vector<float> mask = binary_mask(inputs.at("mask")[0], size);
    const Posterior kept = encode(masked(frames_of(inputs.at("image"), size, vae().channels()), mask), context);
    encoded["masked_mean"] = kept.mean;
    encoded["masked_deviation"] = kept.deviation;
    encoded["mask"] = pixel_unshuffle(mask, size, vae().spatial_scale(), *context.placement.device);
    return encoded;
  }

  // The masked picture is sampled last, after the whole picture and the noise.
  InitLatents init_latents(const Conditioning& encoded, const Settings& settings, Draws& draws) const override {
    InitLatents init = Model::init_latents(encoded, settings, draws);
    const Tensor kept = draws.sample({encoded.at("masked_mean"), encoded.at("masked_deviation")});
    init.conditioning[masked_key] = concatenate(std::array{kept, encoded.at("mask")}, 1);
    return init;
  }

  TrainingInfo training_info() const override {
    TrainingInfo info = Flux::training_info();
    const int64_t channels = vae().latent_channels() + (vae().spatial_scale() * vae().spatial_scale());
    info.control = {"mask", {{masked_key, {channels, 1, -1, -1}}}};
    return info;
  }

  Inputs inputs_of(std::span<const Picture> frames) const override { return {{"image", {frames[0]}}}; }

  Conditioning encode_training_inputs(const Inputs& inputs, const Settings& settings,
                                      const EncodeContext& context) const override {
    const Conditioning encoded = encode_inputs(inputs, settings, context);
    return {{masked_key, concatenate(std::array{encoded.at("masked_mean"), encoded.at("mask")}, 1)}};
  }

 private:
  Settings default_settings() const override { return defaults_with(50, 30); }
  void adapt_defaults(Settings& /*settings*/, const Inputs& /*inputs*/, const Arguments& /*given*/) const override {}
};

}  // namespace

std::unique_ptr<Model> open_fill(const ModelFiles& files) { return std::make_unique<Fill>(files); }

}  // namespace upslope::flux

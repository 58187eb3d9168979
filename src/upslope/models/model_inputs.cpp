// The part of Model that deals with a job's pictures and clips: which it takes, the size that they give, and the start
// of image-to-image and inpainting.

#include "upslope/models/model_inputs.h"

#include <algorithm>

#include "upslope/models/pixels.h"

namespace upslope {
namespace {

Tensor latent_mask(const Picture& picture, ImageSize size, const Geometry& geometry, ImageToImage::Mask kind,
                   Device& device) {
  const ImageSize latents{size.height / geometry.spatial_scale, size.width / geometry.spatial_scale};
  std::vector<float> mask = binary_mask(picture, size);
  if (kind == ImageToImage::Mask::bilinear) {
    const ImageSize tokens{latents.height / geometry.patch, latents.width / geometry.patch};
    mask = interpolate_bilinear(mask, size, tokens);
    size = tokens;
  }
  return Tensor::from_host(interpolate_nearest(mask, size, latents), {1, 1, 1, latents.height, latents.width}, device);
}

/// Whether a model would make this size itself: whole tokens, and from 3/4 to 4/3 of its default area.
bool is_usual_size(ImageSize size, int64_t area, int64_t multiple) {
  const int64_t own = size.height * size.width;
  return size == size.rounded_down(multiple) && 4 * own >= 3 * area && 3 * own <= 4 * area;
}

}  // namespace

bool encodes_inputs(const Model& model, const Inputs& inputs) {
  return !inputs.empty() || std::ranges::count(model.own_inputs(), "video", &InputSpec::name) > 0;
}

std::vector<InputSpec> Model::inputs() const {
  std::vector<InputSpec> all = own_inputs();
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(all, name, &InputSpec::name) == 0) all.push_back({name});
  };
  if (!image_to_image()) return all;
  add(start_input());
  if (!makes_video()) add("mask");
  return all;
}

Inputs Model::blank_inputs(const Settings& settings) const {
  Inputs blank;
  for (const InputSpec& input : own_inputs()) {
    if (!input.is_required && !input.is_usual) continue;
    const uint8_t value = input.name == "mask" ? 255 : 0;
    blank[input.name].assign(
        is_clip(input.name) ? settings.num_frames : 1,
        {settings.height, settings.width, std::vector<uint8_t>(settings.height * settings.width * 3, value)});
  }
  return blank;
}

Inputs Model::prompt_inputs(const Inputs& inputs) const {
  Inputs seen;
  for (const InputSpec& input : own_inputs()) {
    if (input.is_in_prompt && inputs.contains(input.name)) seen[input.name] = inputs.at(input.name);
  }
  return seen;
}

ImageSize Model::size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const {
  const int64_t multiple = geometry().spatial_scale * geometry().patch;
  const auto shaped_like = [&](const Picture& picture) {
    return given.keeping_aspect_ratio(ImageSize::of(picture), settings.height * settings.width, multiple);
  };
  if (const auto rules = image_to_image(); rules && settings.strength) {
    const Picture& start = inputs.at(start_input())[0];
    if (rules->size == ImageToImage::Size::of_model) return {settings.height, settings.width};
    // A picture of a usual size, such as an earlier result, is not resampled for a small change in area.
    const bool has_own_size = rules->size == ImageToImage::Size::of_picture ||
                              is_usual_size(ImageSize::of(start), settings.height * settings.width, multiple);
    const ImageSize own = ImageSize::of(start).rounded_down(multiple);
    return has_own_size && given.or_else(own) == own ? own : shaped_like(start);
  }
  for (const InputSpec& input : own_inputs()) {
    if (inputs.contains(input.name)) return shaped_like(inputs.at(input.name)[0]);
  }
  return {settings.height, settings.width};
}

Posterior Model::encode(Frames frames, const EncodeContext& context) const {
  if (context.is_dry_run) {
    frames.frame = [count = frames.height * frames.width * vae().channels()](int64_t /*index*/) {
      return std::vector<float>(count);
    };
  }
  // The strips were planned for the result's rows, and a reference picture may have fewer.
  EncodeContext own = context;
  own.strips = std::clamp<int64_t>(frames.height / vae().spatial_scale() / 2, 1, context.strips);
  return vae().encode(frames, own);
}

Posterior Model::encode(std::span<const Picture> frames, ImageSize size, const EncodeContext& context) const {
  return encode(frames_of(frames, size, vae().channels()), context);
}

Conditioning Model::encode_inputs(const Inputs& inputs, const Settings& settings, const EncodeContext& context) const {
  const auto rules = image_to_image();
  if (!rules || !settings.strength || !inputs.contains(start_input())) return {};
  const ImageSize size{settings.height, settings.width};
  const Posterior start = encode(std::span(inputs.at(start_input())).first(settings.num_frames), size, context);
  Conditioning encoded{{start_mean_key, start.mean}};
  if (rules->samples_posterior) encoded[start_deviation_key] = start.deviation;
  if (inputs.contains("mask") && rules->mask != ImageToImage::Mask::condition) {
    encoded[start_mask_key] = latent_mask(inputs.at("mask")[0], size, geometry(), rules->mask, start.mean.device());
  }
  return encoded;
}

InitLatents Model::init_latents(const Conditioning& encoded, const Settings& settings, Draws& draws) const {
  const LatentSpecs specs = latents(settings);
  const auto rules = image_to_image();
  if (!rules || !encoded.contains(start_mean_key)) return {.noise = draw_noise(specs, draws)};
  const Tensor& mean = encoded.at(start_mean_key);
  InitLatents init;
  init.clean[specs[0].name] = rules->samples_posterior ? draws.sample({mean, encoded.at(start_deviation_key)}) : mean;
  init.noise = draw_noise(specs, draws);
  if (!encoded.contains(start_mask_key)) return init;
  init.mask[specs[0].name] = encoded.at(start_mask_key);
  if (rules->discards_a_draw) draws.normal(mean.shape());
  return init;
}

Latents Model::draw_noise(const LatentSpecs& specs, Draws& draws) const {
  Latents noise;
  for (const LatentSpec& spec : specs) noise[spec.name] = draws.normal(spec.shape);
  return noise;
}

}  // namespace upslope

#include "upslope/models/encoders/qwen/image_processor.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/models/encoders/qwen/torchvision_resize.h"

namespace upslope::qwen {
namespace {

Config published_processor(const VisionConfig& tower) {
  Json json{{"patch_size", tower.patch},
            {"temporal_patch_size", tower.temporal_patch},
            {"merge_size", tower.merge},
            {"min_pixels", tower.is_qwen3 ? 65'536 : 3'136},
            {"max_pixels", tower.is_qwen3 ? 16'777'216 : 12'845'056}};
  if (tower.is_qwen3) json["image_mean"] = json["image_std"] = {0.5, 0.5, 0.5};
  return {json, "the published image processor"};
}

std::vector<float> per_channel(const Config& config, const char* key, const std::vector<float>& otherwise) {
  const bool is_shared = config.has(key) && config.json()[key].is_number();
  std::vector<float> values =
      is_shared ? std::vector(3, config.json()[key].get<float>()) : config.numbers(key, otherwise);
  config.require(values.size() == 3, key, "three numbers");
  return values;
}

}  // namespace

ImageProcessor::ImageProcessor(const Config& processor, const VisionConfig& tower)
    : patch_(tower.patch), frames_(tower.temporal_patch), token_side_(tower.patch * tower.merge) {
  const Config config = processor.json().empty() ? published_processor(tower) : processor;
  constexpr std::string_view source = "as the text encoder's vision_config has it";
  config.require_equal("patch_size", config.size("patch_size", 14), patch_, source);
  config.require_equal("temporal_patch_size", config.size("temporal_patch_size", 2), frames_, source);
  config.require_equal("merge_size", config.size("merge_size", 2), tower.merge, source);
  config.require_one_of("resample", {"3"});

  resizes_ = config.flag("do_resize", true);
  const Config size = nested_config(config, "size");
  min_pixels_ = config.positive("min_pixels", size.positive("shortest_edge", 56 * 56));
  max_pixels_ = config.positive("max_pixels", size.positive("longest_edge", 28 * 28 * 1280));
  config.require(min_pixels_ <= 1 << 26, "min_pixels", "at most 8192 x 8192");

  const double scale = config.flag("do_rescale", true) ? config.positive("rescale_factor", 1.0 / 255) : 1;
  const bool normalises = config.flag("do_normalize", true);
  const std::vector<float> mean = per_channel(config, "image_mean", {0.48145466F, 0.4578275F, 0.40821073F});
  const std::vector<float> deviation = per_channel(config, "image_std", {0.26862954F, 0.26130258F, 0.27577711F});
  for (size_t channel = 0; channel < 3; ++channel) {
    mean_[channel] = static_cast<float>((normalises ? mean[channel] : 0) / scale);
    deviation_[channel] = static_cast<float>((normalises ? deviation[channel] : 1) / scale);
  }
}

Picture ImageProcessor::fit(const Picture& picture) const {
  if (!resizes_) {
    require_input(picture.height % token_side_ == 0 && picture.width % token_side_ == 0,
                  "a picture is {}x{}, but the image processor has do_resize off, so its sides must be multiples of {}",
                  picture.width, picture.height, token_side_);
    return picture;
  }
  require_input(std::max(picture.height, picture.width) <= 200 * std::min(picture.height, picture.width),
                "a picture is {}x{}, but the text encoder takes none that is over 200 times as long as wide. Crop it",
                picture.width, picture.height);
  const auto height = static_cast<double>(picture.height);
  const auto width = static_cast<double>(picture.width);
  const auto side = static_cast<double>(token_side_);
  // A tie rounds to even, as in Python.
  const double rounded_area = std::nearbyint(height / side) * std::nearbyint(width / side) * side * side;
  const auto tokens_along = [&](double length) {
    if (rounded_area > max_pixels_)
      return std::max(std::floor(length / std::sqrt(height * width / max_pixels_) / side), 1.0);
    if (rounded_area < min_pixels_) return std::ceil(length * std::sqrt(min_pixels_ / (height * width)) / side);
    return std::nearbyint(length / side);
  };
  return resize_as_torchvision(picture, std::llround(tokens_along(height) * side),
                               std::llround(tokens_along(width) * side));
}

Tensor ImageProcessor::pixels_of(const Picture& fitted, std::span<const Position> patches, Device& device) const {
  const int64_t length = 3 * frames_ * patch_ * patch_;
  std::vector<float> values;
  values.reserve(patches.size() * length);
  for (const auto& [time, row, column] : patches) {
    const uint8_t* corner = &fitted.pixels[((row * fitted.width) + column) * patch_ * 3];
    for (int64_t plane = 0; plane < 3 * frames_; ++plane) {
      const int64_t channel = plane / frames_;  // A still picture fills every frame of a patch.
      for (int64_t at = 0; at < patch_ * patch_; ++at) {
        const int64_t pixel = (at / patch_ * fitted.width) + (at % patch_);
        const float value = corner[(pixel * 3) + channel];
        values.push_back((value - mean_[channel]) / deviation_[channel]);
      }
    }
  }
  return Tensor::from_host(values, {1, std::ssize(patches), length}, device);
}

}  // namespace upslope::qwen

#pragma once

#include "upslope/models/schedule.h"

namespace upslope {

/// How a model starts from a picture or a clip, when a job has a strength. These are the points in which diffusers'
/// image-to-image, inpainting and video-to-video pipelines differ.
struct ImageToImage {
  enum class Size : uint8_t {
    aspect_ratio,  // The result has the picture's aspect ratio and the model's default area.
    of_picture,    // The result has the picture's size, rounded down.
    of_model,      // The picture is stretched to the model's default size.
  };
  enum class Mask : uint8_t {
    nearest,    // Each latent is kept or repainted, as the first of its pixels is.
    bilinear,   // Each token is blended by the mask's value at its centre.
    condition,  // Nothing is blended, since the transformer itself takes the mask.
  };

  Size size = Size::aspect_ratio;
  bool samples_posterior = true;  // The picture's latents are drawn before the noise. Otherwise they are the mode.
  Schedule::Rounding rounding = Schedule::Rounding::up;

  // Only a model of pictures inpaints.

  double inpainting_strength = 0.6;  // This is the strength of a job that gives only a mask.
  Mask mask = Mask::nearest;
  /// After the noise, the pipeline samples the masked picture's latents, and never uses them. Only the draw is kept.
  bool discards_a_draw = false;
};

/// The keys under which Model::encode_inputs gives the start's posterior, and the mask [1, 1, 1, height, width] of its
/// latents.
inline constexpr const char* start_mean_key = "start_mean";
inline constexpr const char* start_deviation_key = "start_deviation";
inline constexpr const char* start_mask_key = "start_mask";

}  // namespace upslope

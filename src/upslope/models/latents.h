#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "upslope/models/conditioning.h"
#include "upslope/parallel/sequence.h"

namespace upslope {

/// A tensor that a job denoises. Most models have one, and a model of video with sound has two.
struct LatentSpec {
  std::string name;  // The latents' segment of the transformer's sequence has the same name.
  Shape shape;       // The axes are [1, channels, frames, height, width].
  int64_t patch;     // One token covers patch x patch latents.
  /// If this is set, the tokens from this frame on are in tile order, which sparse attention needs: any block of
  /// consecutive tokens is a compact piece of the video. Other tokens are in row-major order.
  std::optional<int64_t> first_tiled_frame{};

  /// Returns the number of tokens along the frames, the height and the width.
  Shape grid() const { return {shape[2], shape[3] / patch, shape[4] / patch}; }
  Segment segment() const { return {name, grid().count(), shape[1] * patch * patch}; }

  /// Puts x [1, tokens, width] from row-major order into this spec's, and back.
  Tensor in_token_order(const Tensor& x) const;
  Tensor in_row_major_order(const Tensor& x) const;
};
using LatentSpecs = std::vector<LatentSpec>;

/// fp32 tensors by the names of their specs: either whole, or as patches [1, tokens, patch_dim].
using Latents = std::map<std::string, Tensor>;

/// What one prompt's denoising starts from.
struct InitLatents {
  Latents noise{};  // There is whole noise for each spec.
  /// Whole latents with no noise, for image-to-image and inpainting. If the job has a strength, they are noised to the
  /// schedule's first sigma. A tensor that has no entry here starts as pure noise.
  Latents clean{};
  /// The inpainting mask is 1 where the latents are denoised, and 0 where `clean` is kept. Each tensor broadcasts to
  /// its latents' shape.
  Latents mask{};
  /// Conditioning that depends on the prompt's random draws. bind() sees it beside the encoders'.
  Conditioning conditioning{};
};

}  // namespace upslope

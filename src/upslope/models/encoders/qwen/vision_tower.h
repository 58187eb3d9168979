#pragma once

#include "upslope/models/conditioning.h"
#include "upslope/models/encoders/qwen/image_processor.h"

namespace upslope::qwen {

/// A picture as the language model takes it: a grid of tokens in row-major order.
struct PictureTokens {
  int32_t token;  // the one that marks its place in a text
  int64_t rows;
  int64_t columns;
  Tensor embeddings{};              // [1, rows * columns, width]
  std::vector<Tensor> deepstack{};  // Entry i has the same shape, and is added to the output of layer i.
};

/// Passes the pictures through the vision tower.
std::vector<PictureTokens> encode_pictures(const VisionConfig& config, const ImageProcessor& processor,
                                           const nn::Parameters& tower, std::span<const Picture> pictures,
                                           const EncodeContext& context);

}  // namespace upslope::qwen

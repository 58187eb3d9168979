#pragma once

#include <functional>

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

/// Passes the pictures through the vision tower, whose layers are on the device one at a time.
std::vector<PictureTokens> encode_pictures(const VisionConfig& config, const ImageProcessor& processor,
                                           const nn::Parameters& tower, std::span<const Picture> pictures,
                                           const std::function<void()>& on_layer);

}  // namespace upslope::qwen

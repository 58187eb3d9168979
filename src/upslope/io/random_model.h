#pragma once

#include <string_view>

#include "upslope/io/model_files.h"

namespace upslope {

struct RandomModelOptions {
  std::optional<int64_t> layers{};      // the most blocks that any network may have
  bool is_blank = false;                // gives all-zero weights, for dry runs, which read none
  Encoding encoding = Encoding::plain;  // how the transformer's matrices are stored, as RandomWeights takes it
};

/// Makes a model with random weights, whose tokenizers make one token of each byte, or for Qwen of each word.
/// `configs` is a JSON object that holds each component's config under its name, and perhaps model_index.json under
/// "index".
std::shared_ptr<const ModelFiles> random_model(std::string name, std::string_view configs,
                                               const RandomModelOptions& options);

}  // namespace upslope

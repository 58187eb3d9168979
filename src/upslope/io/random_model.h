#pragma once

#include <string_view>

#include "upslope/io/model_files.h"

namespace upslope {

/// A model with random weights, whose tokenizers make a token of each byte. `configs` is a JSON object that holds
/// each part's config under its name, and perhaps model_index.json under "index". `layers` cuts every stack of blocks.
std::shared_ptr<const ModelFiles> random_model(std::string name, std::string_view configs,
                                               std::optional<int64_t> layers = {});

}  // namespace upslope

#pragma once

#include <filesystem>

#include "upslope/io/layouts/component_weights.h"

namespace upslope::qwen {

/// llama.cpp keeps a vision tower in a file of its own. If the language model that was read from `path` has no tower,
/// this adds that of the mmproj file beside it, provided that its name and its width are the model's.
void add_mmproj(ComponentWeights& weights, const std::filesystem::path& path);

}  // namespace upslope::qwen

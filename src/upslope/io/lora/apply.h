#pragma once

#include <optional>

#include "upslope/io/layouts/part.h"
#include "upslope/io/model_files.h"

namespace upslope {

/// Adds a LoRA's updates to the weights that they fit, and gives a warning of the keys that fit none. An InputError
/// where nothing fits.
std::optional<std::string> apply_lora(const ModelRequest::Lora& lora, Parts& parts);

}  // namespace upslope

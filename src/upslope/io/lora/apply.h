#pragma once

#include <optional>

#include "upslope/io/layouts/component.h"
#include "upslope/io/model_files.h"

namespace upslope {

/// Adds a LoRA's updates to the components' weights. Updates for a component that the model lacks are skipped, and a
/// warning about them is returned. Throws an InputError if any other key fits nothing, or if every key was skipped.
/// `family` is the position of the model's family. The LoRA must have its contents.
std::optional<std::string> apply_lora(const ModelRequest::Lora& lora, const KnownFamilies& families, size_t family,
                                      Components& components);

}  // namespace upslope

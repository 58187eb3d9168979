#pragma once

#include <filesystem>
#include <optional>

#include "upslope/io/formats/stored_tensor.h"

namespace upslope {

/// What a LoRA adds to one tensor: scale * up * down, or scale * up.
struct LoraUpdate {
  std::vector<std::string> parts;  // that it may be for
  std::vector<std::string> names;  // that the tensor may have, in some layout, perhaps with underscores for dots
  float scale;
  StoredTensor up;
  std::optional<StoredTensor> down;
  std::vector<std::string> keys;  // in the file
};

struct LoraFile {
  std::vector<LoraUpdate> updates;
  std::vector<std::string> keys;  // all of them, those of no known dialect too
};

LoraFile read_lora(const std::filesystem::path& path);

}  // namespace upslope

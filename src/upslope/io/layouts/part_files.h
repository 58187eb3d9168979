#pragma once

#include <filesystem>

#include "upslope/io/layouts/layout.h"

namespace upslope {

/// The tensors in one part's folder: a single file, or the shards that an index names. `stem` starts their names.
StoredTensors read_part_folder(const std::filesystem::path& folder, const std::string& stem);

/// Of a part's files in diffusers' layout: "model" or "diffusion_pytorch_model".
std::string stem_of(const std::string& part);

/// Where a part's folder or index may have a config.json of its own. Empty for a single file.
std::filesystem::path own_folder_of(const std::filesystem::path& path);

/// The files that hold `part` at `path`, which is a folder, an index or a file: an index comes before its shards.
std::vector<std::filesystem::path> weight_files(const std::filesystem::path& path, const std::string& part);

/// The weights that a flag names for `part`: a folder, an index, or a file that may hold other parts too. An InputError
/// says what it seems to be where that is not `wanted`.
PartWeights read_part(const std::filesystem::path& path, const std::string& part, PartKind wanted);

}  // namespace upslope

#pragma once

#include <filesystem>

#include "upslope/io/config.h"
#include "upslope/io/layouts/layout.h"

namespace upslope {

/// One part of a model, opened.
struct Part {
  PartKind kind;
  PartWeights weights;
  Config config;
};

using Parts = std::map<std::string, Part>;

/// The part `name` of a diffusers `folder`, with its config as it stands.
Part open_own_part(const std::filesystem::path& folder, const std::string& name);

/// The weights at `path` as the part `name` of the model in `folder`, with a config that fits them.
Part open_other_part(const std::filesystem::path& folder, const Config& index, const std::string& name,
                     const std::filesystem::path& path);

}  // namespace upslope

#pragma once

#include <filesystem>
#include <span>

#include "upslope/io/config.h"
#include "upslope/io/layouts/layout.h"

namespace upslope {

/// One part of a model, opened.
struct Part {
  PartKind kind;
  PartWeights weights;
  Config config;
  Names leftovers{};  // tensors that were left out, and that the user should hear of
};

/// A part that a family of models has.
struct PartSlot {
  std::string_view family;  // how the pipeline's class starts
  std::string_view part;
  PartKind kind;
  const char* config = "{}";  // what shapes cannot tell, for a folder with no config of this part
};

/// Of every family.
std::span<const PartSlot> part_slots();

using Parts = std::map<std::string, Part>;

/// The part `name` of a diffusers `folder`, with its config as it stands.
Part open_own_part(const std::filesystem::path& folder, const std::string& name);

/// The weights at `path` as the part `name` of the model in `folder`, which may be empty, with a config that fits them.
Part open_other_part(const std::filesystem::path& folder, const Config& index, const std::string& name,
                     const std::filesystem::path& path);

}  // namespace upslope

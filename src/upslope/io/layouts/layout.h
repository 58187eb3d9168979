#pragma once

#include "upslope/io/layouts/names.h"
#include "upslope/io/layouts/part_weights.h"

namespace upslope {

enum class PartKind : uint8_t {
  unknown,
  wan_transformer,
  flux_transformer,
  sd3_transformer,
  wan_vae,
  image_vae,
  t5,
  clip_text,
  clip_vision,
};

/// As a message words it: "a Wan VAE".
std::string_view format_as(PartKind kind);

/// What tensors of these names are. A whole CLIP is two kinds at once, and `wanted` then decides.
PartKind kind_of(const Names& names, PartKind wanted = PartKind::unknown);

/// What stands before these names' first part of that `kind`, such as "module.". Empty where there is none.
std::string prefix_of(const Names& names, PartKind kind);

/// One part's tensors under diffusers' names, less known leftovers. Those that no table knows keep their names.
PartWeights in_diffusers_names(const StoredTensors& tensors, PartKind wanted = PartKind::unknown);

/// The table of every layout of `kind`, for a model that has these `names`.
std::vector<NameRules> tables_of(PartKind kind, const Names& names);

}  // namespace upslope

#pragma once

// Writes the tiny models in other layouts, by the recipes from tests/reference/make_layouts.py.

#include <map>

#include "support/files.h"
#include "upslope/models/registry.h"

namespace upslope::test {

struct Array {
  Shape shape;
  std::vector<float> values;
};

using Arrays = std::map<std::string, Array>;

/// A weight's shape and values, as nn::load reads them.
Array array_of(const Weight& weight);

/// Every weight of one component of a tiny model.
Arrays arrays_of(const std::string& model, const std::string& component);

/// Converts diffusers' weights to another checkpoint layout. `layout` is a key of layouts.json.
Arrays in_layout(const std::string& layout, const Arrays& arrays);
Arrays prefixed(const std::string& prefix, const Arrays& arrays);
/// Every component of a tiny SD3 model, as Stability puts them in one file.
Arrays as_stability_file(const std::string& model);

enum class Packing : uint8_t { none, fp8, q8_0, int8_convrot };

/// Writes the weights in fp32. Packing::fp8 stores the matrices in fp8, with a scale for each row.
/// Packing::int8_convrot stores those whose rows are a multiple of 16 as ComfyUI does, in the largest groups that fit.
fs::path write_safetensors(const fs::path& path, const Arrays& arrays, Packing packing = Packing::none);
/// Writes the weights in fp32. Packing::q8_0 stores as Q8_0 the matrices whose rows are whole blocks.
fs::path write_gguf(const fs::path& path, const Arrays& arrays, Packing packing = Packing::none);

/// Lays a tiny Wan model out in `folder` as Wan publishes them.
void write_wan_folder(const fs::path& folder, const std::string& model);

/// Loads from one component of `files` the weights that `like` names. Throws where the component holds any others.
Arrays taken_like(const ModelFiles& files, const std::string& component, const Arrays& like);

/// Whether each array is within `bound` of the one with its name in `exact`.
testing::AssertionResult are_alike(const Arrays& arrays, const Arrays& exact, double bound = 0);

}  // namespace upslope::test

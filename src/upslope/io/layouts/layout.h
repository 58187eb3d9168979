#pragma once

// Recognises the layout of a checkpoint's weights, and converts their names to diffusers'.

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope {

/// The first of the architecture's layouts whose marker is among `names`, or null.
const WeightLayout* find_layout(const Names& names, const Architecture& architecture);

/// The first architecture of any family that has weights with these names, or null.
const Architecture* detect_architecture(const Names& names, const KnownFamilies& families);

/// The shortest prefix, such as "module.", behind which `names` have this architecture. Empty if there is none.
std::string wrapper_prefix(const Names& names, const Architecture& architecture);

/// Returns the rows of each of the `count` layers in a fused matrix that has `width` inputs. Two layers are a SwiGLU's,
/// and have half each. Of more, each has `width` rows except the last, which has the rest. Empty if that cannot be.
std::vector<int64_t> rows_of_parts(int64_t rows, int64_t width, int64_t count);

/// Converts one component's tensors to diffusers' names, and drops those that the rules drop. A tensor keeps its name
/// if no rule applies to it, or if `architecture` is null.
ComponentWeights in_diffusers_names(const StoredTensors& tensors, const Architecture* architecture);

/// An empty table, which stands for diffusers' names, and then the rules of each layout of `architecture`, if it is not
/// null, for a model that has these `names`.
std::vector<RenameRules> rules_of_all_layouts(const Architecture* architecture, const Names& names);

/// `given`, with the keys that the weights' shapes determine set from them. Messages call the weights `file`.
/// `stored` names all the tensors that the file has for the component.
Config infer_config(const Config& given, const Architecture* architecture, const ComponentWeights& weights,
                    const std::string& file, Names stored);

}  // namespace upslope

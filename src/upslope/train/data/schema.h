#pragma once

// The columns of a preprocessed dataset. For a text-to-video model they are FastVideo's.

#include "upslope/models/model.h"
#include "upslope/train/data/table.h"

namespace upslope::train {

/// Returns the shapes of a row's conditioning.
TrainingInfo::Shapes conditioning_shapes(const Model& model, bool is_pair);

/// The tensors of a row, in order: each of the model's latents, and then its conditioning. A tensor NAME has the
/// columns NAME_bytes, NAME_shape and NAME_dtype, and is stored without its batch axis.
std::vector<std::string> tensor_names(const Model& model, bool is_pair);

/// A clip's id, its tensors, and then its file, its caption and its size.
std::vector<Column> schema_of(const Model& model, bool has_pairs);

/// A dataset of pairs has the result of control_input_of() under this key of its metadata.
inline constexpr const char* control_input_key = "upslope_control";

/// Returns the input that the second file of a pair is, or an empty string if the model takes no pairs.
std::string control_input_of(const Model& model);

/// Whether the model takes the second file of a pair in every job.
bool needs_pairs(const Model& model);

}  // namespace upslope::train

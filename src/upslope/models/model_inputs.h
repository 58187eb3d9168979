#pragma once

#include "upslope/models/model.h"

namespace upslope {

/// Whether a job calls Model::encode_inputs. One with no inputs does too if its model takes a control clip, since such
/// a model is then conditioned on a blank one.
bool encodes_inputs(const Model& model, const Inputs& inputs);

}  // namespace upslope

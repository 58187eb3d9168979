#pragma once

#include "upslope/models/transformer.h"
#include "upslope/models/z_image/config.h"
#include "upslope/nn/blocks.h"

namespace upslope::z_image {

/// Returns the model's own time, which runs from 0 at pure noise to 1 at the picture.
inline float time_at(float timestep) { return (1000 - timestep) / 1000; }

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader);

}  // namespace upslope::z_image

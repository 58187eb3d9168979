#pragma once

#include "upslope/models/decoder.h"
#include "upslope/models/vae/causal/config.h"
#include "upslope/nn/parameters.h"

namespace upslope::vae::causal {

std::unique_ptr<Decoder> load_decoder(const VaeConfig& config, WeightSource& weights, Placement placement);

}  // namespace upslope::vae::causal

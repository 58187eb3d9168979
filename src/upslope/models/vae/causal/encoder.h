#pragma once

#include "upslope/io/weight_source.h"
#include "upslope/models/vae/causal/config.h"
#include "upslope/models/vae/vae.h"

namespace upslope::vae::causal {

Posterior encode_clip(const VaeConfig& config, WeightSource& weights, const Frames& frames,
                      const EncodeContext& context);

}  // namespace upslope::vae::causal

#pragma once

#include "upslope/models/vae/config.h"
#include "upslope/models/vae/latent_norm.h"
#include "upslope/nn/parameters.h"

namespace upslope::vae {

std::unique_ptr<Decoder> load_decoder(const KlConfig& config, const nn::Parameters& vae, const LatentNorm& norm);

}  // namespace upslope::vae

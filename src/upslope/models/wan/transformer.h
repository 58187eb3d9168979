#pragma once

#include "upslope/models/transformer.h"
#include "upslope/models/wan/config.h"
#include "upslope/nn/blocks.h"

namespace upslope::wan {

/// Wan's diffusion transformer. Its conditioning is `text_embedding`, and with an image also `first_frame_latent` and
/// perhaps `clip_feature`. VACE has `control_latent`.
std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader);

}  // namespace upslope::wan

#pragma once

#include "upslope/models/krea2/config.h"
#include "upslope/models/transformer.h"
#include "upslope/nn/blocks.h"

namespace upslope::krea2 {

/// The key of the text encoder's hidden states [1, tokens, states * width] in the conditioning.
inline constexpr const char* hidden_states_key = "hidden_states";

/// The scheduler's timesteps run up to `train_timesteps`.
std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, int64_t train_timesteps,
                                                   const nn::Parameters& parameters, nn::BlockOffloader& offloader);

}  // namespace upslope::krea2

#pragma once

#include "upslope/models/model.h"

namespace upslope::flux {

/// Returns the options of all FLUX.1 models, and Kontext's own.
SettingsTable kontext_options();

/// FLUX.1 Kontext, which edits a picture: dev's transformer, with the picture's tokens after the noisy ones.
std::unique_ptr<Model> open_kontext(const ModelFiles& files);

}  // namespace upslope::flux

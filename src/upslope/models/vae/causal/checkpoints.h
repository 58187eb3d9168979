#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"
#include "upslope/models/vae/causal/config.h"

namespace upslope::vae::causal {

/// The layouts of one kind of this VAE: diffusers', and that of the original code, which ComfyUI's files have.
const Architecture& architecture(Kind kind);

}  // namespace upslope::vae::causal

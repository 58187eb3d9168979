#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::vae {

/// The layouts of AutoencoderKL: diffusers' and that of the original latent diffusion code.
const Architecture& architecture();
/// The same layouts of AutoencoderKLFlux2, whose decoder may be narrower than its encoder.
const Architecture& flux2_architecture();

/// The channels of each of a decoder's up blocks, from the one nearest the pixels to the one nearest the latents.
std::vector<int64_t> decoder_widths(const ConfigInference& config);

}  // namespace upslope::vae

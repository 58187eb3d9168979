#pragma once

// Each layout's names, and diffusers' for them. A table may depend on the `names` that a file has.

#include "upslope/io/layouts/names.h"

namespace upslope::tables {

Rules wan_transformer(const Names& names);
Rules wan_vae(const Names& names);
Rules wan_t5(const Names& names);
Rules wan_clip(const Names& names);

Rules bfl_flux(const Names& names);
Rules stability_sd3(const Names& names);
Rules latent_diffusion_vae(const Names& names);

Rules gguf_t5(const Names& names);

// These keep most names, and drop leftovers.
Rules diffusers_wan_transformer(const Names& names);
Rules transformers_t5(const Names& names);
Rules transformers_clip_text(const Names& names);
Rules transformers_clip_vision(const Names& names);

}  // namespace upslope::tables

#pragma once

// Each layout's names, and diffusers' for them. A table may depend on the `names` that a file has.

#include "upslope/io/layouts/names.h"

namespace upslope::tables {

NameRules wan_transformer(const Names& names);
NameRules wan_vae(const Names& names);
NameRules wan_t5(const Names& names);
NameRules wan_clip(const Names& names);

NameRules bfl_flux(const Names& names);
NameRules stability_sd3(const Names& names);
NameRules latent_diffusion_vae(const Names& names);

NameRules gguf_t5(const Names& names);

// These keep most names, and drop leftovers.
NameRules diffusers_wan_transformer(const Names& names);
NameRules transformers_t5(const Names& names);
NameRules transformers_clip_text(const Names& names);
NameRules transformers_clip_vision(const Names& names);

}  // namespace upslope::tables

#pragma once

#include <string_view>

#include "upslope/io/config.h"
#include "upslope/io/weight_source.h"
#include "upslope/models/vae/config.h"
#include "upslope/models/vae/vae.h"

namespace upslope::vae {

/// Opens diffusers' AutoencoderKL. The weights must outlive the result.
std::unique_ptr<Vae> open_kl(const Config& config, WeightSource& weights);
std::unique_ptr<Vae> open_kl(KlConfig config, WeightSource& weights);
/// Opens AutoencoderKLFlux2. Its latents are not folded into patches, but are normalised by their place in a 2x2 patch.
std::unique_ptr<Vae> open_kl_flux2(const Config& config, WeightSource& weights);

/// The sizes of the published VAEs, for random_model().
inline constexpr std::string_view real_config = R"({"latent_channels": 16, "block_out_channels": [128, 256, 512, 512],
  "layers_per_block": 2, "use_quant_conv": false, "use_post_quant_conv": false, "scaling_factor": 1})";
inline constexpr std::string_view flux2_real_config =
    R"({"latent_channels": 32, "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2})";

}  // namespace upslope::vae

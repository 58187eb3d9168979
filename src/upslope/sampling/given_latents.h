#pragma once

namespace upslope {

/// If a prompt's encoded inputs have this key, its denoising starts from that tensor as it is, in place of noise. The
/// tensor is in the layout of Model::to_stored.
inline constexpr const char* given_latents_key = "given_latents";

}  // namespace upslope

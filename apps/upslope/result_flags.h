#pragma once

#include "upslope/models/model.h"

namespace upslope::cli {

/// The flags of `generate` that say what to make and where to write it, except the shortcuts.
Flags result_flags();
Flag cfg_flag();

/// If the values have a --cfg, adds the model's own flag for it. --cfg is ComfyUI's scale on every family: the
/// velocity is uncond + cfg * (cond - uncond).
Arguments::Values with_cfg_applied(Arguments::Values values, const Model& model, Listener& listener);
/// In ComfyUI, guidance with no negative prompt steers away from the empty one. This follows with_cfg_applied().
void imply_negative_prompt(Arguments::Values& values);

}  // namespace upslope::cli

#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope::qwen {

/// The layouts of Qwen3, Qwen2.5-VL and Qwen3-VL: those of transformers' classes, which ComfyUI's files share, and
/// GGUF's. All become `model.*` for the language model, and `visual.*` for the vision tower.
const Architecture& architecture();

}  // namespace upslope::qwen

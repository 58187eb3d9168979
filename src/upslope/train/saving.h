#pragma once

// A run's files. Each appears whole or not at all. All ranks make these calls, and the first writes.

#include <filesystem>

#include "upslope/train/trainer.h"

namespace upslope::train {

/// Whole tensors under their names, so that any number of ranks can go on from it.
void save_checkpoint(Trainer& trainer, const std::filesystem::path& path);

/// An InputError where it is of another model, adapter, seed or data. The listener hears of other changes.
void load_checkpoint(Trainer& trainer, const std::filesystem::path& path, Listener& listener);

/// Under PEFT's names, as diffusers saves them. alpha / rank is folded in, since many readers look for no alpha.
void save_lora(Trainer& trainer, const std::filesystem::path& path);

/// As diffusers' save_pretrained does, in fp32.
void save_transformer(Trainer& trainer, const std::filesystem::path& folder);

}  // namespace upslope::train

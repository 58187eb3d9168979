#pragma once

// A run's files. Each appears whole or not at all. All ranks make these calls, and the first writes.

#include <filesystem>

#include "upslope/train/identity.h"

namespace upslope::train {

/// Whole tensors under their names, so that any number of ranks can go on from it.
void save_checkpoint(Trainer& trainer, const Identity& identity, const std::filesystem::path& path);

/// Its tensors alone: SavedRun has the rest.
void load_checkpoint(Trainer& trainer, const std::filesystem::path& path);

/// Under PEFT's names, as diffusers saves them. alpha / rank is folded in, since many readers look for no alpha.
void save_lora(Trainer& trainer, const std::filesystem::path& path);

inline constexpr const char* transformer_file_name = "diffusion_pytorch_model.safetensors";

/// As diffusers' save_pretrained does, in fp32.
void save_transformer(Trainer& trainer, const std::filesystem::path& folder);

enum class Likeness : uint8_t { absent, same, other_values, other };

/// How a LoRA's file or a transformer's folder compares with the one that `checkpoint` gives. One rank may call it
/// alone.
Likeness likeness_of_result(Trainer& trainer, const std::filesystem::path& result,
                            const std::filesystem::path& checkpoint);

}  // namespace upslope::train

#pragma once

// These functions write a run's files atomically. All ranks call them, and the first rank writes.

#include <filesystem>

#include "upslope/train/identity.h"

namespace upslope::train {

/// Saves unsharded tensors under their names, so that any number of ranks can resume from the checkpoint.
void save_checkpoint(Trainer& trainer, const Identity& identity, const std::filesystem::path& path);

/// Loads only the tensors. SavedRun reads the rest.
void load_checkpoint(Trainer& trainer, const std::filesystem::path& path);

/// One transformer's LoRA, or all of its weights.
struct ResultFile {
  std::filesystem::path path;
  size_t transformer = 0;
  bool is_for_comfyui = false;  // The file is a copy, under the names that ComfyUI knows.
};

/// Returns the flag of `generate` that takes the LoRA of one of `count` transformers. The file has the same name.
inline const char* lora_flag(size_t transformer, size_t count) {
  if (count == 1) return "lora";
  return transformer == 0 ? "lora_high_noise" : "lora_low_noise";
}

/// Returns the files of a run's result. With a `step`, they are the LoRAs that are kept from that step.
std::vector<ResultFile> result_files(const Trainer& trainer, const std::filesystem::path& folder,
                                     std::optional<int64_t> step = {});

/// Saves a LoRA under PEFT's names, as diffusers does. alpha / rank is folded in, since many readers ignore alpha.
/// Saves a whole transformer in fp32, as diffusers' save_pretrained does.
void save_result(Trainer& trainer, const Identity& identity, const ResultFile& file);

/// Whether the file is a LoRA that a run with this identity and seed has saved. One rank may call it alone.
bool is_lora_of(const Trainer& trainer, const Identity& identity, const std::filesystem::path& path);

enum class ResultMatch : uint8_t { absent, same, other_values, other };

/// Compares a file with the result that `checkpoint` would give. One rank may call it alone.
ResultMatch compare_result(Trainer& trainer, const ResultFile& file, const std::filesystem::path& checkpoint);

}  // namespace upslope::train

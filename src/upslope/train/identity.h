#pragma once

#include "upslope/train/trainer.h"

namespace upslope::train {

/// Digests of what a run must keep from its first step to its last. Files may move meanwhile.
struct Identity {
  std::string model;
  std::string data;
  std::string lora{};  // This digest covers the files and strengths of `--lora`. It is empty without that flag.
  /// If the LoRAs are merged into the base weights, a LoRA that is trained on those works only together with them.
  bool lora_is_merged = false;
};

/// Reads all of the transformers' weights, and the LoRAs.
Identity identity_of(const Trainer& trainer, std::span<const ModelRequest::Lora> loras);

/// Returns the identity as checkpoints of version 1 hold it: the model by its last bias, and the data by names,
/// captions and shapes.
Identity identity_in_version_1(const Trainer& trainer);

}  // namespace upslope::train

#pragma once

#include "upslope/train/trainer.h"

namespace upslope::train {

/// Digests of what a run must keep from its first step to its last. Files may move meanwhile.
struct Identity {
  std::string model;
  std::string data;
  std::string lora{};  // of the files and strengths that `--lora` gave; empty for none
  /// They are part of the base weights, so a LoRA that is trained on those needs them.
  bool lora_is_merged = false;
};

/// Reads all of the transformer's weights, and the LoRAs.
Identity identity_of(const Trainer& trainer, std::span<const ModelRequest::Lora> loras);

/// As checkpoints of version 1 hold it: a model is known by its last bias, and data by names, captions and shapes.
Identity identity_in_version_1(const Trainer& trainer);

}  // namespace upslope::train

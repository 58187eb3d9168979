#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "upslope/core/tensor.h"
#include "upslope/io/config.h"

namespace upslope {

/// How a model is fine-tuned, and what its datasets hold.
struct TrainingInfo {
  /// The shape of each tensor of conditioning, without the batch axis, and with -1 for any length. A dataset has the
  /// columns KEY_bytes, KEY_shape and KEY_dtype for each, so use FastVideo's names where it has one.
  using Shapes = std::map<std::string, Shape>;

  /// The second file of a pair, such as the picture before an edit.
  struct Control {
    std::string input;      // The file is given to the model as this input.
    Shapes conditioning{};  // Only the rows of pairs have these tensors.
  };

  Shapes conditioning;
  std::optional<Control> control{};
  /// By default, the layers whose names end in one of these get a LoRA.
  std::vector<std::string> lora_targets{"to_q", "to_k", "to_v", "to_out.0"};
  bool has_logit_normal_timesteps = false;
  double caption_dropout = 0;
  bool learns_from_stills = true;
  /// The transformer's config as diffusers stores it. Without one, only a LoRA can be trained.
  std::optional<Config> transformer{};
  /// If these are set, a dataset holds the first latents without normalisation, as FastVideo's do. The transformer sees
  /// (latents - mean) / deviation in each channel.
  std::vector<float> latents_mean{};
  std::vector<float> latents_deviation{};
  /// Renames a key of a LoRA, if ComfyUI does not know diffusers' names of this model's layers.
  std::string (*comfyui_name)(const std::string& name) = nullptr;
};

}  // namespace upslope

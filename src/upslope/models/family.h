#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"
#include "upslope/models/model.h"

namespace upslope {

/// All that must be known of a transformer to run it without the rest of its model.
struct TransformerSpec {
  int64_t in_channels;  // These are the latents' channels, and then those of any condition that is joined to them.
  int64_t out_channels;
  int64_t patch;
  int64_t heads;
  int64_t head_dim;
  int64_t depth;
  std::function<std::unique_ptr<TransformerModel>(const nn::Parameters&, nn::BlockOffloader&)> load;
  int64_t most_patches = 1024;
  bool makes_video = false;
  bool overflows_fp16 = false;
};

/// A model family's entry in the registry: all that must be known of it before one of its models is opened.
struct Family {
  std::string name;                    // --help and messages show this name.
  std::vector<std::string> pipelines;  // These are the values of `_class_name` in model_index.json.
  std::function<std::unique_ptr<Model>(const ModelFiles&)> open;
  /// Every input and option that any of its models takes, beside the shared ones. An option's help starts with the
  /// models that it is for, and a colon.
  std::vector<InputSpec> inputs{};
  SettingsTable options{};
  /// Configs for random_model(), by name. Those whose names start with "small" have odd sizes, and run quickly.
  std::vector<std::pair<std::string, std::string>> random{};
  /// How to read checkpoints that are not in diffusers' layout. A family that has no others leaves this out.
  CheckpointTables checkpoints{};
  /// Reads a transformer's config for a caller that has its own encoders and sampler. It needs `checkpoints`.
  TransformerSpec (*transformer_spec)(const Config& config) = nullptr;
};

}  // namespace upslope

#pragma once

#include "upslope/io/layouts/checkpoint_tables.h"
#include "upslope/models/model.h"

namespace upslope {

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
};

}  // namespace upslope

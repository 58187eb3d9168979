#pragma once

#include <filesystem>
#include <optional>

#include "upslope/io/config.h"
#include "upslope/io/formats/tensor_file.h"

namespace upslope {

/// Returns the adapter_config.json that belongs to a LoRA's file, or an empty path.
std::filesystem::path peft_config_beside(const std::filesystem::path& lora);

/// Finds the scale of layers that have no alpha tensor. It comes from a PEFT config, in the file's metadata or in the
/// adapter_config.json beside an adapter_model file, or else from a plain alpha in the metadata.
class PeftScales {
 public:
  PeftScales(const std::filesystem::path& path, const TensorFile& file);

  /// Returns the scale of the `layer` whose keys start with `prefix`, or 1 if nothing gives one. A `rank` of 0 means
  /// unknown.
  float scale(const std::string& prefix, const std::string& layer, int64_t rank) const;

 private:
  /// Returns the value of the first pattern under `key`, such as alpha_pattern, that matches the layer.
  double pattern_value(const std::string& key, const std::string& layer, double otherwise) const;

  Config config_;
  std::optional<double> plain_alpha_;
};

}  // namespace upslope

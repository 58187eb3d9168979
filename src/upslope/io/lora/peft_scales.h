#pragma once

#include <filesystem>
#include <optional>

#include "upslope/io/config.h"
#include "upslope/io/formats/tensor_file.h"

namespace upslope {

/// The alphas in a PEFT config: the one that diffusers puts in a file's metadata, or else the adapter_config.json
/// beside an adapter_model file.
class PeftScales {
 public:
  PeftScales(const std::filesystem::path& path, const TensorFile& file);

  /// Of the `layer` whose keys start with `prefix`. It is 1 where no config tells.
  float scale(const std::string& prefix, const std::string& layer, int64_t rank) const;

 private:
  std::optional<Config> config_;
};

}  // namespace upslope

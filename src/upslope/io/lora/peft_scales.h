#pragma once

#include <filesystem>
#include <optional>

#include "upslope/io/config.h"
#include "upslope/io/formats/tensor_file.h"

namespace upslope {

/// The alphas that are not tensors: those of a PEFT config, in a file's metadata or in the adapter_config.json beside
/// an adapter_model file, or else one that is a plain key of the metadata.
class PeftScales {
 public:
  PeftScales(const std::filesystem::path& path, const TensorFile& file);

  /// Of the `layer` whose keys start with `prefix`. It is 1 where nothing tells. A rank of 0 is not known.
  float scale(const std::string& prefix, const std::string& layer, int64_t rank) const;

 private:
  /// The value of the first of the patterns under `key` that matches.
  double patterned(const std::string& key, const std::string& layer, double otherwise) const;

  Config config_;
  std::optional<double> plain_alpha_;
};

}  // namespace upslope

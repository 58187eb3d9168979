#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <vector>

#include "upslope/io/safetensors.h"
#include "upslope/io/weight_source.h"

namespace upslope {

/// The weights in one part's folder: one safetensors file, or the shards that an index names.
class Checkpoint final : public WeightSource {
 public:
  /// `stem` starts the files' names: "model" or "diffusion_pytorch_model".
  Checkpoint(std::filesystem::path folder, const std::string& stem);

  bool has(const std::string& name) const override { return file_of_.contains(name); }
  Weight take(const std::string& name, const Shape& shape) override;
  void require_all_taken(std::span<const std::string_view> unneeded) const override;
  void require_finite() const override;

 private:
  void add_file(const std::filesystem::path& path);
  void add_shards(const std::filesystem::path& index);
  std::string config_path() const { return folder_ / "config.json"; }

  std::filesystem::path folder_;
  std::vector<Safetensors> files_;
  std::map<std::string, size_t> file_of_;
  std::set<std::string> taken_;
};

}  // namespace upslope

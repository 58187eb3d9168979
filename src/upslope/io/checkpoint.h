#pragma once

#include <filesystem>
#include <mutex>
#include <set>

#include "upslope/io/layouts/checkpoint_tables.h"
#include "upslope/io/weight_source.h"

namespace upslope {

/// One component's state dict as it is stored, with a record of which weights the model has taken.
class Checkpoint final : public WeightSource {
 public:
  /// Reads a component's folder, which holds one safetensors file or the shards that an index lists. `stem` starts the
  /// files' names: "model" or "diffusion_pytorch_model". Without an `architecture`, the weights keep their stored
  /// names.
  Checkpoint(const std::filesystem::path& folder, const std::string& stem, const Architecture* architecture = nullptr);
  /// `config` is the name that error messages give to the config that asks for the weights.
  Checkpoint(ComponentWeights weights, std::string config) : weights_(std::move(weights)), config_(std::move(config)) {}

  bool has(const std::string& name) const override { return weights_.contains(name); }
  bool has_lora() const override;
  Weight take(const std::string& name, const Shape& shape) override;
  void require_all_taken(std::span<const std::string_view> unneeded) const override;
  void require_finite() const override;

 private:
  std::set<std::string> taken() const;

  ComponentWeights weights_;
  std::string config_;
  mutable std::mutex mutex_;  // One job's dry run may take weights while another job runs.
  std::set<std::string> taken_;
};

}  // namespace upslope

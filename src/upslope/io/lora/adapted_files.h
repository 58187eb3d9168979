#pragma once

#include <span>

#include "upslope/io/layouts/component.h"
#include "upslope/io/model_files.h"

namespace upslope {

/// A model's files with LoRAs applied. All that with() makes from one of these share what it has read, so a tokenizer
/// or a header is read only once. They also return the same WeightSource for a component that their LoRAs leave alone.
/// Only one thread at a time may use them.
class AdaptedFiles final : public ModelFiles {
 public:
  /// Adds no LoRA yet.
  AdaptedFiles(std::shared_ptr<const ModelFiles> base, KnownFamilies families);

  /// Returns the base with these LoRAs, in place of any that this object adds.
  AdaptedFiles with(std::span<const ModelRequest::Lora> loras) const;
  /// Parses a LoRA, for ModelRequest::Lora::contents.
  std::shared_ptr<const LoraFile> read(const std::filesystem::path& lora) const;
  const std::vector<std::string>& lora_warnings() const { return lora_warnings_; }

  std::string name() const override;
  Config index() const override;
  bool has(const std::string& component) const override;
  Config config(const std::string& component) const override;
  std::shared_ptr<WeightSource> weights(const std::string& name) const override;
  Component component(const std::string& name) const override;
  Tokenizer tokenizer(const std::string& component) const override;
  std::vector<std::string> warnings() const override;
  std::vector<ModelSource> sources() const override;
  std::vector<std::filesystem::path> files() const override;

 private:
  struct Shared;

  explicit AdaptedFiles(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}

  std::shared_ptr<Shared> shared_;
  Components adapted_;  // This has only the components that the LoRAs change.
  std::vector<ModelSource> loras_;
  std::vector<std::string> lora_warnings_;
};

}  // namespace upslope

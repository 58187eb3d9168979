#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "upslope/io/config.h"
#include "upslope/io/text/tokenizer.h"
#include "upslope/io/weight_source.h"

namespace upslope {

struct Component;
struct KnownFamily;
struct LoraFile;

/// A file or folder that the user named.
struct ModelSource {
  std::string flag;            // the flag's name, without its dashes
  std::filesystem::path path;  // empty for `none`
  float strength = 1;          // a LoRA's strength
  std::string digest{};        // of a LoRA that has been parsed, whose file may have changed since
};

/// A model's components as diffusers would hold them, whatever layout they are stored in. Components are named as in
/// model_index.json.
class ModelFiles {
 public:
  virtual ~ModelFiles() = default;

  virtual std::string name() const = 0;
  /// Returns model_index.json.
  virtual Config index() const = 0;
  virtual bool has(const std::string& component) const = 0;
  /// Returns the config of a component with weights, of the scheduler or of the image processor. That of
  /// "processor" is its image processor's, and is empty if the model has none.
  virtual Config config(const std::string& component) const = 0;
  virtual std::shared_ptr<WeightSource> weights(const std::string& component) const = 0;
  /// Returns a component's weights in the form that LoRAs are applied to. Only stored models have that.
  virtual Component component(const std::string& name) const;
  /// In a model with a processor, "tokenizer" is the processor's.
  virtual Tokenizer tokenizer(const std::string& component) const = 0;
  /// Returns warnings for the user, such as that some of a LoRA's keys were skipped.
  virtual std::vector<std::string> warnings() const { return {}; }

  /// Lists the model's folder or file, then each component or tokenizer that a flag replaced, then each LoRA.
  virtual std::vector<ModelSource> sources() const { return {}; }
  /// Lists every file that the model itself is read from, in a fixed order. LoRAs and files that flags name are not
  /// included.
  virtual std::vector<std::filesystem::path> files() const { return {}; }
};

/// The components whose weights a flag of the same name replaces.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): seven short strings
inline const std::vector<std::string> replaceable_components{
    "transformer", "transformer_2", "vae", "text_encoder", "text_encoder_2", "text_encoder_3", "image_encoder"};

/// The tokenizers that a flag of the same name replaces, in the order of their text encoders.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): three short strings
inline const std::vector<std::string> replaceable_tokenizers{"tokenizer", "tokenizer_2", "tokenizer_3"};

struct ModelRequest {
  struct Lora {
    std::filesystem::path file;
    float strength = 1;
    std::string transformer{};  // which of two transformers the LoRA is for, or empty for both
    /// If this is set, `file` is not read, and only names the LoRA.
    std::shared_ptr<const LoraFile> contents{};
    std::string digest{};  // This is set together with `contents`.

    ModelSource source() const;
    bool operator==(const Lora&) const = default;
  };

  std::filesystem::path folder;                               // the model's folder, or its single file
  std::map<std::string, std::filesystem::path> components{};  // an empty path leaves the component out
  std::vector<Lora> loras{};
  std::map<std::string, std::filesystem::path> tokenizers{};
  /// This folder, in diffusers' layout, supplies whatever a single file and the flags lack.
  std::filesystem::path published{};
};

/// Opens a model, and checks the header of every file that the request names, but reads no weights. docs/checkpoints.md
/// describes the layouts.
std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request,
                                                   const std::vector<KnownFamily>& families);

}  // namespace upslope

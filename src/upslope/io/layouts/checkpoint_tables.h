#pragma once

// What a model family tells io/ about its checkpoints, so that any of them can be read as if it were in diffusers'
// layout. Every member that has a default is optional. A family that comes only in diffusers' layout declares nothing.

#include <filesystem>
#include <functional>
#include <map>
#include <optional>

#include "upslope/io/config.h"
#include "upslope/io/layouts/component_weights.h"
#include "upslope/io/layouts/names.h"

namespace upslope {

class ConfigInference;
class ModelFiles;
struct LoraUpdate;
struct Variant;

/// One way of naming a network's weights: diffusers', the original code's or GGUF's, for example.
struct WeightLayout {
  /// A weight's name that only this layout of this network has.
  std::string marker;
  /// Gives the rules that convert this layout's names to diffusers'. They may depend on the names in the file.
  RenameRules (*rules)(const Names& names) = nullptr;
};

/// A class of network, such as T5's encoder. Several families may share one.
struct Architecture {
  /// How a message refers to it: "an image VAE".
  std::string description;
  /// The exact names that model_index.json may give to its class.
  std::vector<std::string> class_names;
  std::vector<WeightLayout> layouts;
  /// Sets every key of the config that the weights' shapes determine.
  void (*infer_config)(ConfigInference& config) = nullptr;
  /// Converts a config.json of the original code to diffusers' keys, and returns any other unchanged.
  Config (*convert_config)(const Config& config) = nullptr;
  /// Restores shapes that a converter has changed. The weights already have diffusers' names.
  void (*restore_shapes)(ComponentWeights& weights) = nullptr;
  /// Throws an InputError if the weights' names show a form of the network that cannot be run. It is also called
  /// before the weights are downloaded.
  void (*require_supported)(const Names& names, const std::string& origin) = nullptr;
  /// Throws an InputError if the network in `path` has the right names, but is not the one that the model expects.
  void (*require_match)(const Config& expected, const Config& inferred, const std::string& component,
                        const std::filesystem::path& path) = nullptr;
  /// Modules that only some checkpoints have. A LoRA's keys for a missing one give a warning instead of an error.
  std::vector<std::string> optional_modules{};
  /// Adapts an update of `target`, one of `weights`, from a LoRA that was trained on another variant.
  void (*adapt_lora)(LoraUpdate& update, const ComponentWeight& target, const ComponentWeights& weights) = nullptr;
  /// The layers that diffusers keeps fused, with the names under which a LoRA may update their parts.
  RenameRules fused_layers{};
};

/// A component of a family's pipelines.
struct ComponentSpec {
  /// Its key in model_index.json.
  std::string name;
  /// Null if its weights can only be read under diffusers' names.
  const Architecture* architecture = nullptr;
  /// The values that shapes cannot determine, as JSON. They are used if no config.json is found.
  std::string default_config = "{}";
  /// More subfolders of the model in which to look for its config.json. An empty name is the top folder.
  std::vector<std::string> config_folders{};
  /// A text encoder's name in ComfyUI's all-in-one files, whose keys start with "text_encoders.NAME.transformer.".
  std::string comfyui_name{};
  /// The token that a CLIP text encoder's prompts are padded with, if its tokenizer is not the folder's own.
  std::string pad_token = "<|endoftext|>";
  /// Changes weights that come from `path`, in place of the folder's own, to what diffusers' folders hold.
  void (*adjust_weights)(ComponentWeights& weights, const std::filesystem::path& path) = nullptr;
};

/// A word in the prefix of a LoRA's keys that stands for a component, such as "t5xxl".
struct LoraAlias {
  std::string word;
  std::string component;
};

/// The folder layout in which a family's authors publish it, which has no model_index.json.
struct OriginalRepository {
  /// A repository on a hub, of which only the listing has been fetched.
  struct Listing {
    std::function<bool(const std::string& file)> has;
    std::function<Config(const std::string& file)> read_config;
  };

  bool (*matches)(const std::filesystem::path& folder);
  /// Gives a model_index.json with the components that every such folder has.
  Config (*index)(const std::filesystem::path& folder);
  /// Gives the path at which each component's weights are, or should be.
  std::map<std::string, std::filesystem::path> (*components)(const std::filesystem::path& folder);
  /// The tokenizer's subfolder.
  std::string tokenizer;
  /// Gives each component's file, or its subfolder, which is empty or ends in a slash. Gives nothing if the repository
  /// is not in this layout.
  std::map<std::string, std::string> (*downloads)(const Listing& repository);
};

/// A published model's licence that forbids or limits commercial use.
struct RestrictedLicence {
  /// It applies to each repository whose name contains this, in any case.
  std::string repository;
  /// This completes "MODEL is under ...": "the X licence, which forbids commercial use".
  std::string terms;
};

struct CheckpointTables {
  /// A component that is not listed here has the architecture, if any, whose class model_index.json names.
  std::vector<ComponentSpec> components{};
  /// The words that are needed beside the components' own names and kohya's te1, te2 and te3. These take precedence.
  std::vector<LoraAlias> lora_aliases{};
  /// Parts of keys, with underscores for dots, that are typical of the family's LoRAs. They serve only to say in a
  /// refusal which family a LoRA was made for.
  std::vector<std::string> lora_markers{};
  /// Identifies the published model that has this transformer, and perhaps a transformer_2. `--model FILE` needs it.
  /// The config's `_name_or_path` is the name or the title of the transformer's file.
  Variant (*variant)(const Config& transformer, bool has_transformer_2) = nullptr;
  /// Whether the pipelines can run a transformer whose input has other channels than its output.
  bool (*supports_channels)(int64_t in_channels, int64_t out_channels) = nullptr;
  /// Whether a folder's scheduler suits a variant. It is asked if the folder has no transformer's config to compare.
  bool (*scheduler_suits)(const Config& scheduler, const Variant& variant) = nullptr;
  /// Gives the model_index.json of `files` after a transformer was replaced. `vae_is_new` says that the VAE was too,
  /// and `variant_is_new` that the transformer is of another variant than the folder's.
  Config (*update_index)(const ModelFiles& files, bool vae_is_new, bool variant_is_new) = nullptr;
  /// Gives the preprocessor_config.json for an image encoder that comes without one.
  Config (*image_processor)(const Config& image_encoder) = nullptr;
  std::optional<OriginalRepository> original{};
  std::vector<RestrictedLicence> licences{};
  /// The family's pipelines that cannot be run. Each text completes "model_index.json describes ...".
  std::map<std::string, std::string> unsupported{};
};

/// What io/ is told of one family.
struct KnownFamily {
  std::string name;
  std::vector<std::string> pipelines;  // the exact values of `_class_name` in model_index.json
  CheckpointTables tables;
};

using KnownFamilies = std::vector<KnownFamily>;

/// The position of the family that has this model_index.json's pipeline, or an InputError if there is none. An index
/// that names no class belongs to the first family.
size_t find_family(const KnownFamilies& families, const Config& index);

/// The architectures of all the families' components. A shared one appears more than once.
std::vector<const Architecture*> architectures_of(const KnownFamilies& families);

/// The architecture that has exactly this class name, or null.
const Architecture* find_architecture(const KnownFamilies& families, const std::string& class_name);

/// The spec of the component `name` in the model with this `index`. Empty if neither its family nor the index has it.
std::optional<ComponentSpec> find_spec(const KnownFamilies& families, const Config& index, const std::string& name);

/// Lists the names of the families that have an original repository, for a message: "A's or B's".
std::string owners_of_originals(const KnownFamilies& families);

}  // namespace upslope

#include "upslope/io/layouts/single_file.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/formats/tensor_file.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/io/layouts/leftovers.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/embedded_tokenizer.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

/// Gives the tables of the family whose transformer is among `tensors`.
const CheckpointTables* family_in(const StoredTensors& tensors, const fs::path& file, const KnownFamilies& families) {
  std::vector<std::string> names;
  for (const KnownFamily& family : families) {
    const auto& specs = family.tables.components;
    const auto spec = std::ranges::find(specs, "transformer", &ComponentSpec::name);
    if (family.tables.variant == nullptr || spec == specs.end() || spec->architecture == nullptr) continue;
    if (!find_component(tensors, *spec, families).empty()) return &family.tables;
    names.push_back(family.name);
  }
  std::string list = fmt::format("{}", fmt::join(names, ", "));
  if (names.size() > 1) list.replace(list.size() - names.back().size() - 2, 2, " or ");
  throw InputError(
      "--model {} seems to hold {}, and no transformer of {}. Give --model a transformer or a model's folder, and "
      "this file to the flag of its part",
      file.string(), describe_contents(tensors, families), list);
}

/// Infers a transformer's config, but not its heads. Refuses one whose inputs no pipeline of its family supplies,
/// before anything is downloaded for it.
Config transformer_config(const fs::path& path, const CheckpointTables& tables, const ComponentSpec& spec,
                          const KnownFamilies& families) {
  StoredTensors tensors = read_component(path, spec, families);
  require_supported(spec.architecture, tensors, path);
  Names stored = names_in(tensors);
  drop_leftovers(tensors);
  const fs::path beside = own_folder_of(path, spec.name);
  Json any_heads =
      !beside.empty() && lexists(beside / "config.json") ? read_json_object(beside / "config.json") : Json::object();
  any_heads["attention_head_dim"] = 1;
  Config config = infer_config({any_heads, path}, spec.architecture, in_diffusers_names(tensors, spec.architecture),
                               path, std::move(stored));
  const int64_t inputs = config.size("in_channels", 0);
  const int64_t outputs = config.size("out_channels", inputs);
  require_input(inputs == outputs || (tables.supports_channels != nullptr && tables.supports_channels(inputs, outputs)),
                "{} takes {} channels and gives {}, so it is a model for control or inpainting. Use a model that "
                "docs/models.md lists",
                path.string(), inputs, outputs);
  return config;
}

/// Lists what a transformer is called, the most telling first. diffusers names only the model's folder.
std::vector<std::string> names_of(const fs::path& path) {
  const fs::path own = own_folder_of(path, "transformer");
  const fs::path folder = (fs::absolute(own.empty() ? path : own) / "").lexically_normal().parent_path();
  std::vector<std::string> names{(folder.filename() == "transformer" ? folder.parent_path() : folder).filename()};
  if (!is_single_file(path)) return names;
  const TensorFile file = read_tensor_file(path);
  for (const char* key : {"modelspec.title", "general.name"}) {
    if (file.metadata.contains(key)) names.push_back(file.metadata.at(key));
  }
  return names;
}

}  // namespace

Variant variant_of_transformer(const fs::path& path, const CheckpointTables& tables, const KnownFamilies& families,
                               bool has_transformer_2) {
  const ComponentSpec& spec = *std::ranges::find(tables.components, "transformer", &ComponentSpec::name);
  Json config = transformer_config(path, tables, spec, families).json();
  Variant variant;
  for (const std::string& name : names_of(path)) {
    config["_name_or_path"] = name;
    variant = tables.variant({config, path}, has_transformer_2);
    if (!variant.guess || variant.guess->evidence != Variant::Guess::Evidence::none) break;
  }
  return variant;
}

SingleFile::SingleFile(const ModelRequest& request, const KnownFamilies& families)
    : components(request.components), tokenizers(request.tokenizers) {
  const fs::path& file = request.folder;
  require_input(file.filename() != "model_index.json" && file.filename() != "config.json",
                "--model {} holds no weights. Name the model's top folder", file.string());
  const StoredTensors tensors = read_file_or_index(file);
  const CheckpointTables* tables = family_in(tensors, file, families);
  components.emplace("transformer", file);
  require_input(!components.at("transformer").empty(),
                "--transformer none leaves nothing of --model {} to run. Leave it out", file.string());
  const bool has_two = components.contains("transformer_2") && !components.at("transformer_2").empty();
  variant = variant_of_transformer(components.at("transformer"), *tables, families, has_two);

  const Config index(variant.index, file);
  for (const ComponentSpec& spec : tables->components) {
    const std::string& component = spec.name;
    if (component == "transformer") continue;
    if (components.contains(component)) {
      if (!components.at(component).empty())
        // The file is checked now, so that a wrong one is refused before any download.
        read_component(components.at(component), spec, families);
    } else if (index.has(component) &&
               (spec.architecture == nullptr || find_component(tensors, spec, families).empty())) {
      missing.insert(component);
    } else if (index.has(component)) {
      components.emplace(component, file);
    }
  }
  for (const std::string& tokenizer : replaceable_tokenizers) {
    const bool is_needed = index.has(tokenizer) || (tokenizer == "tokenizer" && index.has("processor"));
    if (is_needed && !tokenizers.contains(tokenizer)) find_tokenizer(tokenizer, index);
  }
}

void SingleFile::find_tokenizer(const std::string& tokenizer, const Config& index) {
  const auto encoder = components.find(encoder_of(tokenizer));
  if (encoder != components.end() && encoder->second.empty()) return;
  if (index.has(tokenizer) && index.json()[tokenizer][1] == "CLIPTokenizer") {
    // The tokenizers of a model's CLIP encoders differ only in their padding.
    if (tokenizers.contains("tokenizer")) tokenizers.emplace(tokenizer, tokenizers.at("tokenizer"));
  } else if (encoder != components.end() && has_embedded_tokenizer(encoder->second)) {
    tokenizers.emplace(tokenizer, encoder->second);
  }
  if (!tokenizers.contains(tokenizer)) missing.insert(tokenizer);
}

std::string encoder_of(const std::string& tokenizer) {
  return "text_encoder" + tokenizer.substr(std::string_view("tokenizer").size());
}

}  // namespace upslope

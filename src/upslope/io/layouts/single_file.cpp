#include "upslope/io/layouts/single_file.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/io/layouts/leftovers.h"
#include "upslope/io/text/embedded_tokenizer.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

/// Finds the family whose transformer is among `tensors`. Gives its tables and the transformer's spec.
std::pair<const CheckpointTables*, const ComponentSpec*> family_in(const StoredTensors& tensors, const fs::path& file,
                                                                   const KnownFamilies& families) {
  std::vector<std::string> names;
  for (const KnownFamily& family : families) {
    const auto& specs = family.tables.components;
    const auto spec = std::ranges::find(specs, "transformer", &ComponentSpec::name);
    if (family.tables.variant == nullptr || spec == specs.end() || spec->architecture == nullptr) continue;
    if (!find_component(tensors, *spec, families).empty()) return {&family.tables, &*spec};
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
  drop_leftovers(tensors);
  const Config any_heads(Json{{"attention_head_dim", 1}}, path);
  Config config = infer_config(any_heads, spec.architecture, in_diffusers_names(tensors, spec.architecture), path);
  const int64_t inputs = config.size("in_channels", 0);
  const int64_t outputs = config.size("out_channels", inputs);
  require_input(inputs == outputs || (tables.supports_channels != nullptr && tables.supports_channels(inputs, outputs)),
                "{} takes {} channels and gives {}, so it is a model for control or inpainting. Use a model that "
                "docs/models.md lists",
                path.string(), inputs, outputs);
  return config;
}

}  // namespace

SingleFile::SingleFile(const ModelRequest& request, const KnownFamilies& families)
    : components(request.components), tokenizers(request.tokenizers) {
  const fs::path& file = request.folder;
  require_input(file.filename() != "model_index.json" && file.filename() != "config.json",
                "--model {} holds no weights. Name the model's top folder", file.string());
  const StoredTensors tensors = read_file_or_index(file);
  const auto [tables, transformer] = family_in(tensors, file, families);
  components.emplace("transformer", file);
  require_input(!components.at("transformer").empty(),
                "--transformer none leaves nothing of --model {} to run. Leave it out", file.string());
  const bool has_two = components.contains("transformer_2") && !components.at("transformer_2").empty();
  variant = tables->variant(transformer_config(components.at("transformer"), *tables, *transformer, families), has_two);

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

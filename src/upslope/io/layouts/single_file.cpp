#include "upslope/io/layouts/single_file.h"

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/leftovers.h"
#include "upslope/io/layouts/part.h"
#include "upslope/io/layouts/part_files.h"
#include "upslope/io/layouts/sizes.h"
#include "upslope/io/text/embedded_tokenizer.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

PartSlot transformer_in(const StoredTensors& tensors, const fs::path& file) {
  for (const PartSlot& slot : part_slots()) {
    if (slot.part == "transformer" && !find_part(tensors, "transformer", slot.kind).empty()) return slot;
  }
  throw InputError(
      "--model {} seems to hold {}, and no transformer of Wan, FLUX.1 or SD3. Give --model a transformer or a "
      "model's folder, and this file to the flag of its part",
      file.string(), describe_contents(tensors));
}

/// Refuses, before anything is fetched for it, a transformer whose inputs no pipeline here supplies.
Variant variant_at(const fs::path& path, PartKind kind, bool has_two) {
  StoredTensors tensors = read_part(path, "transformer", kind);
  require_dense_attention(names_in(tensors), path);
  drop_leftovers(tensors);
  const Config any_heads(Json{{"attention_head_dim", 1}}, path);
  const Config config = fitted_to_shapes(any_heads, kind, in_diffusers_names(tensors, kind), path);
  const int64_t inputs = config.size("in_channels", 0);
  const int64_t outputs = config.size("out_channels", inputs);
  require_input(inputs == outputs || (kind == PartKind::wan_transformer && inputs == (2 * outputs) + 4),
                "{} takes {} channels and gives {}, so it is a model for control or inpainting. Use a model that "
                "docs/models.md lists",
                path.string(), inputs, outputs);
  return Variant::of(kind, config, has_two);
}

}  // namespace

SingleFile::SingleFile(const ModelRequest& request) : parts(request.parts), tokenizers(request.tokenizers) {
  const fs::path& file = request.folder;
  require_input(file.filename() != "model_index.json" && file.filename() != "config.json",
                "--model {} holds no weights. Name the model's top folder", file.string());
  const StoredTensors tensors = read_file_or_index(file);
  const PartSlot transformer = transformer_in(tensors, file);
  parts.emplace("transformer", file);
  require_input(!parts.at("transformer").empty(),
                "--transformer none leaves nothing of --model {} to run. Leave it out", file.string());
  const bool has_two = parts.contains("transformer_2") && !parts.at("transformer_2").empty();
  variant = variant_at(parts.at("transformer"), transformer.kind, has_two);

  const Config index = variant.index(file);
  for (const PartSlot& slot : part_slots()) {
    const std::string part(slot.part);
    if (slot.family != transformer.family || part == "transformer") continue;
    if (parts.contains(part)) {
      if (!parts.at(part).empty()) read_part(parts.at(part), part, slot.kind);  // a wrong file costs no download
    } else if (index.has(part) && find_part(tensors, part, slot.kind).empty()) {
      missing.insert(part);
    } else if (index.has(part)) {
      parts.emplace(part, file);
    }
  }
  for (const std::string& tokenizer : replaceable_tokenizers) {
    if (index.has(tokenizer) && !tokenizers.contains(tokenizer)) find_tokenizer(tokenizer, index);
  }
}

void SingleFile::find_tokenizer(const std::string& tokenizer, const Config& index) {
  const auto encoder = parts.find(encoder_of(tokenizer));
  if (encoder != parts.end() && encoder->second.empty()) return;
  if (index.json()[tokenizer][1] == "CLIPTokenizer") {
    // SD3's two differ only in their padding.
    if (tokenizers.contains("tokenizer")) tokenizers.emplace(tokenizer, tokenizers.at("tokenizer"));
  } else if (encoder != parts.end() && has_embedded_tokenizer(encoder->second)) {
    tokenizers.emplace(tokenizer, encoder->second);
  }
  if (!tokenizers.contains(tokenizer)) missing.insert(tokenizer);
}

std::string encoder_of(const std::string& tokenizer) {
  return "text_encoder" + tokenizer.substr(std::string_view("tokenizer").size());
}

}  // namespace upslope

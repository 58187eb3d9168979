#include "upslope/engine/model_flags.h"

#include <fmt/ranges.h>

#include <charconv>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/layouts/single_file.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

/// Returns the folder of the components that neither a single file nor the flags give. It is empty if none is missing.
std::filesystem::path find_missing_components(const ModelRequest& request, HubOptions hub) {
  const SingleFile file(request, hub.families);
  if (file.variant.repository.empty()) return demo_folder();
  if (file.missing.empty()) return {};
  hub.only_components = file.missing;
  try {
    return find_model(file.variant.repository, hub);
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    std::string_view reason = error.what();
    if (constexpr std::string_view flag = "--model "; reason.starts_with(flag)) reason.remove_prefix(flag.size());
    throw InputError(
        "--model {} is {}, but not all of it. Give --{} FILE{}, or let the rest be fetched from {}, which failed: {}",
        request.folder.string(), file.variant.name, fmt::join(file.missing, " FILE --"),
        file.missing.contains("text_encoder_3") ? " (--text_encoder_3 may be none)" : "", file.variant.repository,
        reason);
  }
}

}  // namespace

Flags model_flags(const std::string& help) {
  const std::string usual = fmt::format(
      "{}: a diffusers folder, a single file or a name on a hub. The default is a small bundled model", family_names());
  Flags flags{{"model", "DIR|FILE|ORG/NAME", help.empty() ? usual : help}};
  flags.push_back({"hub", "huggingface|modelscope", "Where to download a model from; huggingface by default"});
  for (const std::string& component : replaceable_components) {
    flags.push_back({component, "FILE",
                     fmt::format("Weights to use in place of the model's {}{}", component,
                                 component == "text_encoder_3" ? ", or none to go without it" : "")});
  }
  for (const std::string& tokenizer : replaceable_tokenizers) {
    flags.push_back(
        {tokenizer, "FILE|DIR", "The tokenizer for " + encoder_of(tokenizer) + ", in place of the model's own"});
  }
  return in_group(groups::model, flags + lora_flags());
}

Flags lora_flags() {
  return {
      {"lora", "FILE[:STRENGTH]", "LoRAs to apply, each at a strength of 1 by default", Flag::Takes::several},
      {"lora_high_noise", "FILE[:STRENGTH]", "LoRAs for only the first, high-noise transformer of a model that has two",
       Flag::Takes::several},
      {"lora_low_noise", "FILE[:STRENGTH]", "LoRAs for only the second, low-noise transformer", Flag::Takes::several}};
}

std::optional<float> strength_in(const std::string& word) {
  const size_t colon = word.rfind(':');
  if (colon == std::string::npos) return {};
  float strength = 0;
  const auto [end, error] = std::from_chars(&word[colon + 1], &word[word.size()], strength);
  return error == std::errc() && *end == 0 && std::abs(strength) <= most_strength ? std::optional(strength)
                                                                                  : std::nullopt;
}

ModelRequest::Lora read_lora(const std::string& flag, const std::string& word, const std::string& transformer) {
  const size_t colon = word.rfind(':');
  std::error_code unreadable;
  if (colon == std::string::npos || std::filesystem::exists(word, unreadable)) return {word, 1, transformer};
  if (const auto strength = strength_in(word)) return {word.substr(0, colon), *strength, transformer};
  throw InputError("--{} '{}' is no file, and ends in no strength from -100 to 100. Give FILE or FILE:0.8", flag, word);
}

std::vector<ModelRequest::Lora> read_loras(const Arguments& arguments) {
  std::vector<ModelRequest::Lora> loras;
  for (const auto& [flag, transformer] :
       {std::pair{"lora", ""}, {"lora_high_noise", "transformer"}, {"lora_low_noise", "transformer_2"}}) {
    for (const std::string& word : arguments.list(flag)) loras.push_back(read_lora(flag, word, transformer));
  }
  return loras;
}

ModelRequest read_model_request(const Arguments& arguments, DownloadProgress progress, Listener& listener) {
  ModelRequest request;
  HubOptions hub{.hub = arguments.choice("hub", {"huggingface", "modelscope"}),
                 .progress = std::move(progress),
                 .check_index = require_known_model,
                 .families = known_families(),
                 .warn = [&](const std::string& message) { listener.warn(message); }};
  for (const std::string& component : replaceable_components) {
    if (!arguments.has(component)) continue;
    const std::string file = arguments.text(component, "");
    request.components[component] = file == "none" ? "" : file;
    hub.components_without_weights.insert(component);
  }
  for (const std::string& tokenizer : replaceable_tokenizers) {
    if (!arguments.has(tokenizer)) continue;
    const std::string path = arguments.text(tokenizer, "");
    std::error_code unreadable;
    require_input(std::filesystem::exists(path, unreadable), "--{} {} is no file or folder. Check the path", tokenizer,
                  path);
    request.tokenizers[tokenizer] = path;
    hub.components_without_weights.insert(tokenizer);
  }
  request.loras = read_loras(arguments);
  request.folder = find_model(arguments.text("model", demo_folder()), hub);
  if (std::error_code unreadable; !std::filesystem::is_directory(request.folder, unreadable)) {
    request.published = find_missing_components(request, hub);
  }
  return request;
}

std::shared_ptr<const Model> open_requested_model(const ModelRequest& request, Listener& listener) {
  return open_requested_model(request, *open_model_files(request), listener);
}

std::shared_ptr<const Model> open_requested_model(const ModelRequest& request, const ModelFiles& files,
                                                  Listener& listener) {
  auto model = open_model(files);
  for (const auto& [component, file] : request.components) {
    require_input(file.empty() || model->has(component),
                  "--{} cannot be used: {} has no such component. Leave the flag out", component, model->name());
  }
  for (const auto& entry : request.tokenizers) {
    require_input(model->has(encoder_of(entry.first)), "--{} cannot be used: {} has no {}. Leave the flag out",
                  entry.first, model->name(), encoder_of(entry.first));
  }
  for (const std::string& warning : files.warnings()) listener.warn(warning);
  return model;
}

}  // namespace upslope

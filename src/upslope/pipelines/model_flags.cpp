#include "upslope/pipelines/model_flags.h"

#include <charconv>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/models/registry.h"

namespace upslope {

std::vector<Flag> with_model_flags(std::vector<Flag> flags) {
  flags.push_back({"hub", "NAME", "Where a model that no cache holds comes from: huggingface or modelscope"});
  for (const std::string& part : replaceable_parts) {
    flags.push_back({part, "FILE",
                     "Weights in place of the model's own" +
                         std::string(part == "text_encoder_3" ? ", or none to run SD3 without T5" : "")});
  }
  flags.insert(flags.end(), {{"lora", "FILE[:STRENGTH]", "A LoRA to apply; there may be several", Flag::Takes::several},
                             {"lora_high_noise", "FILE[:STRENGTH]", "For the first of Wan2.2's two transformers alone",
                              Flag::Takes::several},
                             {"lora_low_noise", "FILE[:STRENGTH]", "For the second alone", Flag::Takes::several}});
  return flags;
}

ModelRequest::Lora read_lora(const std::string& flag, const std::string& word, const std::string& transformer) {
  const size_t colon = word.rfind(':');
  std::error_code unreadable;
  if (colon == std::string::npos || std::filesystem::exists(word, unreadable)) return {word, 1, transformer};
  float strength = 0;
  const auto [end, error] = std::from_chars(&word[colon + 1], &word[word.size()], strength);
  require_input(error == std::errc() && *end == 0 && std::abs(strength) <= 100,
                "--{} '{}' is no file, and ends in no strength from -100 to 100. Give FILE or FILE:0.8", flag, word);
  return {word.substr(0, colon), strength, transformer};
}

ModelRequest read_model_request(const Arguments& arguments, DownloadProgress progress) {
  ModelRequest request;
  HubOptions hub{.hub = arguments.choice("hub", {"huggingface", "modelscope"}),
                 .progress = std::move(progress),
                 .check_index = require_known_model};
  for (const std::string& part : replaceable_parts) {
    if (!arguments.has(part)) continue;
    const std::string file = arguments.text(part, "");
    request.parts[part] = file == "none" ? "" : file;
    hub.parts_without_weights.insert(part);
  }
  for (const auto& [flag, transformer] :
       {std::pair{"lora", ""}, {"lora_high_noise", "transformer"}, {"lora_low_noise", "transformer_2"}}) {
    for (const std::string& word : arguments.list(flag)) request.loras.push_back(read_lora(flag, word, transformer));
  }
  request.folder = find_model(arguments.text("model", demo_folder()), hub);
  return request;
}

std::shared_ptr<const Model> open_requested_model(const ModelRequest& request, Listener& listener) {
  const auto files = open_model_files(request);
  auto model = open_model(*files);
  for (const auto& [part, file] : request.parts) {
    require_input(file.empty() || model->has(part), "--{} cannot be used: {} has no such part. Leave the flag out",
                  part, model->name());
  }
  for (const std::string& warning : files->warnings()) listener.warn(warning);
  return model;
}

}  // namespace upslope

#include "serve/order.h"

#include "upslope/models/registry.h"

namespace upslope::serve {

std::string input_uploaded_as(std::string_view field) {
  for (const InputSpec& input : all_inputs()) {
    if (upload_field(input.name) == field) return input.name;
  }
  return "";
}

std::string Order::ending() const {
  return is_video ? "mp4" : Arguments(flags).choice("output_format", {"png", "jpeg", "webp"});
}

std::optional<int> Order::quality() const {
  if (!flags.contains("output_compression")) return std::nullopt;
  return static_cast<int>(Arguments(flags).whole("output_compression", 0, 0, 100));
}

Json Order::fields() const {
  Json json;
  for (const auto& [name, words] : flags)
    json[name] = words.size() == 1 || name == "prompt" ? Json(words[0]) : Json(words);
  if (const size_t count = flags.at("prompt").size(); count > 1) json["n"] = std::to_string(count);
  if (!loras.empty()) json["lora"] = loras.size() == 1 ? Json(loras[0]) : Json(loras);
  return json;
}

}  // namespace upslope::serve

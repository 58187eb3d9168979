#include "upslope/io/lora/peft_scales.h"

#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/regex.h"

namespace upslope {
namespace {

/// As in PEFT, a pattern is a regular expression that must match the last levels of a layer's name.
bool matches(const std::string& pattern, const std::string& layer) {
  if (pattern.find_first_of("^$*+?()[]{}|\\") == std::string::npos) return ("." + layer).ends_with("." + pattern);
  return Regex(fmt::format(R"(^(.*\.)?({})$)", pattern)).replace(layer, "").empty();
}

Config peft_config(const std::filesystem::path& path, const TensorFile& file) {
  const std::string origin = "the metadata of " + path.string();
  // These are diffusers' key and finetrainers' key.
  for (const char* key : {"lora_adapter_metadata", "lora_config"}) {
    const auto text = file.metadata.find(key);
    if (text != file.metadata.end()) return {parse_json_object(text->second, origin), origin};
  }
  const std::filesystem::path beside = peft_config_beside(path);
  return beside.empty() ? Config(Json::object(), origin) : Config(beside);
}

// Reads an alpha from the file's metadata. kohya's ss_network_alpha is ignored: its files have an alpha for each layer,
// and converters that fold those into the factors leave the metadata as it was.
std::optional<double> plain_alpha(const std::filesystem::path& path, const TensorFile& file) {
  std::optional<double> alpha;
  for (const char* key : {"alpha", "lora_alpha", "network_alpha"}) {
    const auto text = file.metadata.find(key);
    if (text == file.metadata.end() || text->second.empty() || text->second == "None") continue;
    const Json number = Json::parse(text->second, nullptr, false);
    require_input(number.is_number() && alpha.value_or(number.get<double>()) == number.get<double>(),
                  "the metadata of {} sets {} to {}, but must give one number as alpha. Mend it or download it again",
                  path.string(), key, quote(text->second));
    alpha = number.get<double>();
  }
  return alpha;
}

}  // namespace

std::filesystem::path peft_config_beside(const std::filesystem::path& lora) {
  const std::filesystem::path beside = lora.parent_path() / "adapter_config.json";
  return lora.stem() == "adapter_model" && lexists(beside) ? beside : "";
}

PeftScales::PeftScales(const std::filesystem::path& path, const TensorFile& file)
    : config_(peft_config(path, file)), plain_alpha_(plain_alpha(path, file)) {}

double PeftScales::pattern_value(const std::string& key, const std::string& layer, double otherwise) const {
  if (!config_.has(key)) return otherwise;
  for (const auto& [pattern, value] : config_.json()[key].items()) {
    config_.require(value.is_number(), key, "a number for each pattern");
    try {
      if (matches(pattern, layer)) return value.get<double>();
    } catch (const Error&) {
      config_.require(false, key, "made of regular expressions");
    }
  }
  return otherwise;
}

float PeftScales::scale(const std::string& prefix, const std::string& layer, int64_t rank) const {
  // A pipeline saves each component's config under the prefix of its keys, and a lone model saves it with no prefix.
  for (const std::string& start : {prefix, std::string()}) {
    std::string key = start + "lora_alpha";
    if (!config_.has(key)) key = start + "alpha";  // LoHa's and LoKr's configs use this key.
    if (!config_.has(key)) continue;
    const double alpha = pattern_value(start + "alpha_pattern", layer, config_.number(key, 0));
    const double divisor = rank > 0 ? static_cast<double>(rank)
                                    : pattern_value(start + "rank_pattern", layer, config_.positive(start + "r", 8));
    return static_cast<float>(alpha / (config_.flag(start + "use_rslora", false) ? std::sqrt(divisor) : divisor));
  }
  return plain_alpha_ && rank > 0 ? static_cast<float>(*plain_alpha_ / static_cast<double>(rank)) : 1;
}

}  // namespace upslope

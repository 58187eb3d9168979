#include "upslope/io/lora/peft_scales.h"

#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/regex.h"

namespace upslope {
namespace {

/// A pattern is a regular expression for the last levels of a layer's name.
bool matches(const std::string& pattern, const std::string& layer) {
  if (pattern.find_first_of("^$*+?()[]{}|\\") == std::string::npos) return ("." + layer).ends_with("." + pattern);
  return Regex(fmt::format(R"(^(.*\.)?({})$)", pattern)).replace(layer, "").empty();
}

}  // namespace

PeftScales::PeftScales(const std::filesystem::path& path, const TensorFile& file) {
  const std::filesystem::path beside = path.parent_path() / "adapter_config.json";
  if (const auto text = file.metadata.find("lora_adapter_metadata"); text != file.metadata.end()) {
    const std::string origin = "the metadata of " + path.string();
    config_.emplace(parse_json_object(text->second, origin), origin);
  } else if (path.stem() == "adapter_model" && is_named(beside)) {
    config_.emplace(beside);
  }
}

float PeftScales::scale(const std::string& prefix, const std::string& layer, int64_t rank) const {
  if (!config_) return 1;
  // A pipeline saves each part's config under the prefix of its keys, and a lone model under none.
  const std::string start = config_->has(prefix + "lora_alpha") ? prefix : "";
  if (!config_->has(start + "lora_alpha")) return 1;
  double alpha = config_->number(start + "lora_alpha", 0);
  const std::string key = start + "alpha_pattern";
  if (config_->has(key)) {
    for (const auto& [pattern, value] : config_->json()[key].items()) {
      config_->require(value.is_number(), key, "a number for each pattern");
      try {
        if (!matches(pattern, layer)) continue;
      } catch (const Error&) {
        config_->require(false, key, "made of regular expressions");
      }
      alpha = value.get<double>();
      break;
    }
  }
  const auto divisor = static_cast<double>(rank);
  return static_cast<float>(alpha / (config_->flag(start + "use_rslora", false) ? std::sqrt(divisor) : divisor));
}

}  // namespace upslope

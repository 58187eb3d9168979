#include "serve/result_settings.h"

#include <algorithm>

#include "upslope/io/media/comment.h"
#include "upslope/models/registry.h"

namespace upslope::serve {
namespace {

Json record_in_result(std::string_view file) {
  try {
    const std::string text = comment_in(file).value_or("");
    Json record = text.starts_with('{') ? parse_json_object(text, "its metadata") : Json::object();
    if (record.contains("model") && record["model"].is_string()) return record;
  } catch (const Error& error) {
    throw Refusal(400, "file", "file is damaged: {}", error.what());
  }
  throw Refusal(400, "file", "file does not say what made it. Give a result as Upslope wrote it, with its metadata");
}

/// Numbers become text, as in a job's `request`, so that JavaScript does not round a long seed.
Json as_field_value(const Json& value) {
  const auto as_text = [](const Json& each) { return each.is_string() ? each : Json(each.dump()); };
  if (!value.is_array()) return as_text(value);
  Json words = Json::array();
  std::ranges::transform(value, std::back_inserter(words), as_text);
  return words;
}

}  // namespace

Json settings_in_upload(const HttpRequest& request, const Catalogue& catalogue) {
  if (request.form.size() != 1 || request.form[0].name != "file") {
    throw Refusal(400, "file", "the body must be a form with one upload, named file");
  }
  const Json record = record_in_result(request.form[0].content);
  Json fields = Json::object();
  for (const Flag& flag : catalogue.base().options().flags()) {
    if (record.contains(flag.name) && record[flag.name] != false) fields[flag.name] = as_field_value(record[flag.name]);
  }
  // This shift was derived from the size, or was not used.
  if (record.contains("use_dynamic_shifting") || record.contains("timesteps")) fields.erase("flow_shift");
  // The record lists all of its shortcuts, so the server's own must not apply.
  if (!catalogue.default_shortcuts.empty()) fields["preset"] = "exact";

  Json missing = Json::array();
  for (const InputSpec& input : all_inputs()) {
    if (record.contains(input.name)) missing.push_back(upload_field(input.name));
  }
  if (record.contains("lora") || record.contains("lora_high_noise") || record.contains("lora_low_noise"))
    missing.push_back("lora");
  return {{"settings", record}, {"request", fields}, {"missing", missing}};
}

}  // namespace upslope::serve

#include "serve/field_schemas.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "upslope/engine/shortcut_flags.h"
#include "upslope/models/registry.h"

namespace upslope::serve {
namespace {

using ValueKind = ValueType::Kind;

/// Spells the flags in a help text as fields.
std::string help_for_fields(std::string help) {
  for (size_t at = 0; (at = help.find("--", at)) != std::string::npos;) {
    const size_t end = std::min(help.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_", at + 2), help.size());
    help.replace(at, end - at, upload_field(help.substr(at + 2, end - at - 2)));
  }
  return help;
}

/// Whether the model refuses these settings, or warns of them, because of this option.
bool objects_to(const Model& model, const Settings& settings, const std::string& name) {
  struct Blamed final : Listener {
    std::set<std::string> names;

    void warn(const Message& message) override {
      if (!message.fields().empty()) names.insert(message.fields()[0]);
    }
  } blamed;
  try {
    model.fit(settings, blamed);
  } catch (const OptionError& error) {
    blamed.warn(error.message());
  } catch (const InputError&) {
    return false;  // The fault lies with no option.
  }
  return blamed.names.contains(name);
}

/// Returns a value that turns an option on, or null for a kind of option that is always in use.
Json trial_value(const SettingsTable::Row& row) {
  const double number = row.limits ? std::clamp(2.0, row.limits->least, row.limits->most) : 2;
  switch (row.member.type.kind) {
    case ValueKind::on_off: return true;
    case ValueKind::number: return number;
    case ValueKind::numbers: return Json::array({number});
    case ValueKind::text: return "a";
    default: return {};
  }
}

/// A family's table has the options of all its variants, so each is tried on this one. Those that pass stay on, since
/// the later ones may need guidance.
std::set<std::string> unused_options(const Model& model) {
  std::set<std::string> unused;
  if (!model.makes_video()) unused = {"num_frames", "fps", "attention_share", "dense_ratio", "dense_blocks"};
  if (!model.image_to_image()) unused.insert("strength");

  Settings settings = model.defaults();
  settings.prompt = {""};
  settings.height = settings.width = model.geometry().spatial_scale * model.geometry().patch;
  const SettingsTable all = model.options();
  const SettingsTable own = all.where([](const SettingsTable::Row& row) { return !shared_options().has(row.name); });
  const SettingsTable doubtful = all.named({"guidance_scale"}) + own + all.named({"negative_prompt"});
  for (const SettingsTable::Row& row : doubtful.rows()) {
    const Json value = trial_value(row);
    if (value.is_null()) continue;
    Settings trial = settings;
    row.member.set(trial, value);
    if (objects_to(model, trial, row.name)) {
      unused.insert(row.name);
    } else {
      settings = trial;
    }
  }
  return unused;
}

Json number_schema(const char* type, const std::optional<Limits>& limits) {
  Json schema{{"type", type}};
  const auto as_json = [](double limit) {
    return limit == std::floor(limit) ? Json(static_cast<int64_t>(limit)) : Json(limit);
  };
  if (limits) schema.update({{"minimum", as_json(limits->least)}, {"maximum", as_json(limits->most)}});
  return schema;
}

Json type_schema(const SettingsTable::Row& row) {
  switch (row.member.type.kind) {
    case ValueKind::on_off: return {{"type", "boolean"}};
    case ValueKind::whole: return number_schema("integer", row.limits);
    case ValueKind::seed: return {{"type", "integer"}, {"format", "int64"}, {"minimum", 0}};
    case ValueKind::number: return number_schema("number", row.limits);
    case ValueKind::numbers: return {{"type", "array"}, {"items", number_schema("number", row.limits)}};
    case ValueKind::choice: return {{"type", "string"}, {"enum", row.member.type.choices}};
    default: return {{"type", "string"}};  // A request has one prompt.
  }
}

}  // namespace

Json option_schemas(const Catalogue& catalogue) {
  const Model& model = catalogue.base();
  const SettingsTable options = model.options();
  const Settings defaults = model.defaults();
  const Arguments own_shortcuts(catalogue.default_shortcuts);
  Json schemas{{"preset", {{"type", "string"}, {"enum", {"exact", "fast", "fastest"}}}},
               {"use_fp8_gemms", {{"type", "boolean"}}}};
  schemas["preset"]["default"] = own_shortcuts.text("preset", "exact");
  for (const SettingsTable::Row& row : options.rows()) {
    Json& schema = schemas[row.name] = type_schema(row);
    Json usual = row.member.get(defaults);
    // The server's own shortcuts decide the others for each job.
    if (row.group == groups::shortcuts && !own_shortcuts.values().empty())
      usual = own_shortcuts.has(row.name) ? row.member.type.parse(own_shortcuts, row.name) : Json();
    if (!usual.empty()) schema["default"] = usual;
  }
  for (const Flag& flag : options.flags() + without(shortcut_flags(), {"magcache"}))
    schemas[flag.name].update({{"description", help_for_fields(flag.help)}, {"x-group", flag.group}});

  // These two differ from the flags of `generate`.
  schemas["prompt"]["description"] = "What to show";
  schemas["seed"]["description"] = "The seed of the noise; random by default. Each further result adds 1 to it";
  for (const char* name : {"prompt", "seed"}) schemas[name].erase("default");
  for (const std::string& name : unused_options(model)) schemas.erase(name);
  return schemas;
}

Json input_schema(const InputSpec& input) {
  const Json file{{"$ref", "#/components/schemas/File"}};
  const Json files{{"type", "array"}, {"items", file}, {"maxItems", input.most}};
  Json schema = input.most == 1 ? file : Json{{"anyOf", {file, files}}};
  const std::vector<InputSpec> all = all_inputs();
  schema["description"] = help_for_fields(std::ranges::find(all, input.name, &InputSpec::name)->help);
  return schema;
}

}  // namespace upslope::serve

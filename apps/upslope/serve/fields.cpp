#include "serve/fields.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "flag_names.h"
#include "serve/secrets.h"
#include "serve/uploads.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/models/registry.h"
#include "upslope/options/suggestion.h"

namespace upslope::serve {
namespace {

constexpr size_t most_json_bytes = size_t{2} << 20;
constexpr size_t longest_word = 200;
constexpr int64_t most_pictures = 10;

/// The flags that are also fields of a request. No request may name a file on this machine.
const Flags& request_flags() {
  static const Flags flags = setting_flags() + without(shortcut_flags(), {"magcache"});
  return flags;
}

/// Whether a request would use MagCache, and brings no table. It then gets any that the server was started with.
bool leaves_table_open(const Arguments& request) {
  const bool has_preset = request.text("preset", "exact") != "exact";
  return (has_preset || request.has("use_magcache")) &&
         !request.has_any(
             shared_options().named({"mag_ratios", "computed_share", "use_fbcache", "use_teacache"}).flags());
}

/// A form gives a list as several parts, whose name may end in brackets.
std::string without_brackets(const std::string& name) {
  return name.ends_with("[]") ? name.substr(0, name.size() - 2) : name;
}

bool is_list(const std::string& name) {
  const auto flag = std::ranges::find(request_flags(), name, &Flag::name);
  return name == "lora" || (flag != request_flags().end() && flag->takes == Flag::Takes::several && name != "prompt");
}

/// Reads one LoRA or a list. vLLM-Omni gives a LoRA as an object, of which only the name is accepted here, and no path.
std::vector<std::string> loras_in(const Json& given) {
  std::vector<std::string> words;
  for (const Json& each : given.is_array() ? given : Json::array({given})) {
    const Json& word = each.is_object() && each.size() == 1 && each.contains("name") ? each["name"] : each;
    if (!word.is_string()) {
      throw Refusal(
          400, "lora",
          "lora must be one of the names that this server was started with, as NAME or NAME:0.8, or a list of them");
    }
    if (!word.get_ref<const std::string&>().empty()) words.push_back(word);
  }
  return words;
}

/// OpenAI's fields that this server cannot vary, each with the values that describe what it makes.
const std::map<std::string, std::vector<std::string>>& fixed_fields() {
  static const std::map<std::string, std::vector<std::string>> fields{{"moderation", {"auto", "low"}},
                                                                      {"partial_images", {"0"}},
                                                                      {"quality", {"auto", "standard"}},
                                                                      {"stream", {"false"}},
                                                                      {"style", {"natural"}}};
  return fields;
}

constexpr std::array label_fields{"user", "safety_identifier"};

bool is_field(const std::string& name) {
  static const std::set<std::string> others{
      "model", "n", "size", "seconds", "lora", "response_format", "output_format", "output_compression", "background"};
  return has_flag(request_flags(), name) || others.contains(name) || fixed_fields().contains(name) ||
         std::ranges::count(label_fields, name) > 0;
}

std::string word_of(const std::string& name, const Json& value) {
  if (value.is_structured() || (value.is_string() && value.get_ref<const std::string&>().size() > longest_word)) {
    throw Refusal(400, name, "{} is {}, but must be a number or a short word", name, excerpt(value));
  }
  return value.is_string() ? value.get<std::string>() : value.dump();
}

/// Converts a field's value to its flag's values. The result is empty for a switch that is off.
std::vector<std::string> words_of(const Flag& flag, const Json& value) {
  const std::string& name = flag.name;
  if (name.ends_with("prompt")) {
    if (!value.is_string()) throw Refusal(400, name, "{} is {}, but must be text", name, excerpt(value));
    return {value.get<std::string>()};
  }
  if (flag.takes == Flag::Takes::several && value.is_array()) {
    std::vector<std::string> words;
    for (const Json& each : value) words.push_back(word_of(name, each));
    return words;
  }
  const std::string word = word_of(name, value);
  if (flag.takes != Flag::Takes::nothing || word == "true") return {word};
  if (word != "false") throw Refusal(400, name, "{} is {}, but must be true or false", name, excerpt(value));
  return {};
}

}  // namespace

Fields::Fields(const HttpRequest& request, bool is_edit) : is_edit_(is_edit) {
  if (request.form.empty()) read_json(request.body);
  for (const HttpRequest::Part& part : request.form) read_part(part);
  for (const auto& [name, value] : request.query) {
    if (is_field(name) && !(values_.contains(name) && values_[name] == value)) {
      throw Refusal(400, name, "{} is in the URL, where it is not read. Put it in the body", name);
    }
  }
  require_known();
}

void Fields::read_json(std::string_view body) {
  // An edit's data URLs may fill the body. It is the number of values that takes memory, so that has the same bound.
  const auto starts_value = [](char c) { return c == ',' || c == '[' || c == '{'; };
  if (body.size() > most_json_bytes &&
      (!is_edit_ || std::cmp_greater(std::ranges::count_if(body, starts_value), most_json_bytes / 2))) {
    throw Refusal(413, "", "the body is {} bytes of JSON; the limit is {}. Shorten the prompt", body.size(),
                  most_json_bytes);
  }
  Json given;
  try {
    given = parse_json_object(body, "the body");
  } catch (const InputError& error) {
    // The message's last sentence is advice about files, and is dropped.
    const std::string_view message = error.what();
    throw Refusal(400, "", "{}. Send an object with a prompt", message.substr(0, message.rfind(". ")));
  }
  for (const auto& [name, value] : given.items()) {
    if (value.is_null()) continue;
    if (!input_of(name).empty()) {
      read_data_urls(name, value);
      continue;
    }
    values_[name] = value;
  }
}

void Fields::read_data_urls(const std::string& field, const Json& value) {
  for (const Json& each : value.is_array() ? std::span(value.get_ref<const Json::array_t&>()) : std::span(&value, 1)) {
    const Json& url = each.size() == 1 && each.contains("image_url") ? each["image_url"] : each;
    uploads_[input_of(field)].push_back(
        file_in_data_url(field, url.is_string() ? url.get_ref<const std::string&>() : std::string_view()));
  }
}

std::string Fields::input_of(const std::string& field) const {
  return is_edit_ && (field == "image" || field == "images") ? "image" : input_uploaded_as(field);
}

std::string Fields::field_of(const std::string& input) const { return is_edit_ ? input : upload_field(input); }

void Fields::read_part(const HttpRequest::Part& part) {
  const std::string listed = part.name == "lora[name]" ? "lora" : without_brackets(part.name);
  if (part.is_file) {
    const std::string input = input_of(listed);
    if (input.empty() || part.content.empty()) {
      std::vector<std::string> fields;
      for (const InputSpec& known : all_inputs()) fields.push_back(field_of(known.name));
      throw Refusal(400, part.name.substr(0, longest_word),
                    "{:.200?} cannot be used. Upload a file, which is not empty, as {}", part.name,
                    fmt::join(fields, " or "));
    }
    uploads_[input].emplace_back(part.content);
  } else if (const std::string field = part.name.substr(0, part.name.find_first_of("[.")); !input_of(field).empty()) {
    // OpenAI's client sends a data URL as images[][image_url] if the request also has a file.
    uploads_[input_of(field)].push_back(file_in_data_url(field, part.content));
  } else if (is_list(listed)) {
    if (!values_[listed].is_array()) values_[listed] = Json::array();
    values_[listed].push_back(part.content);
  } else {
    const std::string& name = part.name;
    if (values_.contains(name) && values_[name] != Json(part.content)) {
      throw Refusal(400, name.substr(0, longest_word), "{:.200?} is given twice, with different values. Give one",
                    name);
    }
    values_[name] = part.content;
  }
}

void Fields::require_known() const {
  for (const auto& [name, value] : values_.items()) {
    if (!is_field(name)) {
      throw Refusal(400, name.substr(0, longest_word), "{:.200?} is no field of this server. {}See /openapi.json", name,
                    did_you_mean(cli::flag_meant_by(name, setting_flags())));
    }
  }
  if (!values_.contains("prompt")) throw Refusal(400, "prompt", "prompt is missing. Say what to show");
  if (is_edit_ && !uploads_.contains("image"))
    throw Refusal(400, "image", "image is missing. Upload the picture to edit");
  for (const auto& [name, allowed] : fixed_fields()) require_one_of(name, allowed);
}

void Fields::require_one_of(const std::string& name, const std::vector<std::string>& allowed) const {
  if (!values_.contains(name) || std::ranges::count(allowed, text(name)) > 0) return;
  throw Refusal(400, name, "{} {:?} cannot be honoured here. Give {}, or leave the field out", name, text(name),
                fmt::join(allowed, " or "));
}

std::string Fields::text(const std::string& name) const {
  return values_.contains(name) ? word_of(name, values_[name]) : "";
}

void Fields::require_model(const Catalogue& catalogue) const {
  const std::string name = text("model");
  // Programs that were written for OpenAI name its models.
  const bool is_openais = name.starts_with("sora-") || name.starts_with("dall-e-") || name.starts_with("gpt-image-") ||
                          name.starts_with("chatgpt-image-");
  if (name.empty() || catalogue.is_called(name) || is_openais) return;
  throw Refusal(404, "model", "model {:?} is not here. Give {:?}, or leave the field out", name, catalogue.name);
}

Arguments::Values Fields::settings(const Catalogue& catalogue) const {
  Arguments::Values flags;
  for (const Flag& flag : request_flags()) {
    if (!values_.contains(flag.name)) continue;
    if (auto words = words_of(flag, values_[flag.name]); !words.empty()) flags[flag.name] = std::move(words);
  }
  if (!values_.contains("seed") || text("seed") == "random") flags["seed"] = {std::to_string(std::random_device()())};
  // Any shortcut's field, even a switch that is off, takes the place of the server's own shortcuts.
  const auto is_given = [&](const Flag& flag) { return values_.contains(flag.name); };
  if (std::ranges::none_of(shortcut_flags(), is_given)) {
    flags.insert(catalogue.default_shortcuts.begin(), catalogue.default_shortcuts.end());
  } else if (leaves_table_open(Arguments(flags))) {
    std::ranges::copy_if(catalogue.default_shortcuts, std::inserter(flags, flags.end()),
                         [](const auto& flag) { return flag.first.ends_with("mag_ratios"); });
  }
  return flags;
}

void Fields::read_size(Arguments::Values& flags) const {
  const std::string size = text("size");
  if (size.empty() || size == "auto") return;
  const size_t cross = size.find('x');
  if (cross == std::string::npos) throw Refusal(400, "size", "size {:?} must be WIDTHxHEIGHT, such as 832x480", size);
  for (const auto& [name, side] : {std::pair{"width", size.substr(0, cross)}, {"height", size.substr(cross + 1)}}) {
    if (values_.contains(name) && text(name) != side) {
      throw Refusal(400, "size", "size {:?} and {} {:?} disagree. Give one of them", size, name, text(name));
    }
    flags[name] = {side};
  }
}

void Fields::read_length(Arguments::Values& flags, const Model& model) const {
  const int64_t group = model.geometry().temporal_scale;
  if (group == 0) throw Refusal(400, "model", "this model makes pictures. Ask /v1/images/generations");
  if (!values_.contains("seconds")) return;
  const std::string word = text("seconds");
  char* end = nullptr;
  const double seconds = std::strtod(word.c_str(), &end);
  if (*end != 0 || !std::isfinite(seconds) || seconds <= 0 || seconds > 4096) {
    throw Refusal(400, "seconds", "seconds {:?} must be a number above 0, and at most 4096", word);
  }
  const auto fps = static_cast<double>(Arguments(flags).whole("fps", model.defaults().fps, 1, 240));
  const int64_t frames = (std::llround(seconds * fps) / group * group) + 1;
  // The model rounds num_frames in the same way.
  if (const int64_t given = Arguments(flags).whole("num_frames", frames); given / group != frames / group) {
    throw Refusal(400, "seconds", "seconds {} is {} frames at fps {}, but num_frames is {}. Give one of them", word,
                  frames, fps, given);
  }
  flags.insert({"num_frames", {std::to_string(frames)}});
}

void Fields::read_count(Order& order) const {
  const int64_t most = order.is_video ? 1 : most_pictures;
  for (int64_t count = 1; count <= most; ++count) {
    if (values_.contains("n") && text("n") != std::to_string(count)) continue;
    order.flags["prompt"].assign(static_cast<size_t>(count), values_["prompt"].get<std::string>());
    return;
  }
  throw Refusal(400, "n", "n {} is out of range. Give a whole number from 1 to {}", excerpt(values_["n"]), most);
}

void Fields::read_format(Order& order) const {
  if (order.is_video) {
    require_one_of("output_format", {"mp4"});
  } else if (values_.contains("output_format")) {
    order.flags["output_format"] = {text("output_format")};
  }
  const std::string format = order.ending();
  if (format == "jpeg") require_one_of("background", {"auto", "opaque"});
  if (format != "jpeg" && format != "webp") {
    require_one_of("output_compression", {"100"});
  } else if (values_.contains("output_compression")) {
    order.flags["output_compression"] = {text("output_compression")};
    order.quality();  // This refuses a value that is out of range.
  }
}

Order Fields::order(bool is_video, const Catalogue& catalogue) const {
  require_model(catalogue);
  if (is_edit_ && catalogue.base().makes_video()) {
    throw Refusal(400, "image",
                  "this model makes videos, and edits no image. To start a video from one, ask /v1/videos");
  }
  require_one_of("background", {"auto", catalogue.base().vae().channels() == 4 ? "transparent" : "opaque"});
  Order order{.is_video = is_video,
              .flags = settings(catalogue),
              .loras = loras_in(values_.value("lora", Json::array())),
              .uploads = uploads_};
  read_format(order);
  read_size(order.flags);
  if (order.flags.contains("width") && order.flags.contains("height")) keep_size(order, catalogue.base());
  read_count(order);
  if (is_video) {
    read_length(order.flags, catalogue.base());
    return order;
  }
  for (const char* name : {"seconds", "num_frames"}) {
    if (!values_.contains(name) || (name == std::string_view("num_frames") && text(name) == "1")) continue;
    throw Refusal(400, name, "{} cannot be used for a picture. Ask /v1/videos", name);
  }
  order.flags["num_frames"] = {"1"};
  return order;
}

Json Fields::labels() const {
  Json labels = Json::object();
  for (const char* name : label_fields) {
    if (values_.contains(name)) labels[name] = text(name);
  }
  return labels;
}

void Fields::require_no_response_format() const {
  if (!values_.contains("response_format")) return;
  throw Refusal(400, "response_format",
                "response_format is only for /v1/images/generations and /v1/images/edits. Leave it out");
}

bool Fields::wants_urls() const {
  const std::string format = text("response_format");
  if (format.empty() || format == "b64_json" || format == "url") return format == "url";
  throw Refusal(400, "response_format", "response_format {:?} is unknown. Give b64_json or url", format);
}

std::string Fields::field_behind(const std::string& flag) const {
  if (values_.contains(flag)) return flag;
  if ((flag == "width" || flag == "height") && values_.contains("size")) return "size";
  return flag == "num_frames" && values_.contains("seconds") ? "seconds" : field_of(flag);
}

std::string Fields::reworded(const Message& message) const {
  return message.spelled([&](const std::string& flag) {
    const std::string field = field_behind(flag);
    return field == field_of(flag) ? field : fmt::format("{} (from {})", flag, field);
  });
}

Refusal Fields::refusal_for(const Message& message) const {
  std::vector<std::string> named = message.fields();
  for (std::string& name : named) name = field_behind(name);
  std::ranges::stable_partition(named, [&](const std::string& field) { return values_.contains(field); });
  return {400, named.empty() ? "" : named[0], "{}", without_folders(reworded(message))};
}

}  // namespace upslope::serve

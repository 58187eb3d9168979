#include "upslope/pipelines/settings.h"

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/text/prompt.h"

namespace upslope {
namespace {

template <class T>
void require_between(std::string_view flag, T value, T least, T most) {
  require_input(value >= least && value <= most, "--{} {} is out of range. Give a number from {} to {}", flag, value,
                least, most);
}

/// Calls visit(name, value) for each setting that JSON holds as it is.
template <class SettingsType, class Visit>
void for_each_plain_setting(SettingsType& settings, const Visit& visit) {
  visit("negative_prompt", settings.negative_prompt);
  visit("seed", settings.seed);
  visit("height", settings.height);
  visit("width", settings.width);
  visit("num_frames", settings.num_frames);
  visit("fps", settings.fps);
  visit("num_inference_steps", settings.num_inference_steps);
  visit("guidance_scale", settings.guidance_scale);
  visit("flow_shift", settings.flow_shift);
  visit("max_sequence_length", settings.max_sequence_length);
}

}  // namespace

Settings Settings::part(size_t first, size_t count) const {
  Settings part = *this;
  part.prompt.assign(prompt.data() + first, prompt.data() + first + count);
  part.seed += first;
  return part;
}

void Settings::require_within_limits() const {
  constexpr size_t most_prompts = 4096;
  require_input(!prompt.empty(), "there is no prompt. Give --prompt TEXT or --prompt_file FILE");
  require_input(prompt.size() <= most_prompts,
                "--prompt and --prompt_file give {} prompts; the limit is {}. Split the job", prompt.size(),
                most_prompts);
  for (const std::string& text : prompt) require_valid_prompt(text, "--prompt");
  require_valid_prompt(negative_prompt, "--negative_prompt");
  require_between<int64_t>("height", height, 1, 8192);
  require_between<int64_t>("width", width, 1, 8192);
  require_between<int64_t>("num_frames", num_frames, 1, 4093);
  require_between<int64_t>("fps", fps, 1, 240);
  require_between<int64_t>("num_inference_steps", num_inference_steps, 1, 1000);
  require_between<double>("guidance_scale", guidance_scale, 0, 1000);
  require_between<double>("flow_shift", flow_shift, 0.01, 100);
  require_between<int64_t>("max_sequence_length", max_sequence_length, 1, 2048);
}

void to_json(Json& json, const Settings& settings) {
  json["prompt"] = settings.prompt.size() == 1 ? Json(settings.prompt[0]) : Json(settings.prompt);
  json["sampler"] = format_as(settings.sampler);
  for_each_plain_setting(settings, [&](const char* name, const auto& value) { json[name] = value; });
}

void from_json(const Json& json, Settings& settings) {
  if (const auto prompt = json.find("prompt"); prompt != json.end()) {
    settings.prompt = (prompt->is_array() ? *prompt : Json::array({*prompt})).get<std::vector<std::string>>();
  }
  if (const auto sampler = json.find("sampler"); sampler != json.end()) {
    require_input(*sampler == "unipc" || *sampler == "euler", "--sampler {} is unknown. Give unipc or euler",
                  excerpt(*sampler));
    settings.sampler = *sampler == "unipc" ? Solver::unipc : Solver::euler;
  }
  for_each_plain_setting(settings, [&](const char* name, auto& value) { value = json.value(name, value); });
}

}  // namespace upslope

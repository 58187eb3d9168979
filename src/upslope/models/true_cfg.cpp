#include "upslope/models/true_cfg.h"

#include <algorithm>

namespace upslope {
namespace {

constexpr double largest_true_cfg = 1000;

void require_negative_prompt(const Arguments& arguments, const Settings& settings) {
  const double scale = true_cfg_scale.of(settings).value_or(1);
  const bool is_on = scale > 1 && scale <= largest_true_cfg;
  require_option(!is_on || arguments.has("negative_prompt"),
                 "{} needs a {} to steer away from. Give one, which may be empty", Field{true_cfg_scale.name},
                 Field{"negative_prompt"});
}

}  // namespace

SettingsTable true_cfg_option(std::string_view models) {
  return {{{.name = true_cfg_scale.name,
            .member = true_cfg_scale.member(),
            .help = fmt::format("{}: the scale of classifier-free guidance against --negative_prompt", models),
            .limits = {{0, largest_true_cfg}},
            .counterpart = "guidance_scale",
            .check = require_negative_prompt}}};
}

float true_cfg_of(const Settings& settings) {
  return static_cast<float>(std::max(true_cfg_scale.of(settings).value_or(1), 1.0));
}

void check_true_cfg(const Settings& settings, std::string_view model, Listener& listener) {
  if (true_cfg_of(settings) > 1 || settings.negative_prompt.empty()) return;
  listener.warn(Message::format("{} has no effect on {} unless {} is above 1", Field{"negative_prompt"}, model,
                                Field{true_cfg_scale.name}));
}

void refuse_guidance_scale(const Settings& settings, std::string_view model) {
  require_option(settings.guidance_scale <= 1,
                 "{} {} cannot be used: {} has no such input. Leave it out, or give {} and {}", Field{"guidance_scale"},
                 settings.guidance_scale, model, Field{true_cfg_scale.name}, Field{"negative_prompt"});
}

}  // namespace upslope

#pragma once

#include "upslope/options/settings.h"

namespace upslope::wan {

inline constexpr FamilySetting<double> guidance_scale_2{"guidance_scale_2"};
inline constexpr FamilySetting<std::vector<float>> conditioning_scale{"conditioning_scale"};

inline SettingsTable wan_options() {
  return {{{.name = guidance_scale_2.name,
            .member = guidance_scale_2.member(),
            .help = "Wan2.2 A14B: the guidance scale of the second, low-noise transformer",
            .limits = {{0, 1000}},
            .follows = "guidance_scale",
            .counterpart = "guidance_scale"},
           {.name = conditioning_scale.name,
            .member = conditioning_scale.member(),
            .help = "Wan VACE: the weight of the control, which is 1 by default. Give one, or one for each VACE block",
            .limits = {{-100, 100}}}}};
}

}  // namespace upslope::wan

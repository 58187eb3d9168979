#pragma once

// Some of diffusers' pipelines keep guidance_scale for an input of the transformer, and give classifier-free guidance a
// setting of its own.

#include "upslope/options/listener.h"
#include "upslope/options/settings.h"

namespace upslope {

inline constexpr FamilySetting<double> true_cfg_scale{"true_cfg_scale"};

/// Returns the option, for the help of `models`. A scale above 1 needs a negative prompt.
SettingsTable true_cfg_option(std::string_view models);

/// Returns the scale of classifier-free guidance, which is 1 where there is none.
float true_cfg_of(const Settings& settings);

/// Warns of a negative prompt that has no effect.
void check_true_cfg(const Settings& settings, std::string_view model, Listener& listener);

/// Refuses a guidance_scale above 1, for a model whose transformer has no such input.
void refuse_guidance_scale(const Settings& settings, std::string_view model);

}  // namespace upslope

#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "upslope/io/config.h"
#include "upslope/options/settings.h"

namespace upslope {

/// diffusers' scheduler_config.json.
struct SchedulerConfig {
  /// Dynamic shifting: the logarithm of the shift is linear in the number of tokens, through these two points.
  struct ShiftByTokens {
    std::array<double, 2> tokens;
    std::array<double, 2> log_shifts;
  };

  Solver solver = Solver::unipc;
  double shift = 5;
  int64_t train_timesteps = 1000;
  int64_t order = 2;  // UniPC and DPM-Solver++ have an order from 1 to 3.
  std::optional<ShiftByTokens> dynamic{};
  std::optional<double> shift_above_480p{};
  std::optional<double> shift_terminal{};  // The sigmas are stretched to end at this one.

  static SchedulerConfig read(const Config& config);

  double shift_for(int64_t tokens, int64_t pixels_in_frame) const;
};

}  // namespace upslope

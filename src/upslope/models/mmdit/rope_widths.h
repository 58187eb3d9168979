#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "upslope/core/shape.h"
#include "upslope/io/config.h"

namespace upslope::mmdit {

/// Reads how many of a head's channels each axis of RoPE rotates. There must be as many axes as `usual` has. A message
/// calls the head's size `head_name`.
inline Shape read_rope_widths(const Config& config, const std::vector<int64_t>& usual, int64_t head_dim,
                              const char* key = "axes_dims_rope", std::string_view head_name = "attention_head_dim") {
  const std::vector<int64_t> axes = config.sizes(key, usual);
  config.require(axes.size() == usual.size() && std::reduce(axes.begin(), axes.end()) == head_dim &&
                     std::ranges::all_of(axes, [](int64_t width) { return width % 2 == 0; }),
                 key, fmt::format("{} even numbers that add up to {}", usual.size(), head_name));
  Shape widths;
  for (const int64_t width : axes) widths.push_back(width);
  return widths;
}

}  // namespace upslope::mmdit

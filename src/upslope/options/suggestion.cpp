#include "upslope/options/suggestion.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>

namespace upslope {
namespace {

/// Counts the insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      cost[i][j] =
          std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

/// Whether `part` is the start of `whole`, or its last words.
bool is_part(const std::string& part, const std::string& whole) {
  constexpr size_t shortest = 3;
  return part.size() >= shortest && (whole.starts_with(part) || whole.ends_with("_" + part));
}

}  // namespace

std::string nearest_name(std::string_view word, const std::vector<std::string>& names) {
  constexpr size_t longest_word = 80;
  std::string typed(word.substr(0, longest_word));
  std::ranges::transform(typed, typed.begin(), [](unsigned char c) { return std::tolower(c); });
  // Lower is likelier. Among equals, the first name wins.
  constexpr size_t unlikely = 6;
  const auto rank = [&](const std::string& name) -> size_t {
    const size_t distance = edit_distance(typed, name);
    const bool is_misspelt = distance <= (typed.size() + 1) / 3;
    if (is_misspelt && distance <= 2) return distance;
    if (is_part(typed, name)) return 3;
    if (is_misspelt && distance == 3 && name[0] == typed[0]) return 4;
    return is_part(name, typed) ? 5 : unlikely;
  };
  const auto nearest = std::ranges::min_element(names, {}, rank);
  return nearest == names.end() || rank(*nearest) == unlikely ? "" : *nearest;
}

std::string did_you_mean(std::string_view name, std::string_view prefix) {
  return name.empty() ? "" : fmt::format("Did you mean {}{}? ", prefix, name);
}

}  // namespace upslope

#include "upslope/io/lora/apply.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/lora/lora_file.h"
#include "upslope/io/lora/lora_target.h"

namespace upslope {
namespace {

std::string first_few(const Names& keys) {
  constexpr size_t most = 3;
  std::vector<std::string> shown;
  for (const std::string& key : keys) {
    shown.push_back(shown.size() < most ? quote(key) : "...");
    if (shown.size() > most) break;
  }
  return fmt::format("{}", fmt::join(shown, ", "));
}

/// Returns the components that an update is for, leaving out those that the model lacks or the user did not choose.
std::vector<std::string> components_for(const LoraUpdate& update, const ModelRequest::Lora& lora,
                                        const Components& components) {
  std::vector<std::string> names = update.components;
  std::erase_if(names, [&](const std::string& name) {
    if (!components.contains(name)) return true;
    return name.starts_with("transformer") && !lora.transformer.empty() && name != lora.transformer;
  });
  return names;
}

/// Says in a sentence which families but the `own` one the keys are most typical of. Empty if there are none.
std::string made_for(const LoraFile& file, const KnownFamilies& families, size_t own) {
  std::string keys = fmt::format("{}", fmt::join(file.keys, " "));
  std::ranges::replace(keys, '.', '_');
  std::vector<int64_t> scores;
  for (const KnownFamily& family : families) {
    scores.push_back(std::ranges::count_if(
        family.tables.lora_markers, [&](const std::string& marker) { return keys.find(marker) != std::string::npos; }));
  }
  const int64_t best = std::ranges::max(scores);
  std::vector<std::string> names;
  for (size_t i = 0; i < families.size(); ++i) {
    if (i != own && best > 0 && scores[i] == best) names.push_back(families[i].name);
  }
  if (names.empty()) return {};
  return fmt::format("It {} for {}, and this model is {}. ", scores[own] == best ? "may be" : "seems to be",
                     fmt::join(names, " or "), families[own].name);
}

}  // namespace

std::optional<std::string> apply_lora(const ModelRequest::Lora& lora, const KnownFamilies& families, size_t family,
                                      Components& components) {
  const std::string path = lora.file;
  require_input(std::isfinite(lora.strength), "the strength of {} is {}. Give a number, such as 1", path,
                lora.strength);
  require_input(lora.transformer.empty() ||
                    (lora.transformer.starts_with("transformer") && components.contains(lora.transformer)),
                "{} is for {}, which this model lacks. Use it with a model of two transformers", path,
                lora.transformer);
  const LoraFile& file = *lora.contents;
  require_input(
      !std::ranges::all_of(file.updates, &LoraUpdate::replaces),
      "none of the {} keys of {} is of a LoRA, DoRA, LoKr or LoHa ({}). Name a whole model's file with a flag "
      "such as --transformer",
      file.keys.size(), path, first_few({file.keys.begin(), file.keys.end()}));

  std::map<std::string, LoraTarget> targets;
  for (auto& [name, component] : components) targets.emplace(name, component);
  Names unmatched(file.keys.begin(), file.keys.end());
  Names skipped;
  std::string first_fault;
  for (const LoraUpdate& update : file.updates) {
    bool is_added = false;
    bool fits = true;
    for (const std::string& component : components_for(update, lora, components)) {
      LoraTarget& target = targets.at(component);
      const std::string fault = target.add(update, lora.strength);
      is_added = is_added || fault.empty();
      if (fault.empty() || target.is_for_missing_module(update)) continue;
      fits = false;
      if (first_fault.empty()) first_fault = fmt::format("{} {}. ", quote(update.layer), fault);
    }
    if (!fits) continue;
    for (const std::string& key : update.keys) unmatched.erase(key);
    if (!is_added) skipped.insert(update.keys.begin(), update.keys.end());
  }

  const size_t count = file.keys.size();
  if (!unmatched.empty()) first_fault += made_for(file, families, family);
  require_input(unmatched.size() + skipped.size() < count,
                "none of the {} keys of {} fits this model ({}). {}Use a LoRA made for this model and size", count,
                path, first_few({file.keys.begin(), file.keys.end()}), first_fault);
  require_input(
      unmatched.empty(),
      "{} of the {} keys of {} fit nothing in this model ({}). {}Use a whole LoRA made for this model and size",
      unmatched.size(), count, path, first_few(unmatched), first_fault);
  if (skipped.empty()) return {};
  return fmt::format("{} of the {} keys of {} are for {}a part that this model lacks, and are left out: {}",
                     skipped.size(), count, path, lora.transformer.empty() ? "" : "the other transformer or ",
                     first_few(skipped));
}

}  // namespace upslope

#include "upslope/io/lora/apply.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/lora/lora_file.h"

namespace upslope {
namespace {

std::string flattened(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

/// Finds a part's weights by their names in any layout.
class Target {
 public:
  explicit Target(Part& part) : tables_(tables_of(part.kind, names_in(part.weights))) {
    for (auto& [name, weight] : part.weights) weights_[flattened(name)] = &weight;
  }

  /// False, with nothing changed, where the update has no place.
  bool add(const LoraUpdate& update, float strength) const {
    for (const std::string& name : update.names) {
      for (const NameRules& table : tables_) {
        if (add_as(translate(name, table), update, strength * update.scale)) return true;
      }
    }
    return false;
  }

 private:
  static bool fits(const Shape& weight, const StoredRows& up, const std::optional<StoredTensor>& down) {
    if (!down) return up.fits(weight);
    return up.shape.rank() >= 2 && up.shape[0] == weight[0] && up.shape.without(0).count() == down->shape[0] &&
           down->shape.without(0).count() == weight.without(0).count();
  }

  // An update of a fused layer is cut by rows, and its pieces share the one `down`.
  bool add_as(const Translation& to, const LoraUpdate& update, float factor) const {
    StoredRows whole(update.up);
    whole.swaps_halves = to.change == Rule::Change::swap_halves;
    if (to.names.empty() || whole.shape.rank() == 0) return false;
    std::vector<std::pair<PartWeight*, StoredRows>> pieces;
    int64_t rows = 0;
    for (const std::string& name : to.names) {
      const auto found = weights_.find(flattened(name));
      if (found == weights_.end() || found->second->base.shape.rank() == 0) return false;
      const Shape& shape = found->second->base.shape;
      const StoredRows up = to.names.size() == 1 ? whole : whole.rows(rows, shape[0]);
      if (!fits(shape, up, update.down)) return false;
      rows += up.shape[0];
      pieces.emplace_back(found->second, up);
    }
    if (rows != whole.shape[0]) return false;
    if (factor == 0) return true;
    for (const auto& [weight, up] : pieces) weight->updates.push_back({factor, up, update.down});
    return true;
  }

  std::vector<NameRules> tables_;
  std::map<std::string, PartWeight*> weights_;
};

std::string first_few(const Names& keys) {
  constexpr size_t most = 3;
  std::vector<std::string> shown;
  for (const std::string& key : keys) {
    shown.push_back(shown.size() < most ? quote(key) : "...");
    if (shown.size() > most) break;
  }
  return fmt::format("{}", fmt::join(shown, ", "));
}

}  // namespace

std::optional<std::string> apply_lora(const ModelRequest::Lora& lora, Parts& parts) {
  const std::string path = lora.file;
  require_input(std::isfinite(lora.strength), "the strength of {} is {}. Give a number, such as 1", path,
                lora.strength);
  require_input(
      lora.transformer.empty() || (lora.transformer.starts_with("transformer") && parts.contains(lora.transformer)),
      "{} is for {}, which this model lacks. Use it with a model of two transformers", path, lora.transformer);
  std::map<std::string, Target> targets;
  for (auto& [name, part] : parts) {
    if (lora.transformer.empty() || name == lora.transformer || !name.starts_with("transformer"))
      targets.emplace(name, part);
  }

  const LoraFile file = read_lora(lora.file);
  Names unused(file.keys.begin(), file.keys.end());
  for (const LoraUpdate& update : file.updates) {
    for (const std::string& part : update.parts) {
      if (!targets.contains(part) || !targets.at(part).add(update, lora.strength)) continue;
      for (const std::string& key : update.keys) unused.erase(key);
    }
  }
  require_input(unused.size() < file.keys.size(),
                "none of the {} keys of {} fits this model ({}). Use a LoRA made for this model and size, and not a "
                "DoRA, LoKr or LoHa",
                file.keys.size(), path, first_few(unused));
  if (unused.empty()) return {};
  return fmt::format("{} of the {} keys of {} fit nothing in this model, and are left out: {}", unused.size(),
                     file.keys.size(), path, first_few(unused));
}

}  // namespace upslope

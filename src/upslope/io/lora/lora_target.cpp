#include "upslope/io/lora/lora_target.h"

#include <algorithm>

#include "upslope/core/error.h"

namespace upslope {
namespace {

std::string with_underscores(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

std::shared_ptr<const Weight> shared_weight(const std::optional<StoredTensor>& tensor) {
  return tensor ? std::make_shared<Weight>(tensor->weight()) : nullptr;
}

/// Returns the update's factors for the whole layer, without DoRA's magnitudes.
Weight::Update factors_of(const LoraUpdate& update, float factor) {
  Weight::Update factors{0, factor, shared_weight(update.up), shared_weight(update.down), update.kind};
  if (update.second) {
    factors.second_up = shared_weight(update.second->up);
    factors.second_down = shared_weight(update.second->down);
    factors.window.rows = update.up.shape[0] * update.second->up.shape[0];
  }
  return factors;
}

/// Returns the model's own weights, fused and ordered as the LoRA's layer has them.
Weight stacked_bases(std::span<ComponentWeight* const> pieces, bool swaps_halves) {
  std::vector<Weight> parts;
  for (const ComponentWeight* piece : pieces) {
    StoredRows base = piece->base;
    base.swaps_halves = base.swaps_halves != swaps_halves;
    parts.push_back(base.weight(base.shape));
  }
  return Weight::stack(parts);
}

void collect_tensors(const LoraUpdate& update, std::vector<StoredTensor>& tensors) {
  tensors.push_back(update.up);
  if (update.down) tensors.push_back(*update.down);
  if (update.second) tensors.push_back(update.second->up);
  if (update.second && update.second->down) tensors.push_back(*update.second->down);
  if (update.magnitudes) tensors.push_back(update.magnitudes->values);
}

}  // namespace

LoraTarget::LoraTarget(Component& component)
    : component_(&component), tables_(rules_of_all_layouts(component.architecture, names_in(component.weights))) {
  for (auto& [name, weight] : component.weights) {
    weights_[with_underscores(name)] = &weight;
    if (component.architecture != nullptr && weight.base.shape.rank() == 2) add_parts(name, weight);
  }
}

void LoraTarget::add_parts(const std::string& name, ComponentWeight& fused) {
  const std::vector<std::string> names = convert_key(name, component_->architecture->fused_layers).names;
  if (names.size() < 2) return;
  const std::vector<int64_t> rows = rows_of_parts(fused.base.shape[0], fused.base.shape[1], std::ssize(names));
  int64_t first = 0;
  for (size_t i = 0; i < rows.size(); first += rows[i++]) {
    parts_[with_underscores(names[i])] = {{&fused}, false, first, rows[i]};
  }
}

std::string LoraTarget::add(const LoraUpdate& update, float strength) {
  const Layer layer = layer_of(update);
  if (layer.pieces.empty()) return "names no layer of this model";
  if (layer.rows > 0 && (update.magnitudes || !(update.down || update.second))) {
    return "is a part of a fused layer, which cannot take a DoRA or a full delta";
  }
  LoraUpdate own = update;
  if (const Architecture* architecture = component_->architecture; architecture && architecture->adapt_lora) {
    architecture->adapt_lora(own, *layer.pieces[0], component_->weights);
  }
  if (!(own.down || own.second ? add_factored(layer, own, strength) : add_full_rank(layer, own, strength))) {
    Shape shape = layer.pieces[0]->base.shape.with(0, 0);
    for (const ComponentWeight* piece : layer.pieces) shape[0] += layer.rows_of(*piece);
    std::vector<StoredTensor> tensors;
    collect_tensors(update, tensors);
    std::string shapes;
    for (const StoredTensor& tensor : tensors)
      shapes += fmt::format("{}{}", shapes.empty() ? "" : " and ", tensor.shape);
    return fmt::format("is {}, but this model's weight is {}", shapes, shape);
  }
  for (ComponentWeight* piece : layer.pieces) {
    if (strength != 0) collect_tensors(own, piece->lora_tensors);
    if (update.replaces) continue;
    const std::string& first = changed_by_.emplace(std::pair{piece, layer.first_row}, update.layer).first->second;
    require_input(first == update.layer,
                  "{} holds both {} and {}, which are one layer of this model. Save each adapter to a file of its own",
                  update.up.file, quote(first), quote(update.layer));
  }
  return {};
}

bool LoraTarget::is_for_missing_module(const LoraUpdate& update) const {
  if (component_->architecture == nullptr) return false;
  const auto is_lacking = [&](const std::string& name) {
    return std::ranges::any_of(component_->architecture->optional_modules, [&](std::string_view module) {
      const auto is_in = [&](const auto& entry) { return entry.first.find(module) != std::string::npos; };
      return name.find(module) != std::string::npos && std::ranges::none_of(weights_, is_in);
    });
  };
  for (const std::string& name : update.names) {
    for (const RenameRules& table : tables_) {
      if (std::ranges::any_of(convert_key(name, table).names, is_lacking)) return true;
    }
  }
  return false;
}

ComponentWeight* LoraTarget::weight_named(const std::string& name) const {
  const auto found = weights_.find(with_underscores(name));
  return found != weights_.end() && found->second->base.shape.rank() > 0 ? found->second : nullptr;
}

LoraTarget::Layer LoraTarget::layer_of(const LoraUpdate& update) const {
  for (const std::string& name : update.names) {
    for (const RenameRules& table : tables_) {
      const ConvertedKey to = convert_key(name, table);
      Layer layer{{}, to.change == RenameRule::Change::swap_halves};
      for (const std::string& piece : to.names) layer.pieces.push_back(weight_named(piece));
      if (!layer.pieces.empty() && std::ranges::count(layer.pieces, nullptr) == 0) return layer;
    }
    if (const auto part = parts_.find(with_underscores(name)); part != parts_.end()) return part->second;
  }
  return {};
}

bool LoraTarget::add_full_rank(const Layer& layer, const LoraUpdate& update, float strength) {
  StoredRows whole(update.up);
  whole.swaps_halves = layer.swaps_halves;
  if (whole.shape.rank() == 0) return false;
  std::vector<StoredRows> cuts;
  int64_t rows = 0;
  for (const ComponentWeight* piece : layer.pieces) {
    cuts.push_back(layer.pieces.size() == 1 ? whole : whole.rows(rows, piece->base.shape[0]));
    if (!cuts.back().fits(piece->base.shape)) return false;
    rows += cuts.back().shape[0];
  }
  if (rows != whole.shape[0]) return false;
  for (size_t i = 0; strength != 0 && i < cuts.size(); ++i) {
    if (update.replaces) {
      layer.pieces[i]->base = cuts[i];
      layer.pieces[i]->is_replaced = true;
    } else {
      layer.pieces[i]->updates.emplace_back(ComponentWeight::Difference{strength * update.scale, cuts[i]});
    }
  }
  return true;
}

// An update of a fused layer is split by rows, and the parts share the factors that span its columns.
bool LoraTarget::add_factored(const Layer& layer, const LoraUpdate& update, float strength) {
  const std::optional<LoraMagnitudes>& dora = update.magnitudes;
  const bool blends = dora && dora->strength_blends;
  Weight::Update whole = factors_of(update, blends ? update.scale : strength * update.scale);
  int64_t rows = 0;
  for (const ComponentWeight* piece : layer.pieces) {
    if (!whole.fits(piece->base.shape.without(0).count())) return false;
    rows += layer.rows_of(*piece);
  }
  if (rows != whole.row_count()) return false;
  if (dora) {
    const Shape& shape = layer.pieces[0]->base.shape;
    if (shape.rank() < 2 || dora->values.shape.count() != (dora->of_inputs ? shape[1] : rows)) return false;
    whole.magnitudes = {
        std::make_shared<Weight>(dora->values.weight(dora->of_inputs ? Shape{1, shape[1]} : Shape{rows, 1})),
        std::make_shared<Weight>(stacked_bases(layer.pieces, layer.swaps_halves).with_update(whole)), dora->of_inputs,
        blends ? strength : 1};
  }
  if (strength == 0 || (whole.factor == 0 && !dora)) return true;
  int64_t start = 0;
  for (ComponentWeight* piece : layer.pieces) {
    const int64_t count = layer.rows_of(*piece);
    // This many rows move from the weight's start to its end.
    const int64_t moved = layer.swaps_halves ? count / 2 : 0;
    piece->updates.emplace_back(whole.rows(start + moved, count - moved, layer.first_row));
    if (moved > 0) piece->updates.emplace_back(whole.rows(start, moved, count - moved));
    start += count;
  }
  return true;
}

}  // namespace upslope

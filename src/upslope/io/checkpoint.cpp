#include "upslope/io/checkpoint.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/layouts/component_files.h"

namespace upslope {
namespace {

void require_finite_values(const StoredRows& piece) {
  require_input(piece.weight(piece.shape.rank() == 0 ? Shape{1} : piece.shape).is_finite(),
                "{} in {} holds a NaN or an infinity. Download or convert it again", piece.tensor.name,
                piece.tensor.file);
}

std::optional<Quantization> commonest_quantization(const ComponentWeights& weights) {
  std::map<Quantization, int64_t> values;
  for (const auto& [name, weight] : weights) {
    const StoredRows& stored = weight.base;
    if (stored.shape.rank() != 2 || (stored.tensor.dtype != "INT8" && stored.tensor.dtype != "F8_E4M3")) continue;
    if (const auto form = stored.tensor.weight().quantization()) values[*form] += stored.shape.count();
  }
  if (values.empty()) return std::nullopt;
  return std::ranges::max_element(values, {}, [](const auto& entry) { return entry.second; })->first;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, const std::string& stem, const Architecture* architecture)
    : Checkpoint(in_diffusers_names(read_component_folder(folder, stem), architecture), folder / "config.json") {}

Weight Checkpoint::take(const std::string& name, const Shape& shape) {
  const auto found = weights_.find(name);
  require_input(found != weights_.end(),
                "{} asks for {} {}, which the weights lack. Use the config and the weights of one model", config_, name,
                shape);
  const StoredRows& stored = found->second.base;
  require_input(stored.fits(shape), "{} in {} is {}, but {} asks for {}. Use the config and the weights of one model",
                name, stored.tensor.file, stored.shape, config_, shape);
  const std::scoped_lock lock(mutex_);
  taken_.insert(name);
  return found->second.weight(shape);
}

std::optional<Quantization> Checkpoint::quantization() const {
  std::call_once(has_quantization_, [&] { quantization_ = commonest_quantization(weights_); });
  return quantization_;
}

std::set<std::string> Checkpoint::taken() const {
  const std::scoped_lock lock(mutex_);
  return taken_;
}

void Checkpoint::require_all_taken(std::span<const std::string_view> unneeded) const {
  const std::set<std::string> used = taken();
  for (const auto& entry : weights_) {
    const std::string& name = entry.first;
    if (used.contains(name) || std::ranges::any_of(unneeded, [&](auto start) { return name.starts_with(start); })) {
      continue;
    }
    const StoredTensor& stored = entry.second.base.tensor;
    throw InputError("{} holds {}, for which {} has no place. Use the config and the weights of one model", stored.file,
                     quote(stored.name), config_);
  }
}

void Checkpoint::require_finite() const {
  for (const std::string& name : taken()) {
    throw_if_interrupted();
    const ComponentWeight& weight = weights_.at(name);
    require_finite_values(weight.base);
    for (const StoredTensor& tensor : weight.lora_tensors) require_finite_values(StoredRows(tensor));
  }
}

LoraChange Checkpoint::lora_change(const std::string& name) const {
  const auto found = weights_.find(name);
  if (found == weights_.end() || found->second.lora_tensors.empty()) return LoraChange::none;
  return found->second.is_replaced ? LoraChange::replaced : LoraChange::updated;
}

// Everything counts as fp32. A fused layer pads each update to all of its parts' rows, and merging holds a few copies
// of one such layer.
size_t Checkpoint::lora_bytes() const {
  constexpr int64_t most_fused = 3;
  constexpr int64_t merging_copies = 4;
  int64_t factors = 0;
  int64_t largest = 0;
  for (const auto& [name, weight] : weights_) {
    for (const StoredTensor& tensor : weight.lora_tensors) factors += tensor.shape.count();
    if (!weight.lora_tensors.empty()) largest = std::max(largest, weight.base.shape.count());
  }
  return static_cast<size_t>(most_fused * (factors + (merging_copies * largest))) * sizeof(float);
}

}  // namespace upslope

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

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, const std::string& stem, const Architecture* architecture)
    : Checkpoint(in_diffusers_names(read_component_folder(folder, stem), architecture), folder / "config.json") {}

bool Checkpoint::has_lora() const {
  return std::ranges::any_of(weights_, [](const auto& entry) { return !entry.second.updates.empty(); });
}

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

}  // namespace upslope

#include "upslope/nn/lora_swapper.h"

#include <algorithm>
#include <utility>

#include "upslope/core/copy.h"

namespace upslope::nn {
namespace {

constexpr size_t most_factor_bytes = size_t{2} << 30;

LoraChange greatest_change(const WeightSource& source, std::span<const std::string> names) {
  LoraChange greatest = LoraChange::none;
  for (const std::string& name : names) greatest = std::max(greatest, source.lora_change(name));
  return greatest;
}

}  // namespace

Weight LoraSwapper::take(const std::string& name, const Shape& shape) {
  if (is_loading_) unregistered_.insert(name);
  return source_->take(name, shape);
}

std::string LoraSwapper::registered(std::string name) {
  unregistered_.erase(name);
  return name;
}

void LoraSwapper::add(std::span<const Parameters> layers, const LinearShape& shape, const Linear& linear) {
  if (!is_loading_) return;
  LinearLayer layer{{layers.begin(), layers.end()}, shape, linear};
  for (const Parameters& part : layers) {
    layer.weights.push_back(registered(part.full_name("weight")));
    if (shape.bias) layer.biases.push_back(registered(part.full_name("bias")));
  }
  linears_.push_back(std::move(layer));
}

void LoraSwapper::add(const Parameters& parameters, std::string_view name, const Tensor& values) {
  if (!is_loading_) return;
  registered(parameters.full_name(name));
  precise_weights_.push_back({parameters, std::string(name), values});
}

Swap LoraSwapper::swap_to(WeightSource& source) {
  if (&source == source_) return Swap::in_place;
  const WeightSource& old = *std::exchange(source_, &source);
  const auto is_touched = [&](const std::string& name) {
    return old.lora_change(name) != LoraChange::none || source.lora_change(name) != LoraChange::none;
  };
  if (std::ranges::any_of(unregistered_, is_touched)) return Swap::refused;
  Swap outcome = Swap::in_place;
  for (const auto& [parameters, name, values] : precise_weights_) {
    if (!is_touched(parameters.full_name(name))) continue;
    if (values.identity().use_count() == 1) return Swap::refused;  // The model kept only what it derived from them.
    outcome = std::max(outcome, overwrite(values, parameters.precise(name, values.shape())));
  }
  for (LinearLayer& layer : linears_) {
    if (outcome == Swap::refused) break;
    if (std::ranges::none_of(layer.weights, is_touched) && std::ranges::none_of(layer.biases, is_touched)) continue;
    rebuilding_ = {&layer, greatest_change(old, layer.weights), greatest_change(source, layer.weights)};
    outcome = std::max(outcome, layer.linear.overwrite(Linear(layer.parameters, layer.shape)));
  }
  return outcome;
}

Matrix LoraSwapper::matrix(const Weight& weight, Placement placement) {
  if (is_loading_) return {weight, placement};
  const Matrix* const own = rebuilding_.layer->linear.weight_.get();
  const Tensor into = own != nullptr && own->is_whole() ? own->values() : Tensor();
  return pristine_of(weight, placement).with_updates(weight, into, &factors_);
}

Matrix LoraSwapper::pristine_of(const Weight& weight, Placement placement) {
  const auto [layer, before, after] = rebuilding_;
  if (after == LoraChange::replaced) return Matrix::pristine(weight, placement);
  if (layer->pristine) return *layer->pristine;
  const Matrix* const own = layer->linear.weight_.get();
  if (own != nullptr && !own->is_whole() && before != LoraChange::replaced) return own->without_updates();
  if (placement.device->traits().maps_weights) return Matrix::pristine(weight, placement);

  // A matrix that no LoRA has touched is pristine too, unless it has been unpacked or prepacked.
  const auto is_plain = [](const Weight::Slice& slice) { return slice.encoding == Encoding::plain; };
  const bool is_own_pristine = own != nullptr && before == LoraChange::none &&
                               std::ranges::all_of(weight.slices(), is_plain) && own->values().rank() == 2;
  const auto copy_of_own = [&] {
    const Tensor values(own->values().spec(), *placement.device);
    copy(own->values(), values);
    return Matrix(values);
  };
  Matrix made = is_own_pristine ? copy_of_own() : Matrix::pristine(weight, placement);
  if (pristine_bytes_ + made.bytes() <= pristine_limit_) {
    pristine_bytes_ += made.bytes();
    layer->pristine = made;
  }
  return made;
}

void LoraSwapper::limit_copies(size_t bytes) {
  const size_t for_factors = std::min(bytes / 8, most_factor_bytes);
  factors_.limit(for_factors);
  pristine_limit_ = bytes - for_factors;
  for (LinearLayer& layer : linears_) {
    if (pristine_bytes_ <= pristine_limit_ || !layer.pristine) continue;
    pristine_bytes_ -= layer.pristine->bytes();
    layer.pristine.reset();
  }
}

}  // namespace upslope::nn

#include "upslope/train/trained_transformers.h"

#include <algorithm>

#include "upslope/core/shape_device.h"

namespace upslope::train {

TrainedTransformers::TrainedTransformers(const Model& model, Placement placement, const TrainingConfig& config,
                                         std::span<const ContinuedLora> continued, Residency residency)
    : model_(&model),
      placement_(placement),
      is_in_int8_(config.quantize_base == BaseQuantization::int8),
      residency_(residency) {
  // A streamed block is not built until its first use, so the layers are found by loading all of them as shapes.
  ShapeDevice shapes(placement.device->traits());
  nn::BlockOffloader keeping_all({});
  for (const std::string& name : model.transformer_names()) {
    const size_t index = parts_.size();
    WeightSource& source = model.weights(name);
    const auto lora = continued.empty() ? std::nullopt : std::optional(continued[index]);
    parts_.push_back({TakenWeights(source), {source, residency.is_dry_run}, {config, *placement.device, index, lora}});
    Part& part = parts_.back();
    model.load(index, nn::Parameters(part.stored, {&shapes, placement.dtype}).trainable(part.chooser), keeping_all);
    part.stored.require_all_taken({});
    part.chooser.require_all_continued(part.stored.shapes());
  }
}

std::vector<LearnedWeight> TrainedTransformers::take_learned() {
  std::vector<LearnedWeight> weights;
  for (Part& part : parts_) std::ranges::move(part.chooser.take(), std::back_inserter(weights));
  std::ranges::reverse(weights);
  return weights;
}

void TrainedTransformers::load() {
  if (loaded_.size() == parts_.size()) return;
  unload();
  Device& device = *placement_.device;
  MemoryPool& pool = device.pool();
  const Residency::Reserved& reserved = residency_.reserved;
  pool.reserve(reserved.weights - std::min(reserved.weights, pool.statistics().in_use), device.stream());
  offloader_.emplace(
      nn::BlockOffloader::Options{.share = residency_.blocks, .keeps_rarely_used = residency_.rarely_used});
  for (Part& part : parts_) {
    WeightSource& source = is_in_int8_ ? static_cast<WeightSource&>(part.in_int8) : part.stored;
    const nn::Parameters parameters = nn::Parameters(source, placement_).trainable(part.chooser);
    loaded_.push_back(model_->load(loaded_.size(), parameters, *offloader_));
  }
  pool.reserve(reserved.step, device.stream());
  pool.reserve(reserved.on_copy_stream, device.copy_stream());
}

void TrainedTransformers::unload() {
  loaded_.clear();
  offloader_.reset();
  placement_.device->pool().trim();
}

}  // namespace upslope::train

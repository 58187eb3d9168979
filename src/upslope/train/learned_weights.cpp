#include "upslope/train/learned_weights.h"

#include <cmath>
#include <optional>

#include "upslope/core/error.h"
#include "upslope/nn/matrix.h"
#include "upslope/train/draws.h"

namespace upslope::train {

Tensor WeightChooser::add(const std::string& name, Weight start, DType dtype) {
  Tensor& values = tensors_[name];
  if (values) return values;
  values = Tensor({start.shape(), dtype}, *device_);
  weights_.push_back({name, values, std::move(start), transformer_});
  return values;
}

Tensor WeightChooser::trainable_weight(const std::string& name, const Weight& stored, DType dtype) {
  return config_->lora_rank == 0 ? add(name, stored, dtype) : Tensor();
}

nn::Adapter WeightChooser::adapter(const std::string& name, const Spec& matrix) {
  const auto known = adapters_.find(name);
  return known != adapters_.end() ? known->second : adapters_[name] = new_adapter(name, matrix);
}

nn::Adapter WeightChooser::new_adapter(const std::string& name, const Spec& matrix) {
  bool is_target = false;
  for (const std::string& target : config_->lora_target_modules) {
    if (!("." + name).ends_with("." + target)) continue;
    matched_.insert(target);
    is_target = true;
  }
  std::optional<Weight> adapted;
  if (continued_) {
    adapted = continued_->adapted->take(name + ".weight", matrix.shape);
    if (adapted->updates().empty()) adapted.reset();
    require_input(!adapted || is_target || config_->lora_target_modules.empty(),
                  "--lora {} changes {}, which --lora_target_modules leaves out. Add it, or leave that flag out",
                  continued_->file.string(), name);
  }
  if (!is_target && !adapted) return {};

  const auto scale = static_cast<float>(config_->lora_alpha / static_cast<double>(config_->lora_rank));
  auto [up, down] = adapted && continued_ ? continued_factors(continued_->file, name, *adapted, scale)
                                          : fresh_factors(name, matrix.shape);
  if (adapted) continued_weights_.insert(name + ".weight");
  return {.up = add(name + std::string(adapter_up_ending), std::move(up), matrix.dtype),
          .down = add(name + ".lora_A.weight", std::move(down), matrix.dtype),
          .scale = scale};
}

// As in PEFT, the down factor is initialised like a linear layer, and the up factor to zero.
std::pair<Weight, Weight> WeightChooser::fresh_factors(const std::string& name, const Shape& matrix) const {
  const Shape up = matrix.with(1, config_->lora_rank);
  const Shape down = matrix.with(0, config_->lora_rank);
  const uint64_t first =
      draw_bits(config_->seed, Draw::adapter, digest_of(LearnedWeight::unique_name(name, transformer_)));
  const double bound = 1 / std::sqrt(static_cast<double>(down[1]));
  std::vector<float> values(static_cast<size_t>(down.count()));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>(bound * ((2 * as_fraction(mixed(first + i))) - 1));
  return {{up, std::vector<float>(up.count())}, {down, std::move(values)}};
}

// The up factor absorbs the strength and any change of alpha, so that the first step sees the model that `generate`
// would.
std::pair<Weight, Weight> WeightChooser::continued_factors(const std::filesystem::path& file, const std::string& name,
                                                           const Weight& adapted, float scale) const {
  const Weight::Update& update = adapted.updates()[0];
  const int64_t rank = update.down ? update.down->shape()[0] : 1;
  const Shape up = adapted.shape().with(1, rank);
  const Shape down = adapted.shape().with(0, rank);
  require_input(adapted.updates().size() == 1 && update.down && update.up->shape().count() == up.count() &&
                    update.down->shape().count() == down.count(),
                "--lora {} cannot be continued: its change to {} is not one pair of factors. Give --lora_rank 0 to "
                "merge it and train all weights",
                file.string(), name);
  require_input(update.up->is_finite() && update.down->is_finite(),
                "--lora {} holds a NaN or an infinity for {}. Download or convert it again", file.string(), name);
  std::vector<float> ups = nn::load(*update.up, *device_, DType::f32).to_host();
  for (float& value : ups) value *= update.factor / scale;
  return {{up, std::move(ups)}, {down, nn::load(*update.down, *device_, DType::f32).to_host()}};
}

void WeightChooser::require_all_continued(const std::map<std::string, Shape>& weights) const {
  if (!continued_) return;
  for (const auto& [name, shape] : weights) {
    require_input(continued_weights_.contains(name) || continued_->adapted->take(name, shape).updates().empty(),
                  "--lora {} cannot be continued: it changes {}, which is no linear layer's weight. Give --lora_rank 0 "
                  "to merge it and train all weights",
                  continued_->file.string(), name);
  }
  require_input(!continued_weights_.empty(),
                "--lora {} changes nothing at this strength. Give another, or leave it out", continued_->file.string());
}

std::vector<LearnedWeight> WeightChooser::take() {
  for (const std::string& target : config_->lora_target_modules) {
    require_input(config_->lora_rank == 0 || matched_.contains(target),
                  "--lora_target_modules '{}' ends the name of no linear layer. Give diffusers' names, such as "
                  "to_q, to_k, to_v and to_out.0",
                  target);
  }
  return std::move(weights_);
}

}  // namespace upslope::train

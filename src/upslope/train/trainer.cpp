#include "upslope/train/trainer.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"

namespace upslope::train {
namespace {

void require_shareable(const Model& model, const TrainingConfig& config, const Clips& clips, int ulysses) {
  const Geometry geometry = model.geometry();
  int64_t fewest = INT64_MAX;
  for (const ClipInfo& clip : clips.infos()) {
    const int64_t latents = DataLoader::used_shape(clip.shape, config).without(1).count();
    fewest = std::min(fewest, latents / (geometry.patch * geometry.patch));
  }
  require_input(ulysses <= std::min(geometry.heads, fewest),
                "--ulysses_degree {} is too high: this model has {} heads, and the smallest clip {} tokens. Lower it, "
                "and give the other devices to --data_parallel_degree",
                ulysses, geometry.heads, fewest);
}

/// A dataset does not hold the pictures, without which such an encoder cannot encode the empty prompt.
void require_droppable_captions(const Model& model, const Clips& clips) {
  require_input(std::ranges::none_of(clips.infos(), &ClipInfo::is_pair) ||
                    std::ranges::none_of(model.own_inputs(), &InputSpec::is_in_prompt),
                "--training_cfg_rate cannot be used: the text encoder of {} reads each caption with its picture. Leave "
                "it out",
                model.name());
}

TrainingConfig checked(TrainingConfig config, const Model& model, DType dtype, const Clips& clips, const Mesh& mesh) {
  require_input(dtype != DType::f16, "--dtype fp16 cannot be trained in: its gradients underflow. Give bf16 or fp32");
  require_shareable(model, config, clips, mesh.parallel().ulysses);
  if (config.training_cfg_rate > 0) require_droppable_captions(model, clips);
  return config;
}

}  // namespace

Trainer::Trainer(const Model& model, Placement placement, TrainingConfig config, Clips& clips, const Mesh& mesh,
                 std::span<const ContinuedLora> continued, Residency residency)
    : model_(&model),
      device_(placement.device),
      dtype_(placement.dtype),
      continues_lora_(!continued.empty()),
      config_(checked(std::move(config), model, dtype_, clips, mesh)),
      clips_(&clips),
      mesh_(&mesh),
      loader_(model, clips, config_),
      transformers_(model, placement, config_, continued, residency),
      objective_(model, placement, mesh.ulysses(), config_, residency),
      optimiser_(transformers_.take_learned(), mesh.world(), *device_) {}

Tensor Trainer::add_gradients() {
  const int64_t count = config_.clips_in_a_step();
  const int64_t replicas = mesh_->parallel().data;
  const float weight = 1 / static_cast<float>(count * transformers_.size());
  Tensor loss = zeros({{1}, DType::f32}, *device_);
  for (int64_t i = mesh_->data_rank(); i < count; i += replicas) {
    const bool is_last = i + replicas >= count;
    const int64_t next = is_last ? count + mesh_->data_rank() : i + replicas;
    const Example example = loader_.take(position_.examples + i, position_.examples + next);
    for (size_t t = 0; t < transformers_.size(); ++t) {
      Tape tape;
      optimiser_.watch(tape, is_last && t + 1 == transformers_.size());
      loss = loss + objective_.loss(transformers_[t], example, example.sigmas[t], weight, &tape);
    }
  }
  return loss;
}

std::vector<float> Trainer::summed_over_ranks(const Tensor& own) const {
  if (world().size() > 1) world().all_reduce(own).wait();
  return own.to_host();
}

std::optional<double> Trainer::validation_loss() {
  const int64_t count = loader_.held_out_examples();
  if (count == 0) return std::nullopt;
  transformers_.load();
  const float weight = 1 / static_cast<float>(count * transformers_.size());
  Tensor loss = zeros({{1}, DType::f32}, *device_);
  for (int64_t i = mesh_->data_rank(); i < count; i += mesh_->parallel().data) {
    const Example example = loader_.held_out(i);
    for (size_t t = 0; t < transformers_.size(); ++t)
      loss = loss + objective_.loss(transformers_[t], example, example.sigmas[t], weight, nullptr);
  }
  const double mean = summed_over_ranks(loss)[0];
  require<Error>(std::isfinite(mean), "the validation loss is non-finite after step {}. Try a lower --learning_rate",
                 position_.steps);
  return mean;
}

StepReport Trainer::step(const std::function<bool()>& wants_stop) {
  transformers_.load();
  optimiser_.begin_step();
  const Tensor own_loss = add_gradients();
  const Tensor own_squares = optimiser_.finish_gradients();
  const Tensor stop = Tensor::from_host(std::array{wants_stop && wants_stop() ? 1.0F : 0.0F}, {1}, *device_);
  const std::vector<float> totals = summed_over_ranks(concatenate(std::array{own_loss, own_squares, stop}, 0));

  const StepReport report{position_.steps + 1, totals[0], std::sqrt(totals[1]), config_.rate_after(position_.steps),
                          totals[2] > 0};
  if (!std::isfinite(report.loss) || !std::isfinite(report.grad_norm)) {
    model_->require_finite("transformer");
    throw Error(
        "step {} has a non-finite loss or gradient (loss {}, gradient norm {}), and was not taken. Try a lower "
        "--learning_rate",
        report.step, report.loss, report.grad_norm);
  }
  const double factor =
      config_.max_grad_norm > 0 ? std::min(config_.max_grad_norm / (report.grad_norm + 1e-6), 1.0) : 1;
  optimiser_.update(report.step, report.learning_rate, config_.weight_decay, factor);
  position_ = {report.step, position_.examples + config_.clips_in_a_step()};
  return report;
}

}  // namespace upslope::train

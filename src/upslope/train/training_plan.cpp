#include "upslope/train/training_plan.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/shape_device.h"

namespace upslope::train {
namespace {

/// A weight takes two bytes to load, and two flops for each token. So a pass over this many tokens hides the transfer
/// of all blocks, on a card that does about 400 TFLOP/s and reads 25 GB/s from the host.
constexpr double tokens_to_hide_all_transfers = 16384;

class TrainingPlanner {
 public:
  TrainingPlanner(const Model& model, Placement placement, const TrainingDemand& demand, size_t room)
      : model_(&model), placement_(placement), demand_(&demand), room_(room) {
    const std::vector<ClipInfo>& infos = demand.clips->infos();
    const auto largest = std::ranges::max_element(infos, {}, &ClipInfo::tokens);
    largest_ = single_clip(demand.clips->read(largest - infos.begin()), largest->tokens);
    const Shape used = DataLoader::used_shape(largest->shape, *demand.config);
    tokens_on_a_rank_ = largest->tokens * used[2] / largest->shape[1] / demand.parallel.ulysses;
  }

  /// Returns the plan that keeps the most on the device, or if none fits, the one that needs the least.
  TrainingPlan fit(BaseQuantization form) const {
    if (!hides_activations()) {
      for (const bool products : {true, false}) {
        TrainingPlan whole{form, {.activations = SIZE_MAX, .products = products}};
        whole.residency.reserved = dry_run(form, whole.residency, /*takes_step=*/true).reserved();
        if (whole.in_pool() <= room_) return whole;
      }
    }
    const Usage usage = dry_run(form, {}, /*takes_step=*/true);
    const TrainingPlan resident{form, {.reserved = usage.reserved()}};
    if (resident.in_pool() <= room_ || demand_->config->lora_rank == 0) return resident;
    const Usage streamed = dry_run(form, {.blocks = 0, .rarely_used = false}, /*takes_step=*/true);
    Residency::Reserved reserved{with_gaps(streamed.weights), with_slack(std::min(usage.rest, streamed.rest)),
                                 room_for_transfers(usage.rest, streamed.rest)};
    TrainingPlan plan{form, {.blocks = 0, .rarely_used = false, .reserved = reserved}};
    if (plan.in_pool() >= resident.in_pool()) return resident;
    const auto take_if_it_fits = [&](double blocks) {
      reserved.weights = with_gaps(dry_run(form, {blocks}, /*takes_step=*/false).weights);
      if (reserved.total() <= room_) plan = {form, {.blocks = blocks, .reserved = reserved}};
    };
    take_if_it_fits(0);
    for (int halvings = 1; halvings <= 5 && plan.residency.rarely_used; ++halvings)
      take_if_it_fits(plan.residency.blocks + std::ldexp(1, -halvings));
    return plan;
  }

  bool hides_its_transfers(const TrainingPlan& plan) const {
    return plan.residency.rarely_used &&
           (1 - plan.residency.blocks) * tokens_to_hide_all_transfers <= static_cast<double>(tokens_on_a_rank_);
  }

  /// Where all blocks stay on the device, gives the room that is left to activations that would be offloaded.
  void keep_activations_that_fit(TrainingPlan& plan) const {
    const size_t spare = room_ - std::min(room_, plan.in_pool());
    const size_t slack = with_slack(spare) - spare;
    if (hides_activations() || plan.residency.blocks < 1 || plan.residency.activations > 0 || spare <= slack) return;
    plan.residency.activations = spare - slack;
    plan.residency.reserved.step += spare;
  }

 private:
  /// A short sequence's blocks are too quick to hide the transfer of their activations.
  bool hides_activations() const { return static_cast<double>(tokens_on_a_rank_) >= tokens_to_hide_all_transfers; }

  struct Usage {
    size_t weights;
    size_t rest;

    Residency::Reserved reserved() const { return {with_gaps(weights), with_slack(rest)}; }
  };

  Usage dry_run(BaseQuantization form, Residency residency, bool takes_step) const {
    TrainingConfig config = *demand_->config;
    config.quantize_base = form;
    config.train_batch_size = config.gradient_accumulation_steps = 1;
    config.training_cfg_rate = config.validation_split = 0;
    residency.is_dry_run = true;
    ShapeDevice shapes(placement_.device->traits());
    const Mesh stand_in(demand_->parallel);
    Trainer trainer(*model_, {&shapes, placement_.dtype}, config, *largest_, stand_in, demand_->continued, residency);
    trainer.transformers().load();
    const size_t weights = shapes.pool().statistics().in_use;
    shapes.pool().reset_peak();
    if (takes_step) trainer.step();
    return {weights, shapes.pool().statistics().peak_in_use - weights};
  }

  const Model* model_;
  Placement placement_;
  const TrainingDemand* demand_;
  size_t room_;
  std::unique_ptr<Clips> largest_;
  int64_t tokens_on_a_rank_;
};

}  // namespace

TrainingPlan plan_training(const Model& model, Placement placement, const TrainingDemand& demand,
                           AvailableMemory available) {
  const BaseQuantization asked = demand.config->quantize_base;
  const BaseQuantization first = asked == BaseQuantization::automatic ? BaseQuantization::none : asked;
  // There is nothing to choose if no weight is frozen, or if the weights stay in their files.
  const bool has_choices = demand.config->lora_rank > 0 && !placement.device->traits().maps_weights;
  if (!has_choices && !demand.budget) return {first};

  const size_t allowed = std::min(demand.budget.value_or(SIZE_MAX), available.free);
  const size_t room = allowed - std::min(allowed, available.overhead);
  const TrainingPlanner planner(model, placement, demand, room);
  TrainingPlan plan = planner.fit(first);
  if (has_choices && asked == BaseQuantization::automatic && !planner.hides_its_transfers(plan)) {
    const TrainingPlan in_int8 = planner.fit(BaseQuantization::int8);
    const auto kept = [&](const TrainingPlan& of) {
      return std::tuple(of.in_pool() <= room, of.residency.rarely_used, of.residency.blocks);
    };
    if (kept(in_int8) > kept(plan)) plan = in_int8;
  }
  if (!placement.device->traits().maps_weights) planner.keep_activations_that_fit(plan);
  // The prediction has some slack, so without a budget even a run that seems too large is tried.
  plan.bytes = plan.in_pool() + available.overhead;
  require_input(plan.in_pool() <= room || !demand.budget,
                "training needs {} with these clips, but --max_device_memory and the device allow {}. Allow that much, "
                "or use smaller or shorter clips, --recompute full or a --ulysses_degree",
                in_gibibytes(plan.bytes), in_gibibytes(allowed));
  return plan;
}

}  // namespace upslope::train

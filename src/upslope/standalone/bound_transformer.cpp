#include "upslope/standalone/bound_transformer.h"

#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/nn/patches.h"
#include "upslope/ops/layer_scope.h"

namespace upslope {
namespace {

void require_fitting(const Shape& latents, const Model& model) {
  const Geometry sizes = model.geometry();
  require(latents.rank() == 5 && latents[1] == sizes.channels && (model.makes_video() || latents[2] == 1),
          "the latents are {}, but this transformer takes [batch, {}, {}, height, width]", latents, sizes.channels,
          model.makes_video() ? "frames" : "1");
  const auto fits = [&](int64_t size, int64_t patch) {
    return size > 0 && size % patch == 0 && size / patch <= sizes.most_patches;
  };
  require(fits(latents[2], 1) && fits(latents[3], sizes.patch) && fits(latents[4], sizes.patch),
          "the latents are {}, but their height and width must be multiples of {}, with 1 to {} tokens along each axis",
          latents, sizes.patch, sizes.most_patches);
}

/// The memory planner's rule: a graph saves time only if the kernels are short, and must have room for its own memory.
bool gains_by_graph(const Denoiser& denoiser, const StandaloneTransformer::Options& options) {
  const auto [device, dtype] = options.placement;
  if (device->traits().maps_weights || options.mesh.stage().size() > 1 || options.resident_share < 1) return false;
  constexpr size_t hidden_states_in_a_pass = 16;
  const auto values = static_cast<size_t>(denoiser.sequence().all().count * denoiser.width());
  const size_t bytes = hidden_states_in_a_pass * values * size_of(dtype);
  return bytes < size_t{1} << 30 && 4 * bytes <= device->free_memory();
}

}  // namespace

BoundTransformer::BoundTransformer(std::shared_ptr<const StandaloneTransformer> loaded,
                                   const Conditioning& conditioning, const Shape& latents, Settings settings,
                                   bool may_use_graph, Listener& listener)
    : loaded_(std::move(loaded)), settings_(std::move(settings)) {
  const Model& model = loaded_->model();
  require_fitting(latents, model);
  settings_ = model.sized_for(latents, settings_);
  settings_.shortcuts = loaded_->shortcuts_for(settings_, listener);
  latents_ = model.latents(settings_)[0];

  // A denoiser may keep its conditioning, which the caller is free to change.
  Conditioning own;
  for (const auto& [key, x] : conditioning) copy(x, own[key] = Tensor({x.shape(), DType::f32}, x.device()));
  const LayerScope scope("transformer.conditions");
  denoiser_ = loaded_->transformer().bind(own, {latents_}, settings_);
  uses_graph_ = may_use_graph && gains_by_graph(*denoiser_, loaded_->options());
}

BoundTransformer::~BoundTransformer() {
  try {
    if (uses_graph_) loaded_->options().placement.device->compute_stream().synchronize();  // It may still be running.
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the device's next call reports it
  }
}

std::optional<int64_t> BoundTransformer::find_step(float timestep, int64_t first) const {
  constexpr float rounding = 1e-3F;  // A sampler's timestep may have been a sigma in fp32.
  for (int64_t step = first; step < std::ssize(settings_.timesteps); ++step) {
    if (std::abs(settings_.timesteps[step] - timestep) <= rounding) return step;
  }
  return {};
}

std::unique_ptr<StageRunner> BoundTransformer::make_runner(std::span<const float> timesteps, int64_t first) const {
  const Range steps{first, std::ssize(timesteps) - first};
  return std::make_unique<StageRunner>(denoiser_, loaded_->options().mesh,
                                       StageRunner::Options{.timesteps = timesteps,
                                                            .steps = steps,
                                                            .shortcuts = settings_.shortcuts,
                                                            .uses_graph = uses_graph_ && steps.count > 4});
}

std::pair<StageRunner*, int64_t> BoundTransformer::runner_for(float timestep) {
  std::optional<int64_t> step = find_step(timestep, step_ + 1);
  const bool repeats = scheduled_ && find_step(timestep, step_) == step_;
  if (!step && !repeats) {
    step = find_step(timestep, 0);
    if (step) {  // The sampler has started again, so the step cache holds another job's residuals.
      if (uses_graph_) loaded_->options().placement.device->stream().synchronize();
      scheduled_.reset();
    }
  }
  if (step) {
    if (!scheduled_) scheduled_ = make_runner(settings_.timesteps, *step);
    step_ = *step;
    return {scheduled_.get(), step_};
  }
  if (!alone_ || timestep != timestep_alone_) {
    alone_.reset();
    timestep_alone_ = timestep;
    alone_ = make_runner({&timestep_alone_, 1}, 0);
  }
  return {alone_.get(), 0};
}

void BoundTransformer::predict(const Tensor& latents, float timestep, const Tensor& velocity) {
  require(latents.shape() == latents_.shape, "the latents are {}, but were {}", latents.shape(), latents_.shape);
  require(std::isfinite(timestep), "the timestep is {}", timestep);
  const auto [runner, step] = runner_for(timestep);
  const Range own = runner->tokens_of(whole_sequence).within(runner->sequence().of(latents_.name));
  const Tensor patches = latents_.in_token_order(nn::patchify(cast(latents, DType::f32), latents_.patch));
  const int64_t computed_before = runner->computed();
  Tensor predicted = runner->run(own.of(patches, 1), step, whole_sequence);
  computed_ += runner->computed() - computed_before;

  if (const Mesh& mesh = loaded_->options().mesh; mesh.parallel().sequence() > 1) {
    const Tensor all = zeros({predicted.shape().with(1, patches.size(1)), DType::f32}, latents.device());
    if (mesh.tensor().rank() == 0) copy(predicted, own.of(all, 1));
    mesh.stage().all_reduce(all).wait();
    predicted = all;
  }
  copy(nn::unpatchify(latents_.in_row_major_order(predicted), velocity.shape(), latents_.patch), velocity);
}

}  // namespace upslope

#include "upslope/sampling/pipeline.h"

#include <algorithm>

#include "upslope/core/dispatch.h"
#include "upslope/core/error.h"
#include "upslope/core/stopwatch.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/ops/reduce.h"
#include "upslope/sampling/denoising_loop.h"
#include "upslope/sampling/given_latents.h"
#include "upslope/sampling/magcache.h"
#include "upslope/sampling/stage_scope.h"

namespace upslope {

namespace {

constexpr int64_t fewest_steps_for_a_graph = 5;  // Fewer steps do not repay its capture.

/// Returns the consecutive steps from `first` on that use one transformer, either all with classifier-free guidance or
/// all without.
Range uniform_steps(const Model& model, std::span<const float> timesteps, std::span<const Guidance> guidance,
                    int64_t first) {
  const auto kind = [&](int64_t step) {
    return std::pair(model.transformer_at(timesteps[step]), guidance[step].scale == 1);
  };
  Range steps{first, 1};
  while (steps.end() < std::ssize(timesteps) && kind(steps.end()) == kind(first)) ++steps.count;
  return steps;
}

/// Whether a single graph for each branch of guidance serves all steps.
bool has_one_graph(const Model& model, std::span<const float> timesteps, std::span<const Guidance> guidance) {
  const int64_t steps = std::ssize(timesteps);
  return !Observer::any() && steps >= fewest_steps_for_a_graph &&
         uniform_steps(model, timesteps, guidance, 0).count == steps;
}

/// Every rank takes all of the draws, so that a seed means the same on any number of ranks. A dry run has no generator.
Draws draws_from(std::optional<Noise>& generator, Device& device) {
  return Draws([&generator, &device](const Shape& shape) {
    return generator ? Tensor::from_host(generator->draw(shape.count()), shape, device)
                     : Tensor({shape, DType::f32}, device);
  });
}

}  // namespace

Pipeline::Pipeline(std::shared_ptr<const Model> model, Placement placement, Listener& listener, MemoryPlan plan,
                   Mesh mesh)
    : model_(std::move(model)), placement_(placement), listener_(&listener), plan_(plan), mesh_(std::move(mesh)) {}

void Pipeline::begin_job(Listener& listener, const MemoryPlan& plan) {
  if (!plan.stays_loaded || plan.bytes.decoding == 0) decoder_.reset();
  if (!plan.stays_loaded || plan.resident_share != plan_.resident_share || plan.unpacked_share != plan_.unpacked_share)
    unload_transformer();
  if (!plan.keeps_graphs || plan.bytes.steps != plan_.bytes.steps) graphs_.clear();
  listener_ = &listener;
  plan_ = plan;
  totals_ = {.parameter_bytes = transformer_ ? totals_.parameter_bytes : 0};
  limit_copies();
}

void Pipeline::change_loras(std::shared_ptr<const Model> model) {
  if (!model->shares("vae", *model_)) decoder_.reset();
  model_ = std::move(model);
}

void Pipeline::reserve(size_t bytes) { device().pool().reserve(bytes, device().stream()); }

void Pipeline::reserve_for_steps() {
  if (!graphs_.empty()) return;  // The graphs lie in the memory that an earlier prompt reserved.
  reserve(plan_.bytes.steps);
  device().pool().reserve(plan_.bytes.on_copy_stream, device().copy_stream());
}

void Pipeline::unreported(const std::function<void()>& work) {
  Listener nobody;
  const auto restore = [this, listener = std::exchange(listener_, &nobody), totals = totals_, declined = declined_] {
    listener_ = listener;
    totals_ = totals;
    declined_ = declined;
  };
  try {
    work();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

const TransformerModel& Pipeline::transformer(size_t index, std::optional<DType> quantize) {
  const bool replaces = transformer_ != nullptr;
  if (transformer_ && transformer_->index() == index && quantize_ == quantize) {
    limit_copies();
    if (!transformer_->is_of(*model_)) swap_loras();
    if (transformer_) return transformer_->get();
  }
  graphs_.clear();
  transformer_.reset();
  if (!replaces) device().pool().trim();
  StageScope stage(*this, Stage::load, model_->depth(index));
  reserve(plan_.bytes.weights);
  load_transformer(index, quantize, [&] { stage.advance(); });
  stage.finish();
  return transformer_->get();
}

void Pipeline::limit_copies() {
  if (!transformer_) return;
  const size_t encoders = resident_ != nullptr ? resident_->bytes() : 0;
  transformer_->limit_copies(plan_.bytes.spare - std::min(plan_.bytes.spare, encoders));
}

void Pipeline::swap_loras() {
  const Stopwatch clock;
  // An exception leaves the transformer half swapped, so it goes, and with it the graphs that read its tensors.
  std::unique_ptr<LoadedTransformer> swapping = std::move(transformer_);
  KeptGraphs graphs = std::exchange(graphs_, {});
  const nn::Swap outcome = swapping->swap_to(model_);
  if (outcome == nn::Swap::in_place) graphs_ = std::move(graphs);
  if (outcome != nn::Swap::refused) transformer_ = std::move(swapping);
  seconds(Stage::load) += clock.seconds();
}

void Pipeline::load_transformer(size_t index, std::optional<DType> quantize, std::function<void()> on_block) {
  Range blocks = stage_blocks(model_->depth(index), mesh_);
  if (mesh_.is_last_stage()) ++blocks.count;  // The head's modulation may be stored as one more block.
  transformer_ = std::make_unique<LoadedTransformer>(
      model_, index, placement_,
      nn::BlockOffloader::Options{plan_.resident_share, blocks, &mesh_.tensor(), quantize, std::move(on_block),
                                  plan_.unpacked_share, &mesh_.pipeline()});
  totals_.parameter_bytes = std::max(totals_.parameter_bytes, transformer_->parameter_bytes());
  quantize_ = quantize;
}

void Pipeline::unload_transformer() {
  graphs_.clear();
  transformer_.reset();
  device().pool().trim();
}

const Decoder& Pipeline::decoder() {
  if (!decoder_) {
    const Stopwatch clock;
    decoder_ = model_->vae().load_decoder(placement_);
    seconds(Stage::load) += clock.seconds();
  }
  return *decoder_;
}

std::unique_ptr<StageRunner> Pipeline::bind(const Settings& settings, const Encoded& encoded, Branch branch,
                                            std::span<const float> timesteps, Range steps, StageScope& stage) {
  const LayerScope scope("transformer.conditions");
  const ParallelConfig& parallel = mesh_.parallel();
  const float first = timesteps[steps.first];
  const size_t index = model_->transformer_at(first);
  const TransformerModel& loaded = transformer(index, settings.shortcuts.quantize);
  StageRunner::Options options{.timesteps = timesteps,
                               .steps = steps,
                               .shortcuts = settings.shortcuts,
                               .fit = model_->teacache(),
                               .uses_graph = plan_.uses_graph && steps.count >= fewest_steps_for_a_graph};
  options.magcache = magcache_schedule(*model_, settings, branch);
  if (on_residual_) options.on_residual = std::bind_front(on_residual_, branch);
  if (plan_.is_dry_run) options.shortcuts.dense_ratio = 0;  // Its few steps must count sparse attention's memory.
  // Accelerators run asynchronously, so their progress is reported per step, not per block.
  if (device().traits().maps_weights && parallel.pipeline_patches == 1) {
    const int64_t branches = model_->guidance(settings, first).scale == 1 || parallel.cfg > 1 ? 1 : 2;
    const double share = 1.0 / static_cast<double>((branches * model_->depth(index)) + 1);
    options.after_block = [&stage, share] { stage.advance(share); };
  }
  Conditioning conditioning = to_device(branch == conditional ? encoded.prompt : encoded.negative_prompt, device());
  conditioning.merge(to_device(encoded.inputs, device()));
  std::unique_ptr<Denoiser> denoiser = loaded.bind(conditioning, model_->latents(settings), settings);
  totals_.tokens = std::max(totals_.tokens, denoiser->sequence().all().count);
  return std::make_unique<StageRunner>(std::move(denoiser), mesh_, options);
}

LatentState::Start Pipeline::start_of(const Settings& settings, const HostConditioning& inputs,
                                      const Noise::OnDraw& on_draw) const {
  std::optional<Noise> generator;
  if (!plan_.is_dry_run) generator.emplace(settings.seed, on_draw);
  Draws draws = draws_from(generator, device());
  const Conditioning encoded = to_device(inputs, device());
  InitLatents init = model_->init_latents(encoded, settings, draws);
  const LatentSpecs specs = model_->latents(settings);
  Schedule schedule = model_->schedule(settings);
  if (encoded.contains(given_latents_key)) {
    init.noise = model_->from_stored(encoded.at(given_latents_key), specs);
    schedule.starts_from_noise = true;
  }
  const auto fresh_noise = [this, generator, specs]() mutable {
    Draws later = draws_from(generator, device());
    return model_->draw_noise(specs, later);
  };
  return {specs, model_->scheduler(settings), std::move(schedule), std::move(init), fresh_noise, &device()};
}

Weight Pipeline::denoise(const Settings& settings, const Encoded& encoded, const AfterStep& on_step,
                         const Noise::OnDraw& on_draw) {
  const Schedule schedule = model_->schedule(settings);
  const std::span<const float> timesteps = schedule.timesteps;
  std::vector<Guidance> guidance;
  for (const float timestep : timesteps) guidance.push_back(model_->guidance(settings, timestep));
  if (!plan_.keeps_transformer) decoder_.reset();
  transformer(model_->transformer_at(timesteps[0]), settings.shortcuts.quantize);
  StageScope stage(*this, Stage::denoise, std::ssize(timesteps));
  const bool keeps_graphs = plan_.keeps_graphs && has_one_graph(*model_, timesteps, guidance);
  keeps_graphs ? graphs_.begin_prompt(settings) : graphs_.clear();
  reserve_for_steps();

  LatentState::Start start = start_of(settings, encoded.inputs, on_draw);
  start.predicts_original_sample = on_step != nullptr;
  Encoded with_draws = encoded;
  for (const auto& [key, x] : to_host(start.init.conditioning)) with_draws.inputs.insert_or_assign(key, x);
  std::unique_ptr<LatentState> latents;
  const auto after_step = [&](int64_t step) {
    const auto check = [&] {
      if (!all_finite(latents->of(whole_sequence)))
        fail_on_non_finite(fmt::format("the latents after step {}", step + 1), "transformer");
    };
    on_step ? on_step({check, [&] { return latents->pred_original_sample(mesh_); }}) : check();
    listener_->steps_done(step + 1);
    stage.reach(static_cast<double>(step + 1));
  };
  const auto runner_for = [&](Branch branch, Range steps) -> std::shared_ptr<StageRunner> {
    const auto bound = [&] { return bind(settings, with_draws, branch, timesteps, steps, stage); };
    return keeps_graphs ? graphs_.runner(branch, device(), bound) : bound();
  };
  for (Range steps; steps.end() < std::ssize(timesteps);) {
    steps = uniform_steps(*model_, timesteps, guidance, steps.end());
    std::array<std::shared_ptr<StageRunner>, 2> runners;
    const auto own = static_cast<Branch>(mesh_.cfg().rank());
    runners[own] = runner_for(own, steps);
    if (guidance[steps.first].scale != 1 && mesh_.cfg().size() == 1)
      runners[unconditional] = runner_for(unconditional, steps);
    if (!latents) {
      latents = std::make_unique<LatentState>(start, *runners[own], mesh_.parallel().pipeline_patches);
      start.init = {};
      device().stream().synchronize();
      listener_->steps_done(0);
    }

    constexpr int64_t steps_in_a_dry_run = 4;  // By then, samplers and caches hold all of their state.
    const Range taken{steps.first, plan_.is_dry_run ? std::min(steps.count, steps_in_a_dry_run) : steps.count};
    const double sent_before = mesh_.bytes_sent();
    const std::array<StageRunner*, 2> own_runners{runners[0].get(), runners[1].get()};
    DenoisingLoop(mesh_, {taken, guidance, settings.shortcuts.negative_every, own_runners, latents.get(), placement_,
                          plan_.overlaps_cfg_passes, after_step})
        .run();
    totals_.step_bytes_sent += mesh_.bytes_sent() - sent_before;
    for (const auto& runner : runners) totals_.passes += runner ? runner->computed() : 0;
  }
  const Tensor stored = model_->to_stored(latents->gathered(mesh_));
  Weight result(stored.shape(), stored.to_host());
  stage.finish();
  return result;
}

void Pipeline::fail_on_non_finite(std::string_view what, std::string_view suspects) const {
  model_->require_finite(suspects);
  throw Error("non-finite values (NaN or infinity) appeared in {}, although the weights are finite. {}", what,
              placement_.dtype == DType::f16 ? "fp16 overflows easily: try --dtype bf16"
                                             : "Try a lower --guidance_scale, or --dtype fp32");
}

}  // namespace upslope

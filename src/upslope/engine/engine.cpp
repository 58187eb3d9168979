#include "upslope/engine/engine.h"

#include <algorithm>

#include "upslope/core/interrupt.h"
#include "upslope/core/stopwatch.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/preview.h"
#include "upslope/io/json.h"
#include "upslope/parallel/host_values.h"
#include "upslope/sampling/given_latents.h"

namespace upslope {
namespace {

/// Prompts are encoded this many at a time, so that their encodings take bounded memory.
constexpr size_t prompts_in_a_round = 32;
constexpr size_t remembered_plans = 256;

void report_plan(const MemoryPlan& plan, Listener& listener) {
  if (plan.resident_share < 1) {
    listener.note(
        fmt::format("To fit the device, {:.0f}% of the blocks stream from the host", 100 * (1 - plan.resident_share)));
  }
  if (const int64_t strips = std::max(plan.encoder_strips, plan.decoder_strips); strips > 1) {
    listener.note(fmt::format("To fit the device, the VAE works in {} strips", strips));
  }
}

/// A device that maps weights loads a layer for nothing and finishes each op before it returns, and one that streams
/// blocks has better uses for its memory.
size_t spare_for_encoders(const Device& device, const MemoryPlan& memory) {
  return !device.traits().maps_weights && memory.resident_share == 1 ? memory.bytes.spare : 0;
}

template <class Hook, class... Values>
void call_if_set(const Hook& hook, const Values&... values) {
  if (hook) hook(values...);
}

}  // namespace

/// Runs one job. It relays the pipeline's progress to the caller's listener, and checks for cancellation as it does.
class Engine::Run final : public Listener {
 public:
  Run(Engine& engine, const std::shared_ptr<const Model>& model, const JobPlan& plan, Listener& listener,
      const Hooks& hooks)
      : engine_(&engine),
        mesh_(&engine.mesh_),
        model_(model),
        plan_(&plan),
        listener_(&listener),
        hooks_(mesh_->world().rank() == 0 ? hooks : Hooks()),
        barrier_(engine.options_.hosts) {}

  JobReport execute() {
    const Stopwatch checking;
    MemoryPlan memory;
    barrier_.attempt([&] { memory = engine_->dry_run(model_, *plan_); });
    sync();
    report_plan(memory, *listener_);
    engine_->fit_encoders(*model_, memory);
    pipeline_ = &engine_->pipeline_for(model_, memory, *this);
    pipeline_->watch_residuals(hooks_.on_residual);
    const size_t prompts = plan_->settings.prompt.size();
    if (!engine_->options_.is_for_one_job || prompts > round_size()) pipeline_->keep_encoders_in(engine_->encoders_);
    has_room_for_previews_ = memory.keeps_transformer && !plan_->outputs_latents;
    const double checked = checking.seconds();

    if (const std::optional<Weight>& saved = plan_->saved_latents) {
      for (size_t i = 0; i < prompts; ++i) deliver(i, saved->rows(static_cast<int64_t>(i), 1));
    } else {
      // The decoder is loaded first, or its weights would fragment the memory that the steps reuse.
      const bool has_more_steps = prompts > 1 || !engine_->options_.is_for_one_job;
      if (!plan_->outputs_latents && memory.keeps_transformer && has_more_steps) pipeline_->decoder();
      generate();
    }
    barrier_.sync();
    return make_report(checked);
  }

  bool has_aborted() const { return barrier_.has_aborted(); }

  void progress(Stage stage, double done, int64_t total) override {
    if (mesh_->world().size() == 1) throw_if_cancelled();
    listener_->progress(stage, done, total);
  }
  void steps_done(int64_t count) override { listener_->steps_done(count); }
  void note(std::string_view message) override { listener_->note(message); }
  void warn(const Message& message) override { listener_->warn(message); }

 private:
  Device& device() const { return *engine_->placement_.device; }
  size_t round_size() const { return prompts_in_a_round * mesh_->parallel().data; }
  ConditioningCache::Request request() const { return {model_, plan_, pipeline_}; }

  void throw_if_cancelled() const {
    if (hooks_.is_cancelled && hooks_.is_cancelled()) throw Cancelled();
  }

  bool sync(bool vote = false) {
    barrier_.attempt([&] { throw_if_cancelled(); });
    return barrier_.sync(vote);
  }

  /// Returns the callback for cancellation and previews. It is null unless all ranks take each step together.
  Pipeline::AfterStep after_step() {
    const ParallelConfig& parallel = mesh_->parallel();
    if (engine_->options_.is_for_one_job || parallel.pipeline > 1 || parallel.data > 1) return nullptr;
    return [this](const Pipeline::StepView& step) {
      encode_next_job();
      barrier_.attempt(step.require_finite);
      if (!sync(has_room_for_previews_ && hooks_.wants_preview && hooks_.wants_preview())) return;
      const Tensor latents = model_->to_decoded(step.pred_original_sample(), plan_->settings);
      if (hooks_.on_preview) barrier_.attempt([&] { hooks_.on_preview(preview_of(latents, pipeline_->decoder())); });
    };
  }

  /// Leaves the next job's first prompt in the cache. The step's work has been queued, but not yet waited for.
  void encode_next_job() {
    const MemoryPlan& memory = pipeline_->plan();
    if (!hooks_.next_job || mesh_->world().size() > 1 || spare_for_encoders(device(), memory) == 0) return;
    const JobPlan* const next = hooks_.next_job();
    if (next == nullptr) return;
    hooks_.next_job = nullptr;
    const Settings& settings = next->settings;
    // Encoding for a transformer in another form would unload this one.
    if (next->saved_latents || settings.shortcuts.quantize != plan_->settings.shortcuts.quantize) return;
    try {
      if (engine_->dry_run(model_, *next).bytes.encoding > memory.bytes.encoding) return;
      std::vector texts{settings.prompt[0]};
      if (model_->is_guided(settings)) texts.push_back(settings.negative_prompt);
      pipeline_->unreported([&] { engine_->conditioning_.encode_prompts(texts, {model_, next, pipeline_}); });
    } catch (const Interrupted&) {
      throw;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The next job meets this error again, and reports it as its own.
    }
  }

  Noise::OnDraw on_draw(size_t prompt) const {
    return hooks_.on_noise ? std::bind_front(hooks_.on_noise, static_cast<int64_t>(prompt)) : Noise::OnDraw();
  }

  HostConditioning with_latents(HostConditioning inputs, size_t prompt) const {
    if (hooks_.first_latents) inputs.merge(to_host({{given_latents_key, hooks_.first_latents(prompt)}}));
    return inputs;
  }

  // The data-parallel replicas take the prompts in turn, and each result is broadcast to all ranks.
  void generate() {
    const Settings& settings = plan_->settings;
    const auto own = static_cast<size_t>(mesh_->data_rank());
    const HostConditioning inputs =
        own < settings.prompt.size() ? engine_->conditioning_.encode_inputs(request()) : HostConditioning();
    const size_t round = round_size();
    for (size_t start = 0; start < settings.prompt.size(); start += round) {
      generate_round(start, std::min(start + round, settings.prompt.size()), inputs);
    }
  }

  void generate_round(size_t start, size_t end, const HostConditioning& inputs) {
    const Settings& settings = plan_->settings;
    const auto replicas = static_cast<size_t>(mesh_->parallel().data);
    const auto own = static_cast<size_t>(mesh_->data_rank());
    std::vector<std::string> texts;
    for (size_t i = start + own; i < end; i += replicas) {
      if (std::ranges::count(texts, settings.prompt[i]) == 0) texts.push_back(settings.prompt[i]);
    }
    if (!texts.empty() && model_->is_guided(settings)) texts.push_back(settings.negative_prompt);
    const std::vector<HostConditioning> encoded =
        texts.empty() ? std::vector<HostConditioning>() : engine_->conditioning_.encode_prompts(texts, request());

    for (size_t first = start; first < end; first += replicas) {
      std::optional<Weight> made;
      if (first + own < end) {
        const auto text = std::ranges::find(texts, settings.prompt[first + own]) - texts.begin();
        made = pipeline_->denoise(settings.part(first + own, 1),
                                  {encoded[text], encoded.back(), with_latents(inputs, first + own)}, after_step(),
                                  on_draw(first + own));
      }
      const bool is_last = end == settings.prompt.size();
      const bool unloads = is_last ? engine_->options_.is_for_one_job : !pipeline_->plan().stays_loaded;
      if (first + replicas >= end && unloads) pipeline_->unload_transformer();
      for (size_t i = first; i < std::min(first + replicas, end); ++i) {
        const int maker = static_cast<int>(i - first) * mesh_->parallel().replica();
        const auto latents = broadcast_from(maker, made, mesh_->world(), device());
        if (!latents) continue;
        barrier_.attempt([&] { call_if_set(hooks_.on_latents, *latents); });
        deliver(i, *latents);
      }
    }
  }

  void deliver(size_t index, const Weight& latents) {
    sync();
    const auto hand_over = [&](std::span<const float> values) {
      barrier_.attempt([&] { call_if_set(hooks_.on_values, values); });
    };
    if (!plan_->outputs_latents) {
      pipeline_->decode(latents, plan_->settings, hand_over);
    } else if (hooks_.on_values) {
      hand_over(latents.upload(device(), DType::f32).to_host());
    }
    barrier_.attempt([&] { call_if_set(hooks_.on_prompt_done, index); });
  }

  JobReport make_report(double checking_seconds) const {
    const Pipeline::Totals& totals = pipeline_->totals();
    const auto of_all = [&](auto own) { return all_gather_scalar(static_cast<double>(own), mesh_->world(), device()); };
    JobReport report{.seconds = totals.seconds, .passes = totals.passes};
    report.seconds[static_cast<size_t>(Stage::load)] += checking_seconds;
    report.parameter_bytes = static_cast<size_t>(std::ranges::max(of_all(totals.parameter_bytes)));
    report.peak_memory_bytes = static_cast<size_t>(std::ranges::max(of_all(device().peak_memory())));
    for (const double bytes : of_all(totals.step_bytes_sent)) report.step_bytes_sent += bytes;
    return report;
  }

  Engine* engine_;
  const Mesh* mesh_;
  std::shared_ptr<const Model> model_;
  const JobPlan* plan_;
  Listener* listener_;
  Hooks hooks_;
  FailureBarrier barrier_;
  Pipeline* pipeline_ = nullptr;
  bool has_room_for_previews_ = false;
};

Engine::Engine(Placement placement, Mesh mesh, Options options)
    : placement_(placement),
      mesh_(std::move(mesh)),
      options_(options),
      available_(AvailableMemory::of(*placement.device, options.ranks_on_device, mesh_)),
      conditioning_(options.is_for_one_job ? 0 : options.cached_bytes),
      plans_(remembered_plans) {
  require(mesh_.world().size() == 1 || options.hosts != nullptr || options.is_for_one_job,
          "an engine with several ranks and several jobs needs their hosts");
}

Engine::~Engine() = default;

MemoryPlan Engine::dry_run(const std::shared_ptr<const Model>& model, const JobPlan& plan) {
  // LoRAs were checked as they were applied, so they need no dry run of their own where there is room for any.
  if (model->base()) {
    MemoryPlan memory = dry_run(model->base(), plan);
    if (const size_t more = model->lora_bytes(); more <= memory.bytes.spare) {
      memory.bytes.spare -= more;
      return memory;
    }
  }
  const auto prompts = static_cast<int64_t>(std::min(prompts_in_a_round, plan.settings.prompt.size()) + 1);
  const MemoryDemand demand{.settings = &plan.settings,
                            .inputs = &plan.inputs,
                            .prompts = plan.saved_latents ? 0 : prompts,
                            .decodes = !plan.outputs_latents,
                            .budget = plan.max_device_memory};
  Settings sizes = plan.settings;
  sizes.max_sequence_length = model->most_prompt_tokens(plan.settings);
  sizes.prompt.clear();
  sizes.negative_prompt.clear();
  sizes.seed = 0;
  sizes.guidance_scale = 0;  // Only the steps that it guides matter.
  std::vector<bool> guided;
  for (const float timestep : model->schedule(plan.settings).timesteps)
    guided.push_back(model->guidance(plan.settings, timestep).scale != 1);
  Json pictures;
  for (const auto& [name, given] : plan.inputs) pictures[name] = sizes_of(given);
  const std::string job =
      fmt::format("{} {}", fmt::ptr(model.get()),
                  Json{sizes, guided, demand.prompts, pictures, demand.decodes, demand.budget.value_or(0)}.dump());
  {
    const std::scoped_lock lock(mutex_);
    if (const auto planned = plans_.find(job); planned && planned->model.lock() == model) return planned->memory;
  }
  const MemoryPlan memory = plan_memory(model, placement_, demand, available_, mesh_);
  const std::scoped_lock lock(mutex_);
  plans_.add(job, {model, memory}, 1);
  return memory;
}

void Engine::fit_encoders(const Model& model, const MemoryPlan& memory) {
  const MemoryPlan::Bytes& bytes = memory.bytes;
  encoders_.begin_job(model, *placement_.device,
                      {.weights = bytes.weights,
                       .spare = spare_for_encoders(*placement_.device, memory),
                       .layer = bytes.encoding,
                       .working = bytes.steps + bytes.on_copy_stream + bytes.decoding});
}

Pipeline& Engine::pipeline_for(const std::shared_ptr<const Model>& model, const MemoryPlan& memory,
                               Listener& listener) {
  if (model_ && model->has_base_of(*model_)) {
    pipeline_->change_loras(model);
    model_ = model;
    pipeline_->begin_job(listener, memory);
    return *pipeline_;
  }
  if (pipeline_) {
    pipeline_.reset();
    placement_.device->pool().trim();
  }
  pipeline_ = std::make_unique<Pipeline>(model, placement_, listener, memory, mesh_);
  model_ = model;
  return *pipeline_;
}

void Engine::load(const std::shared_ptr<const Model>& model, std::optional<size_t> max_device_memory,
                  Listener& listener, std::optional<DType> quantize) {
  // The plan is for a small job, since the model's default one may not fit where others do.
  JobPlan plan{.settings = model->defaults(), .max_device_memory = max_device_memory};
  plan.settings.prompt = {""};
  plan.settings.shortcuts.quantize = quantize;
  plan.settings.height = std::min<int64_t>(plan.settings.height, 256);
  plan.settings.width = std::min<int64_t>(plan.settings.width, 256);
  const Geometry geometry = model->geometry();
  plan.settings.num_frames = plan.settings.count_of("last_image") > 0 ? geometry.temporal_scale + 1 : 1;
  for (int64_t* side : {&plan.settings.height, &plan.settings.width}) {
    *side = std::min(*side, geometry.most_patches * geometry.patch * geometry.spatial_scale);
  }
  Listener nobody;
  plan.settings = model->fit(plan.settings, nobody);
  plan.inputs = model->blank_inputs(plan.settings);
  for (const InputSpec& input : model->own_inputs()) {
    if (!input.is_required) plan.inputs.erase(input.name);
  }

  const MemoryPlan memory = dry_run(model, plan);
  fit_encoders(*model, memory);
  Pipeline& pipeline = pipeline_for(model, memory, listener);
  pipeline.decoder();
  if (memory.stays_loaded) pipeline.transformer(0, quantize);
}

JobReport Engine::run(const std::shared_ptr<const Model>& model, const JobPlan& plan, Listener& listener,
                      const Hooks& hooks) {
  require<Error>(is_usable_, "the ranks are out of step since a job failed");
  Run run(*this, model, plan, listener, hooks);
  try {
    return run.execute();
  } catch (...) {
    is_usable_ = mesh_.world().size() == 1 || run.has_aborted();
    throw;
  }
}

}  // namespace upslope

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "degree_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "report.h"
#include "sample_inputs.h"
#include "training_flags.h"
#include "upslope/core/error.h"
#include "upslope/core/profiler.h"
#include "upslope/engine/job_plan.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/models/registry.h"
#include "upslope/planning/memory_planner.h"
#include "upslope/sampling/noise.h"
#include "upslope/train/trainer.h"

namespace upslope::cli {
namespace {

constexpr size_t prompt_tokens = 128;  // Wan's own example prompts have about this length.

double teraflops(double flops, double seconds) { return flops / seconds / 1e12; }

Json counts_between(KernelCounts before, const KernelCounts& after) {
  Json kernels = Json::object();
  KernelCount total;
  for (const auto& [name, count] : after) {
    const KernelCount more{count.launches - before[name].launches, count.bytes - before[name].bytes};
    if (more.launches > 0) kernels[name] = {{"launches", more.launches}, {"bytes", more.bytes}};
    total = {total.launches + more.launches, total.bytes + more.bytes};
  }
  return {{"launches", total.launches}, {"bytes", total.bytes}, {"kernels", kernels}};
}

/// Times the runs between calls of steps_done(): the warm-ups, the repeats, and on an accelerator two more for the
/// profile, since timing each op slows the whole. The first of those warms up the ops that otherwise share a launch.
class Timer final : public Listener {
 public:
  Timer(const Arguments& arguments, Device& device)
      : device_(&device),
        warmups_(arguments.whole("warmups", 1, 0, 1000)),
        timed_until_(warmups_ + arguments.whole("repeats", 3, 1, 1000)) {}

  int64_t runs() const { return timed_until_ + (device_->traits().maps_weights ? 0 : 2); }

  void steps_done(int64_t count) override {
    device_->stream().synchronize();
    if (count > warmups_ && count <= timed_until_) seconds_.push_back(clock_.seconds());
    if (count <= timed_until_) kernels_before_ = std::exchange(kernels_, device_->diagnostics().kernels);
    if (profiler_) rows_ = profiler_->rows();
    count < runs() && count >= std::min(timed_until_, runs() - 1) ? static_cast<void>(profiler_.emplace())
                                                                  : profiler_.reset();
    clock_ = {};
  }

  Json of(const std::function<void()>& work) {
    steps_done(0);
    for (int64_t i = 1; i <= runs(); ++i) {
      work();
      steps_done(i);
    }
    return result();
  }

  Json result() const {
    std::vector<double> sorted = seconds_;
    std::ranges::sort(sorted);
    const double median = sorted[sorted.size() / 2];
    Json ops = Json::array();
    double flops = 0;
    for (const Profiler::Row& row : rows_) {
      flops += row.flops;
      ops.push_back({{"op", row.op},
                     {"composed", row.composed},
                     {"calls", row.calls},
                     {"seconds", row.seconds},
                     {"tflops", teraflops(row.flops, row.seconds)}});
    }
    Json result{{"seconds", median},
                {"runs", seconds_},
                {"tflops", teraflops(flops, median)},
                {"peak_memory_bytes", device_->peak_memory()},
                {"ops", ops}};
    if (kernels_) result["emulated"] = counts_between(kernels_before_.value_or(KernelCounts()), *kernels_);
    return result;
  }

 private:
  Device* device_;
  int64_t warmups_;
  int64_t timed_until_;
  Stopwatch clock_;
  std::vector<double> seconds_;
  std::optional<Profiler> profiler_;
  std::vector<Profiler::Row> rows_;
  std::optional<KernelCounts> kernels_before_;  // These are the counts before the last timed run.
  std::optional<KernelCounts> kernels_;
};

struct Bench {
  using Open = std::function<std::shared_ptr<const Model>(RandomModelOptions)>;

  Json encode(Timer& timer) const {
    const auto model = open({});
    Pipeline pipeline(model, rank_context->placement, timer, {}, rank_context->mesh);
    const Inputs inputs = sample_inputs(*model, settings);
    return timer.of([&] { pipeline.encode_prompts(settings.prompt, inputs, settings); });
  }

  /// Each timed run is one denoising step.
  Json denoise(Timer& timer) const {
    // The encoders' random weights would outweigh the transformer's, so they are cut to one layer and freed afterwards.
    const auto model = open({});
    const Pipeline::Encoded encoded = [&] {
      Pipeline encoders(open({.layers = 1}), rank_context->placement, timer);
      return encode_sample(encoders, *model, settings);
    }();
    Settings steps = settings;
    steps.num_inference_steps = timer.runs();
    steps.timesteps.clear();
    const Inputs inputs = sample_inputs(*model, settings);
    const auto available =
        AvailableMemory::of(*rank_context->placement.device, rank_context->ranks_on_device, rank_context->mesh);
    const MemoryPlan plan = plan_memory(open({.is_blank = true}), rank_context->placement,
                                        {&steps, &inputs, 1, false, budget}, available, rank_context->mesh);
    Pipeline pipeline(model, rank_context->placement, timer, plan, rank_context->mesh);
    pipeline.denoise(steps, encoded);
    Json result = timer.result();
    result["tokens"] = pipeline.totals().tokens;
    result["resident_share"] = plan.resident_share;
    result["unpacked_share"] = plan.unpacked_share;
    result["parameter_memory_bytes"] = pipeline.totals().parameter_bytes;
    return result;
  }

  Json decode(Timer& timer) const {
    const auto model = open({});
    Pipeline pipeline(model, rank_context->placement, timer, {}, rank_context->mesh);
    const Shape shape = stored_shape(*model, settings);
    const Weight latents(shape, Noise(settings.seed).draw(shape.count()));
    pipeline.decoder();
    return timer.of([&] { pipeline.decode(latents, settings, [](auto /*frame*/) {}); });
  }

  /// Each timed run is one training step on one clip, which all ranks share through Ulysses.
  Json train(Timer& timer) const {
    const auto model = open({});
    const auto clips = train::random_clips(*model, settings, prompt_tokens);
    const Mesh mesh({.ulysses = rank_context->mesh.world().size()}, rank_context->mesh.world());
    train::Trainer trainer(*model, rank_context->placement, config, *clips, mesh);
    return timer.of([&] { trainer.step(); });
  }

  Open open;
  Settings settings;
  const RankContext* rank_context;
  std::optional<size_t> budget;
  train::TrainingConfig config;
};

void print_counts(std::string_view name, const Json& counts) {
  fmt::print("\n{}: {} kernels, which move {}. These are an emulator's counts, and no times\n", name,
             counts["launches"].get<int64_t>(), bytes_text(counts["bytes"].get<size_t>()));
  fmt::print("  {:<26} {:>8} {:>11}\n", "kernel", "launches", "bytes");
  for (const auto& [kernel, count] : counts["kernels"].items()) {
    fmt::print("  {:<26} {:>8} {:>11}\n", kernel, count["launches"].get<int64_t>(),
               bytes_text(count["bytes"].get<size_t>()));
  }
  std::fflush(stdout);
}

void print_times(std::string_view name, const Json& stage) {
  const auto seconds = stage["seconds"].get<double>();
  fmt::print("\n{}: {:.1f} ms, {:.4g} TFLOP/s, peak memory so far {}\n", name, seconds * 1000,
             stage["tflops"].get<double>(), bytes_text(stage["peak_memory_bytes"].get<size_t>()));
  fmt::print("  {:<26} {:>6} {:>11} {:>6} {:>8}\n", "op", "calls", "ms", "share", "TFLOP/s");
  for (const Json& op : stage["ops"]) {
    const auto spent = op["seconds"].get<double>();
    const auto rate = op["tflops"].get<double>();
    fmt::print("  {:<26} {:>6} {:>11.2f} {:>5.1f}% {:>8}\n",
               op["op"].get<std::string>() + (op["composed"].get<bool>() ? " (composed)" : ""),
               op["calls"].get<int64_t>(), spent * 1000, 100 * spent / seconds,
               rate > 0 ? fmt::format("{:.4g}", rate) : "");
  }
  std::fflush(stdout);
}

SettingsTable bench_options() { return shared_options().named({"guidance_scale", "max_sequence_length"}); }

void bench(const Arguments& arguments) {
  const std::string name = arguments.text("model", "wan-1.3b");
  const std::vector<std::string> names = random_model_names();
  const bool is_random = std::ranges::count(names, name) > 0;
  std::error_code unreadable;
  require_input(is_random || std::filesystem::is_directory(name, unreadable),
                "--model {} is unknown. Give a model's folder, or one of {}", name, fmt::join(names, ", "));
  require_input(is_random || !arguments.has("layers"),
                "--layers applies to models with random weights only. Leave it out");
  require_input(is_random || !arguments.has("weight_format"),
                "--weight_format applies to models with random weights only. Leave it out");
  const std::map<std::string, Encoding> encodings{{"bf16", Encoding::plain},
                                                  {"fp8", Encoding::fp8_e4m3},
                                                  {"int8_convrot", Encoding::int8},
                                                  {"q4_0", Encoding::q4_0}};
  const Encoding encoding = encodings.at(arguments.choice("weight_format", {"bf16", "fp8", "int8_convrot", "q4_0"}));
  Console console;
  // The model is opened anew for each stage, so that one stage's weights do not count towards the next one's memory.
  const Bench::Open open = [&](RandomModelOptions options) {
    if (!options.layers && arguments.has("layers")) options.layers = arguments.whole("layers", 1, 1, 1000);
    options.encoding = encoding;
    return is_random ? open_random_model(name, options) : read_model(arguments, console);
  };

  const std::map<std::string, Json (Bench::*)(Timer&) const> known{
      {"encode", &Bench::encode}, {"denoise", &Bench::denoise}, {"decode", &Bench::decode}, {"train", &Bench::train}};
  const auto stages =
      arguments.has("stages") ? arguments.list("stages") : std::vector<std::string>{"denoise", "decode", "encode"};
  for (const std::string& stage : stages) {
    require_input(known.contains(stage), "--stages '{}' is unknown. Give any of encode, denoise, decode and train",
                  stage);
  }
  const auto model = open({});
  Settings settings = model->defaults();
  settings.prompt = {sample_prompt(prompt_tokens)};
  // The model's own options are read too, since a second transformer's scale follows guidance_scale.
  model->options().read(Arguments(Arguments::Values{{"guidance_scale", {arguments.text("guidance_scale", "0")}}}),
                        settings);
  bench_options().read(arguments, settings);
  const auto workload = [&](DType dtype) {
    Settings sized = settings;
    size_options().read(arguments, sized);
    const auto blank = is_random ? open_random_model(name, {.is_blank = true, .encoding = encoding}) : model;
    sized = model->fit(sized, console);
    return Workload::of(blank, sized, model->blank_inputs(sized), dtype);
  };
  start_ranks_if_asked(arguments, workload);
  const RankContext rank_context = join_parallel_job(arguments, workload, console);
  const Placement placement = rank_context.placement;
  const DeviceTraits& traits = placement.device->traits();
  if (traits.maps_weights && settings.num_frames > 17) {  // On a CPU, the full size would take hours.
    settings.width = 480;
    settings.height = 272;
    settings.num_frames = 17;
  }
  size_options().read(arguments, settings);
  settings = with_shortcuts(arguments, *model, model->fit(settings, console), placement, rank_context.mesh.parallel(),
                            console);
  console.say(fmt::format("{}{} on {} ({}) in {}: {}x{}, {} frames; denoise is one step of {}", model->name(),
                          is_random ? " with random weights" : "", traits.name, traits.description, placement.dtype,
                          settings.width, settings.height, settings.num_frames,
                          model->guidance(settings, 1000).scale == 1 ? "one pass" : "two passes"));

  Json json{{"model", name},
            {"random_weights", is_random},
            {"device", traits.name},
            {"hardware", traits.description},
            {"dtype", format_as(placement.dtype)},
            {"ranks", rank_context.mesh.world().size()},
            {"height", settings.height},
            {"layers", model->depth(0)},
            {"width", settings.width},
            {"num_frames", settings.num_frames}};
  json.update(Json(settings.shortcuts));
  const Bench bench{open, settings, &rank_context, arguments.bytes("max_device_memory"),
                    read_training_config(arguments, 1)};
  const bool reports = rank_context.mesh.world().rank() == 0;
  for (const std::string& stage : stages) {
    Timer timer(arguments, *placement.device);
    const Json& result = json["stages"][stage] = std::invoke(known.at(stage), bench, timer);
    placement.device->pool().trim();
    if (!reports || arguments.has("json")) continue;
    const std::string title =
        result.contains("tokens") ? fmt::format("{}, {} tokens", stage, result["tokens"].get<int64_t>()) : stage;
    result.contains("emulated") ? print_counts(title, result["emulated"]) : print_times(title, result);
  }
  if (reports && arguments.has("json")) print_report(json);
}

}  // namespace

Command bench_command() {
  const Flags own{
      {"stages", "STAGE", "Any of denoise, decode, encode and train; by default, all but train", Flag::Takes::several},
      {"layers", "N", "Cut each stack of a random model to this many blocks"},
      {"weight_format", "NAME", "How a random transformer is stored: bf16 (the default), fp8, int8_convrot or q4_0"},
      {"warmups", "N", "The runs of each stage that are not timed; 1 by default"},
      {"repeats", "N", "The timed runs, of which the median is shown; 3 by default"}};
  const Flags training =
      in_group("For --stages train", train::training_options().named({"lora_rank", "recompute"}).flags());
  const std::string models =
      fmt::format("A model's folder, or a model with random weights, which is wan-1.3b by default: {}",
                  fmt::join(random_model_names(), ", "));
  return {.name = "bench",
          .help =
              "Time a real-size model on random weights, by stage and by op. A step has one pass unless "
              "--guidance_scale is given",
          .examples = {"--model small-wan", "--model flux-dev --stages denoise --quantize fp8"},
          .flags = own + in_group("", bench_options().flags()) + size_options().flags() + model_flags(models) +
                   device_flags() + training + shortcut_flags() + degree_flags() + rank_flags() + json_flag(),
          .run = bench};
}

}  // namespace upslope::cli

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "bench_quality.h"
#include "bench_timer.h"
#include "degree_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "report.h"
#include "sample_inputs.h"
#include "training_flags.h"
#include "upslope/core/error.h"
#include "upslope/engine/job_plan.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/models/registry.h"
#include "upslope/planning/memory_planner.h"
#include "upslope/sampling/noise.h"
#include "upslope/train/training_plan.h"

namespace upslope::cli {
namespace {

constexpr size_t prompt_tokens = 128;  // Wan's own example prompts have about this length.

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
    steps.shortcuts.dense_ratio = dense_ratio;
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
    const Placement placement = rank_context->placement;
    train::TrainingConfig config = read_training_config(*arguments, *model);
    const train::TrainingPlan plan =
        train::plan_training(*model, placement, {&config, clips.get(), mesh.parallel(), {}, budget},
                             AvailableMemory::of(*placement.device, rank_context->ranks_on_device, mesh));
    config.quantize_base = plan.quantize_base;
    train::Trainer trainer(*model, placement, config, *clips, mesh, {}, plan.residency);
    trainer.transformers().load();
    Json result = timer.of([&] { trainer.step(); });
    result.update({{"quantize_base", Json(config)["quantize_base"]}, {"resident_share", plan.residency.blocks}});
    return result;
  }

  Open open;
  Settings settings;
  const RankContext* rank_context;
  std::optional<size_t> budget;
  const Arguments* arguments;
  double dense_ratio;  // This is 0 unless it is given, so that every timed step is a sparse one.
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

void refuse_flags_of_random_weights(const Arguments& arguments) {
  for (const char* flag : {"layers", "weight_format"})
    require_input(!arguments.has(flag), "--{} applies to models with random weights only. Leave it out", flag);
}

Encoding read_weight_format(const Arguments& arguments) {
  const std::map<std::string, Encoding> encodings{{"bf16", Encoding::plain},
                                                  {"fp8", Encoding::fp8_e4m3},
                                                  {"int8_convrot", Encoding::int8},
                                                  {"q4_0", Encoding::q4_0}};
  return encodings.at(arguments.choice("weight_format", {"bf16", "fp8", "int8_convrot", "q4_0"}));
}

void bench_stages(const Arguments& arguments) {
  const std::string name = arguments.text("model", "wan-1.3b");
  const std::vector<std::string> names = random_model_names();
  const bool is_random = std::ranges::count(names, name) > 0;
  std::error_code unreadable;
  require_input(is_random || std::filesystem::is_directory(name, unreadable),
                "--model {} is unknown. Give a model's folder, or one of {}", name, fmt::join(names, ", "));
  if (!is_random) refuse_flags_of_random_weights(arguments);
  const Encoding encoding = read_weight_format(arguments);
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
  const Bench bench{open,          settings,
                    &rank_context, arguments.bytes("max_device_memory"),
                    &arguments,    arguments.number("dense_ratio", 0)};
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

Flags timing_flags() {
  const Flags own{
      {"stages", "STAGE", "Any of denoise, decode, encode and train; by default, all but train", Flag::Takes::several},
      {"layers", "N", "Cut each stack of a random model to this many blocks"},
      {"weight_format", "NAME", "How a random transformer is stored: bf16 (the default), fp8, int8_convrot or q4_0"},
      {"warmups", "N", "The runs of each stage that are not timed; 1 by default"},
      {"repeats", "N", "The timed runs, of which the median is shown; 3 by default"}};
  const Flags training = in_group("For --stages train",
                                  train::training_options().named({"lora_rank", "recompute", "quantize_base"}).flags());
  return own + training;
}

void bench(const Arguments& arguments) {
  const bool is_of_quality = arguments.has("quality");
  const Flags of_ranks = without(degree_flags(), {"num_pipeline_patch", "warmup_steps"}) + rank_flags();
  for (const Flag& flag : is_of_quality ? timing_flags() + of_ranks : quality_flags()) {
    require_option(!arguments.has(flag.name), "{} {} --quality", Field{flag.name},
                   is_of_quality ? "cannot be used with" : "needs");
  }
  is_of_quality ? bench_quality(arguments) : bench_stages(arguments);
}

}  // namespace

Command bench_command() {
  const Flag quality{
      "quality", "",
      "Measure a preset's or a shortcut's PSNR and speed-up against the exact result, on real weights and "
      "one device. The default model is then the bundled one",
      Flag::Takes::nothing};
  const std::string models =
      fmt::format("A model's folder, or a model with random weights, which is wan-1.3b by default: {}",
                  fmt::join(random_model_names(), ", "));
  return {.name = "bench",
          .help =
              "Time a real-size model on random weights, by stage and by op. A step has one pass unless "
              "--guidance_scale is given. Or measure what a shortcut costs in quality",
          .examples = {"--model small-wan", "--model flux-dev --stages denoise --quantize fp8",
                       "--quality --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --preset fast"},
          .flags = Flags{quality} + timing_flags() + in_group("", bench_options().flags()) + size_options().flags() +
                   model_flags(models) + device_flags() + shortcut_flags() + quality_flags() + degree_flags() +
                   rank_flags() + json_flag(),
          .run = bench};
}

}  // namespace upslope::cli

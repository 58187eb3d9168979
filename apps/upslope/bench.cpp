#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "model_flags.h"
#include "sample_inputs.h"
#include "upslope/core/error.h"
#include "upslope/core/profiler.h"
#include "upslope/io/json.h"
#include "upslope/models/registry.h"
#include "upslope/pipelines/noise.h"
#include "upslope/pipelines/runner.h"

namespace upslope::cli {
namespace {

constexpr size_t prompt_tokens = 128;  // about the length of Wan's own example prompts

double teraflops(double flops, double seconds) { return flops / seconds / 1e12; }

class Bench {
 public:
  using Open = std::function<std::shared_ptr<const Model>(std::optional<int64_t> layers)>;

  Bench(const Arguments& arguments, Open open, Settings settings, Placement placement)
      : open_(std::move(open)),
        settings_(std::move(settings)),
        placement_(placement),
        budget_(arguments.bytes("max_device_memory")),
        warmups_(arguments.whole("warmups", 1, 0, 1000)),
        repeats_(arguments.whole("repeats", 3, 1, 1000)) {}

  Json encode() {
    Pipeline pipeline(open_({}), placement_, nobody_);
    return measure([&] { pipeline.encode(settings_.prompt, settings_); });
  }

  /// One pass. A guided step has two.
  Json denoise() {
    Pipeline encoders(open_(1), placement_, nobody_);
    const auto model = open_({});
    const Pipeline::Inputs inputs = sample_inputs(encoders, *model, settings_);
    const MemoryPlan plan =
        MemoryPlan::make(model, placement_, {&settings_, 1, inputs.image.latents.has_value(), false, budget_});
    Pipeline pipeline(model, placement_, nobody_, plan);
    const Network& network = pipeline.network(0);
    pipeline.make_room_for_steps();

    Device& device = *placement_.device;
    const Tensor latents = noise(*model);
    LocalAttention attention;
    const std::array timesteps{500.0F};
    Runner runner(network.bind({inputs.prompt.on(device), inputs.image.on(device), latents.shape(), timesteps,
                                settings_.guidance_scale, settings_.max_sequence_length, &attention}),
                  {.replays = plan.replays && warmups_ > 1});
    Json result = measure([&] { runner.velocity(latents, 0); });
    result["resident_share"] = plan.resident_share;
    return result;
  }

  Json decode() {
    const auto model = open_({});
    Pipeline pipeline(model, placement_, nobody_);
    const Tensor stored = model->to_stored(noise(*model));
    const Weight latents(stored.shape(), stored.to_host());
    pipeline.decoder();
    return measure([&] { pipeline.decode(latents, settings_, [](auto /*frame*/) {}); });
  }

 private:
  Tensor noise(const Model& model) const {
    const Shape shape = model.latent_shape(settings_);
    return Tensor::from_host(Noise(settings_.seed).draw(shape.count()), shape, *placement_.device);
  }

  /// The median run, and the profile of one. On a card that is a further run, since timing each op slows the whole.
  Json measure(const std::function<void()>& work) const {
    Device& device = *placement_.device;
    for (int64_t i = 0; i < warmups_; ++i) work();
    std::vector<double> runs;
    std::optional<Profiler> profiler;
    for (int64_t i = 0; i < repeats_; ++i) {
      device.stream().synchronize();
      if (device.traits().maps_weights) profiler.emplace();
      const Stopwatch clock;
      work();
      device.stream().synchronize();
      runs.push_back(clock.seconds());
    }
    if (!profiler) {
      profiler.emplace();
      work();
    }
    const Json all = runs;
    std::ranges::sort(runs);
    const double median = runs[runs.size() / 2];

    Json ops = Json::array();
    double flops = 0;
    for (const Profiler::Row& row : profiler->rows()) {
      flops += row.flops;
      ops.push_back({{"op", row.op},
                     {"composed", row.composed},
                     {"calls", row.calls},
                     {"seconds", row.seconds},
                     {"tflops", teraflops(row.flops, row.seconds)}});
    }
    return {{"seconds", median},
            {"runs", all},
            {"tflops", teraflops(flops, median)},
            {"peak_memory_bytes", device.peak_memory()},
            {"ops", ops}};
  }

  Open open_;
  Settings settings_;
  Placement placement_;
  std::optional<size_t> budget_;
  int64_t warmups_;
  int64_t repeats_;
  Listener nobody_;
};

void print_stage(std::string_view name, const Json& stage) {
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

void bench(const Arguments& arguments) {
  const std::string name = arguments.text("model", "wan-1.3b");
  const std::vector<std::string> names = random_model_names();
  const bool is_random = std::ranges::count(names, name) > 0;
  std::error_code unreadable;
  require_input(is_random || std::filesystem::is_directory(name, unreadable),
                "--model {} is unknown. Give a model's folder, or one of {}", name, fmt::join(names, ", "));
  require_input(is_random || !arguments.has("layers"),
                "--layers applies to models with random weights only. Leave it out");
  Console console;
  // Opened anew for each stage, so that one stage's weights do not count towards the next one's memory.
  const Bench::Open open = [&](std::optional<int64_t> layers) {
    if (!layers && arguments.has("layers")) layers = arguments.whole("layers", 1, 1, 1000);
    return is_random ? open_random_model(name, {.layers = layers}) : read_model(arguments, console);
  };

  const std::map<std::string, Json (Bench::*)()> known{
      {"encode", &Bench::encode}, {"denoise", &Bench::denoise}, {"decode", &Bench::decode}};
  const auto stages =
      arguments.has("stages") ? arguments.list("stages") : std::vector<std::string>{"denoise", "decode", "encode"};
  for (const std::string& stage : stages) {
    require_input(known.contains(stage), "--stages '{}' is unknown. Give any of encode, denoise and decode", stage);
  }
  const auto model = open({});
  const Placement placement = read_placement(arguments);
  const DeviceTraits& traits = placement.device->traits();
  Settings settings = model->defaults();
  settings.prompt = {sample_prompt(prompt_tokens)};
  if (traits.maps_weights && settings.num_frames > 17) {  // in host memory, the full size would take hours
    settings.width = 480;
    settings.height = 272;
    settings.num_frames = 17;
  }
  read_size(arguments, settings);
  settings = model->fit(settings, console);
  console.say(fmt::format("{}{} on {} ({}) in {}: {}x{}, {} frames; denoise is one pass", model->name(),
                          is_random ? " with random weights" : "", traits.name, traits.description, placement.dtype,
                          settings.width, settings.height, settings.num_frames));

  Json json{{"model", name},
            {"random_weights", is_random},
            {"device", traits.name},
            {"hardware", traits.description},
            {"dtype", format_as(placement.dtype)},
            {"height", settings.height},
            {"layers", model->depth(0)},
            {"width", settings.width},
            {"num_frames", settings.num_frames}};
  for (const std::string& stage : stages) {
    json["stages"][stage] = std::invoke(known.at(stage), Bench(arguments, open, settings, placement));
    placement.device->pool().trim();
    if (!arguments.has("json")) print_stage(stage, json["stages"][stage]);
  }
  if (arguments.has("json")) fmt::print("{}\n", json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

Command bench_command() {
  return {.name = "bench",
          .help = "Time a real-size model on random weights, by stage and by op",
          .flags = with_model_flags(with_shared_flags({
              {"model", "NAME", "wan-1.3b (the default), wan-14b, flux-dev, sd3-medium and others, or a folder"},
              {"stages", "STAGE", "Any of denoise, decode and encode; all by default", Flag::Takes::several},
              {"layers", "N", "Cuts each of a random model's stacks to this many blocks"},
              {"warmups", "N", "Runs of each stage that are not timed; 1 by default"},
              {"repeats", "N", "Timed runs, of which the median is shown; 3 by default"},
          })),
          .run = bench};
}

}  // namespace upslope::cli

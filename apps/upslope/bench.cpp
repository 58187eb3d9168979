#include <algorithm>
#include <functional>

#include "command.h"
#include "console.h"
#include "upslope/core/error.h"
#include "upslope/core/profiler.h"
#include "upslope/io/json.h"
#include "upslope/pipelines/noise.h"
#include "upslope/pipelines/runner.h"
#include "upslope/pipelines/wan_pipeline.h"

namespace upslope::cli {
namespace {

constexpr int64_t prompt_tokens = 128;  // about the length of Wan's own example prompts

double teraflops(double flops, double seconds) { return flops / seconds / 1e12; }

class Bench {
 public:
  Bench(const Arguments& arguments, WanModel model, Settings settings, Placement placement)
      : model_(std::move(model)),
        settings_(std::move(settings)),
        placement_(placement),
        warmups_(arguments.whole("warmups", 1, 0, 1000)),
        repeats_(arguments.whole("repeats", 3, 1, 1000)) {}

  Json encode() {
    Tokens tokens(prompt_tokens);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(i % model_.text_encoder.vocabulary);
    WanPipeline pipeline(model_, placement_, nobody_);
    return measure([&] { pipeline.encode(std::array{tokens}); });
  }

  /// One pass. A guided step has two.
  Json denoise() {
    WanPipeline pipeline(model_, placement_, nobody_);
    const wan::Transformer& transformer = pipeline.transformer();
    const Tensor latents = noise(model_.latent_shape(settings_));
    const auto text =
        transformer.text(noise({1, prompt_tokens, model_.transformer.text_dim}), settings_.max_sequence_length);
    const auto times = transformer.times(std::array{500.0F});
    const auto positions = transformer.positions(latents.shape());
    LocalAttention attention;
    return measure([&] { run_pass(transformer, latents, {&text, times.data(), &positions, &attention}); });
  }

  Json decode() {
    WanPipeline pipeline(model_, placement_, nobody_);
    const Tensor latents = noise(model_.latent_shape(settings_));
    pipeline.decoder();
    return measure([&] { pipeline.decode(latents, [](auto /*frame*/) {}); });
  }

 private:
  Tensor noise(const Shape& shape) const {
    return Tensor::from_host(normal_noise(settings_.seed, shape.count()), shape, *placement_.device);
  }

  /// The median run, and its profile.
  Json measure(const std::function<void()>& work) const {
    struct Run {
      double seconds;
      std::vector<Profiler::Row> ops;
    };
    Device& device = *placement_.device;
    for (int64_t i = 0; i < warmups_; ++i) work();
    std::vector<Run> runs;
    Json all = Json::array();
    for (int64_t i = 0; i < repeats_; ++i) {
      device.stream().synchronize();
      const Profiler profiler;
      const Stopwatch clock;
      work();
      device.stream().synchronize();
      all.push_back(clock.seconds());
      runs.push_back({.seconds = all.back(), .ops = profiler.rows()});
    }
    std::ranges::sort(runs, {}, &Run::seconds);
    const Run& median = runs[runs.size() / 2];

    Json ops = Json::array();
    double flops = 0;
    for (const Profiler::Row& row : median.ops) {
      flops += row.flops;
      ops.push_back({{"op", row.op},
                     {"composed", row.composed},
                     {"calls", row.calls},
                     {"seconds", row.seconds},
                     {"tflops", teraflops(row.flops, row.seconds)}});
    }
    return {{"seconds", median.seconds},
            {"runs", all},
            {"tflops", teraflops(flops, median.seconds)},
            {"peak_memory_bytes", device.peak_memory()},
            {"ops", ops}};
  }

  WanModel model_;
  Settings settings_;
  Placement placement_;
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
  const bool is_random = WanModel::random(name).has_value();
  std::error_code unreadable;
  require_input(is_random || std::filesystem::is_directory(name, unreadable),
                "--model {} is unknown. Give wan-1.3b, wan-14b or a model's folder", name);
  require_input(is_random || !arguments.has("layers"), "--layers applies to wan-1.3b and wan-14b only. Leave it out");
  // Opened anew for each stage, so that one stage's weights do not count towards the next one's memory.
  const auto open_model = [&] {
    std::optional<WanModel> random = WanModel::random(name);
    if (!random) return WanModel::open(name);
    random->transformer.layers = arguments.whole("layers", random->transformer.layers, 1, 1000);
    return std::move(*random);
  };

  const std::map<std::string, Json (Bench::*)()> known{
      {"encode", &Bench::encode}, {"denoise", &Bench::denoise}, {"decode", &Bench::decode}};
  const auto stages =
      arguments.has("stages") ? arguments.list("stages") : std::vector<std::string>{"denoise", "decode", "encode"};
  for (const std::string& stage : stages) {
    require_input(known.contains(stage), "--stages '{}' is unknown. Give any of encode, denoise and decode", stage);
  }
  Console console;
  const WanModel model = open_model();
  const Placement placement = read_placement(arguments);
  const DeviceTraits& traits = placement.device->traits();
  Settings settings = model.defaults();
  settings.prompt = {""};
  if (traits.maps_weights && settings.num_frames > 17) {  // in host memory, the full size would take hours
    settings.width = 480;
    settings.height = 272;
    settings.num_frames = 17;
  }
  read_size(arguments, settings);
  settings = model.fit(settings, console);
  console.say(fmt::format("{}{} on {} ({}) in {}: {}x{}, {} frames, {} prompt tokens; denoise is one pass", model.name,
                          is_random ? " with random weights" : "", traits.name, traits.description, placement.dtype,
                          settings.width, settings.height, settings.num_frames, prompt_tokens));

  Json json{{"model", name},
            {"random_weights", is_random},
            {"device", traits.name},
            {"hardware", traits.description},
            {"dtype", format_as(placement.dtype)},
            {"height", settings.height},
            {"layers", model.transformer.layers},
            {"width", settings.width},
            {"num_frames", settings.num_frames}};
  for (const std::string& stage : stages) {
    json["stages"][stage] = std::invoke(known.at(stage), Bench(arguments, open_model(), settings, placement));
    placement.device->pool().trim();
    if (!arguments.has("json")) print_stage(stage, json["stages"][stage]);
  }
  if (arguments.has("json")) fmt::print("{}\n", json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

Command bench_command() {
  return {.name = "bench",
          .help = "Time a real-size model on random weights, by stage and by op",
          .flags = with_shared_flags({
              {"model", "NAME", "wan-1.3b (the default), wan-14b, or a model's folder"},
              {"stages", "STAGE", "Any of denoise, decode and encode; all by default", Flag::Takes::several},
              {"layers", "N", "Cuts a random model's transformer to this many blocks"},
              {"warmups", "N", "Runs of each stage that are not timed; 1 by default"},
              {"repeats", "N", "Timed runs, of which the median is shown; 3 by default"},
          }),
          .run = bench};
}

}  // namespace upslope::cli

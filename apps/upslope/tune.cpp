#include <functional>
#include <set>

#include "command.h"
#include "console.h"
#include "report.h"
#include "sample_inputs.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/platform.h"
#include "upslope/core/profiler.h"
#include "upslope/core/tuning.h"
#include "upslope/io/pending_file.h"
#include "upslope/ops/quantized.h"

namespace upslope::cli {
namespace {

using Choice = Tuning::Choice;

/// The time and correctness of one op's calls, with a path on or off.
struct Outcome {
  double seconds = 0;
  std::string failure{};  // Only the first failure is kept.

  bool is_right() const { return failure.empty(); }
};

struct Comparison {
  Path path;
  Outcome without{};
  Outcome with{};

  /// The default stays, unless the other choice is faster by more than the timings' noise.
  Choice winner() const {
    constexpr double margin = 1.03;
    if (!with.is_right()) return Choice::wrong;
    if (!without.is_right()) return Choice::on;
    const bool wins =
        path.is_default ? with.seconds <= margin * without.seconds : margin * with.seconds < without.seconds;
    return wins ? Choice::on : Choice::off;
  }
};

class Tuner {
 public:
  Tuner(Placement placement, Tuning& tuning, Console& console)
      : placement_(placement), tuning_(&tuning), console_(&console), earlier_(tuning.choices()) {}

  const std::map<std::string, Comparison>& comparisons() const { return comparisons_; }

  /// Each path is tried in the first of the model's stages that could take it.
  void try_paths_of(const std::shared_ptr<const Model>& model, Settings settings) {
    model_ = model;
    tried_.clear();
    const Pipeline::Encoded inputs = [&] {
      Pipeline encoders(model, placement_, nobody_);
      return encode_sample(encoders, *model, settings);
    }();
    for (const std::optional<DType> type : {std::optional<DType>(), {DType::i8}, {DType::fp8}}) {
      settings.shortcuts.quantize = type;
      if (!type || can_quantize(placement_, *type))
        try_paths_in([&](Pipeline& pipeline) { pipeline.denoise(settings, inputs); });
    }
    try_paths_in([&](Pipeline& pipeline) { decode_sample(pipeline, *model, settings, *placement_.device); });
  }

 private:
  using Work = std::function<void(Pipeline&)>;

  void try_paths_in(const Work& work) {
    tuning_->take_asked();
    {
      Pipeline pipeline(model_, placement_, nobody_);
      work(pipeline);
    }
    for (const auto& [name, path] : tuning_->take_asked()) {
      // A path that was wrong for another model's shapes stays off.
      const auto known = earlier_.find(name);
      if ((known != earlier_.end() && known->second == Choice::wrong) || !tried_.insert(name).second) continue;
      console_->say(fmt::format("  {} in {}", name, model_->name()));
      Comparison& comparison = comparisons_.try_emplace(name, Comparison{path}).first->second;
      tuning_->choose(name, Choice::off);
      measure(work, path.op, comparison.without);
      tuning_->choose(name, Choice::on);
      measure(work, path.op, comparison.with);
      tuning_->choose(name, comparison.winner());
    }
  }

  // Each measurement uses a new pipeline, since a path may change how weights are loaded.
  void measure(const Work& work, std::string_view op, Outcome& outcome) {
    Pipeline pipeline(model_, placement_, nobody_);
    if (outcome.is_right()) outcome.failure = failure_of([&] { work(pipeline); }, op);
    if (!outcome.is_right()) return;
    double least = HUGE_VAL;
    for (int repeat = 0; repeat < 3; ++repeat) {
      const Profiler profiler;
      work(pipeline);
      double seconds = 0;
      for (const Profiler::Row& row : profiler.rows()) seconds += row.op == op ? row.seconds : 0;
      least = std::min(least, seconds);
    }
    outcome.seconds += least;
  }

  /// Returns an empty string if every call of `op` ran and agreed with the CPU.
  std::string failure_of(const std::function<void()>& work, std::string_view op) const {
    const std::vector<std::string> before = placement_.device->diagnostics().declined;
    CrossCheck check(open_device("cpu"), op);
    check.watch(work, false);
    for (const CrossCheck::Row& row : check.rows()) {
      if (!row.passed()) return verdict(row);
    }
    for (const std::string& reason : placement_.device->diagnostics().declined) {
      if (std::ranges::count(before, reason) == 0) return reason;
    }
    return {};
  }

  Placement placement_;
  Tuning* tuning_;
  Console* console_;
  std::map<std::string, Choice> earlier_;
  Listener nobody_;
  std::shared_ptr<const Model> model_;
  std::set<std::string> tried_;
  std::map<std::string, Comparison> comparisons_;
};

Json json_of(const Outcome& outcome) {
  return outcome.is_right() ? Json{{"seconds", outcome.seconds}} : Json{{"failure", outcome.failure}};
}

void print_comparisons(const std::map<std::string, Comparison>& comparisons) {
  const auto milliseconds = [](const Outcome& outcome) {
    return outcome.is_right() ? fmt::format("{:.3f}", 1000 * outcome.seconds) : "wrong";
  };
  fmt::print("{:<30}{:<18}{:>12}{:>12}  {}\n", "path", "op", "ms without", "ms with", "choice");
  for (const auto& [name, comparison] : comparisons) {
    fmt::print("{:<30}{:<18}{:>12}{:>12}  {}\n", name, comparison.path.op, milliseconds(comparison.without),
               milliseconds(comparison.with), comparison.winner());
  }
}

void tune(const Arguments& arguments) {
  const std::vector<std::string> names = random_models(arguments, {"wan-1.3b", "flux-dev"});
  const Placement placement = read_placement(arguments);
  Device& device = *placement.device;
  Tuning* tuning = device.tuning();
  if (tuning == nullptr) throw InputError("{} has no paths to choose among. Give --device npu", device.name());
  require_input(!tuning->file().empty(), "there is no folder to keep the choices in. Set XDG_CACHE_HOME or HOME");
  std::error_code told_by_the_file;
  std::filesystem::create_directories(tuning->file().parent_path(), told_by_the_file);
  PendingFile file(tuning->file(), "XDG_CACHE_HOME");

  Console console;
  console.say(fmt::format("Tuning {} ({}) in {}", device.name(), device.traits().description, placement.dtype));
  Tuner tuner(placement, *tuning, console);
  for (const std::string& name : names) {
    const auto model = open_random_model(name, {.layers = 1});
    Settings settings = sample_settings(*model);
    const bool is_picture = settings.num_frames == 1;
    settings.guidance_scale = 0;
    size_options().read(arguments, settings);
    if (is_picture && names.size() > 1) settings.num_frames = 1;  // --num_frames applies to the video models.
    tuner.try_paths_of(model, model->fit(settings, console));
  }
  file.write(tuning->text());
  file.commit();

  Json paths = Json::object();
  std::string wrong_on_both;
  for (const auto& [name, comparison] : tuner.comparisons()) {
    paths[name] = {{"op", comparison.path.op},
                   {"without", json_of(comparison.without)},
                   {"with", json_of(comparison.with)},
                   {"choice", format_as(comparison.winner())}};
    if (!comparison.with.is_right()) console.say(fmt::format("{} is not used: {}", name, comparison.with.failure));
    if (!comparison.with.is_right() && !comparison.without.is_right()) wrong_on_both = comparison.without.failure;
  }
  const bool is_emulated = device.diagnostics().kernels.has_value();
  if (is_emulated) console.say("This is an emulator, whose clock follows the bytes moved: these are no times");
  console.say(fmt::format("The choices are in {}", file.path().string()));
  arguments.has("json") ? print_report({{"emulated", is_emulated}, {"paths", paths}})
                        : print_comparisons(tuner.comparisons());
  require<Error>(wrong_on_both.empty(), "an op is wrong on either path: {} Run `upslope selftest`", wrong_on_both);
}

}  // namespace

Command tune_command() {
  return {.name = "tune",
          .help = "Where a device has two paths for an op, check and time both, and remember the quicker right one",
          .examples = {"--device npu", "--device npu --model wan-14b --height 720 --width 1280"},
          .flags = Flags{{"device", "NAME", "auto (the default), or one that `upslope devices` lists"},
                         {"model", "NAME",
                          "Tune at the shapes of these models, which `upslope bench --help` lists; wan-1.3b and "
                          "flux-dev by default",
                          Flag::Takes::several},
                         {"dtype", "bf16|fp16|fp32", "bf16 (the default), fp16 or fp32"},
                         {"json", "", "Print the trials as one JSON object", Flag::Takes::nothing}} +
                   size_options().flags(),
          .run = tune};
}

}  // namespace upslope::cli

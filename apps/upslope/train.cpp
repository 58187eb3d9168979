#include <atomic>
#include <cmath>
#include <csignal>
#include <numeric>
#include <random>
#include <set>

#include "degree_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "report.h"
#include "training_flags.h"
#include "upslope/core/interrupt.h"
#include "upslope/engine/job.h"
#include "upslope/parallel/host_values.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/run.h"
#include "upslope/train/saved_run.h"

namespace upslope::cli {
namespace {

std::atomic<int> deferred_signal{0};

bool stop_requested() { return deferred_signal != 0; }

/// From here on a run ends between steps, with a checkpoint. A second Ctrl-C still ends it at once. A second SIGTERM or
/// SIGHUP does not, since a rank may get one from a scheduler or a terminal and another from its launcher or shell.
void defer_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { deferred_signal = signal; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
}

[[noreturn]] void exit_on_signal() {
  if (launched_ranks() <= 1) {
    std::signal(deferred_signal, SIG_DFL);
    std::raise(deferred_signal);
  }
  throw Interrupted();
}

/// By default, data parallelism gets as many ranks as a step's clips keep busy, since it communicates least. Ulysses
/// gets the rest.
ParallelConfig training_parallel_config(const Arguments& arguments, const train::TrainingConfig& config, int ranks) {
  const int asked = ranks_asked_for(arguments);
  require_input(asked == 0 || asked == ranks, "the flags ask for {} ranks, but {} were started. Give --num_devices {}",
                asked, ranks, ranks);
  if (const auto parallel = read_parallel_config(arguments)) return *parallel;
  const auto data = static_cast<int>(std::gcd(int64_t{ranks}, config.clips_in_a_step()));
  return {.ulysses = ranks / data, .data = data};
}

/// A resumed run keeps the seed that it began with, and all ranks take the first rank's seed.
uint64_t random_seed(const std::optional<train::SavedRun>& saved) {
  const uint64_t own = saved ? saved->config.at("seed").get<uint64_t>() : std::random_device()();
  return job_hosts() == nullptr ? own : job_hosts()->gather(own)[0];
}

/// The model and the config, as the flags and any checkpoint settle them.
struct Training {
  Training(const Arguments& arguments, const std::filesystem::path& folder, Console& console)
      : request(find_model_files(arguments, console)), model(open_requested_model(request, console)) {
    Trainable::of(*model);
    config = read_training_config(arguments, model->scheduler().shift);
    const auto saved = train::SavedRun::read(train::Run::checkpoint_in(folder));
    if (arguments.text("seed", "") == "random") config.seed = random_seed(saved);
    if (request.loras.empty()) return;
    if (saved && saved->merges_lora()) {
      if (config.lora_rank > 0)
        console.warn("this run began with --lora in its base weights. Its result works only beside that LoRA");
      return;
    }
    for (const ModelRequest::Lora& lora : request.loras) train::require_transformer_alone(lora.file);
    if (config.lora_rank == 0) return;
    adopt_lora(arguments, request.loras, config);
    ModelRequest bare = request;
    bare.loras.clear();
    Listener silent;
    adapted = std::exchange(model, open_requested_model(bare, silent));
    continued = {request.loras[0].file, &adapted->weights(adapted->transformer_names()[0])};
  }

  std::vector<train::RunInput> inputs() const {
    std::vector<train::RunInput> all{{"model", request.folder}};
    if (!request.components.contains("transformer")) all.push_back({"model", request.folder / "transformer"});
    for (const auto& [component, path] : request.components) all.push_back({component, path});
    for (const ModelRequest::Lora& lora : request.loras) all.push_back({"lora", lora.file});
    return all;
  }

  ModelRequest request;
  std::shared_ptr<const Model> model;
  train::TrainingConfig config;
  std::shared_ptr<const Model> adapted;  // This copy has the continued LoRA applied, and `model` does not.
  std::optional<train::ContinuedLora> continued;
};

/// Returns step-100, or step-100.2 and so on if the folder already has samples of that name.
std::string sample_stem(const std::filesystem::path& folder, int64_t step, Communicator& group, Device& device) {
  const auto stem_of = [&](int count) {
    return fmt::format("step-{}{}", step, count > 1 ? fmt::format(".{}", count) : "");
  };
  std::set<std::string> taken;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    const std::string stem = entry.path().stem();
    taken.insert(stem.substr(0, stem.find('_')));  // The prompt's number follows the underscore.
  }
  int count = 1;
  while (taken.contains(stem_of(count))) ++count;
  return stem_of(static_cast<int>(all_gather_scalar(count, group, device)[0]));
}

/// Generates validation samples from the saved result, as `upslope generate` would, at the size of the largest clip.
class Validation {
 public:
  Validation(const Arguments& arguments, const train::Trainer& trainer, Console& console)
      : arguments_(&arguments),
        settings_(trainer.model().defaults()),
        has_lora_(trainer.config().lora_rank > 0),
        continues_lora_(trainer.continues_lora()) {
    settings_.prompt = arguments.list("validation_prompt");
    if (settings_.prompt.empty()) return;
    const Shape shape =
        train::DataLoader::used_shape(std::ranges::max(trainer.clips().shapes(), {}, &Shape::count), trainer.config());
    const Model& model = trainer.model();
    require_input(model.blank_inputs(settings_).empty(),
                  "--validation_prompt cannot be used: {} needs a picture beside the prompt. Leave it out, and try "
                  "the checkpoints with `upslope generate`",
                  model.name());
    settings_ = model.fit(model.sized_for(shape, settings_), console);
  }

  void run(int64_t step, const std::filesystem::path& result, const Ranks& ranks, const Mesh& mesh,
           Console& console) const {
    std::map<std::string, std::vector<std::string>> flags;
    for (const Flag& flag : model_flags()) {
      if (arguments_->has(flag.name)) flags[flag.name] = arguments_->list(flag.name);
    }
    if (step > 0 && (continues_lora_ || !has_lora_)) flags.erase("lora");  // The result already includes those LoRAs.
    if (step > 0 && has_lora_) flags["lora"].push_back(result);
    if (step > 0 && !has_lora_) flags["transformer"] = {result};
    const std::filesystem::path folder = result.parent_path() / "samples";
    if (mesh.world().rank() == 0) train::make_output_folder(folder);
    const std::string stem = sample_stem(folder, step, mesh.world(), *ranks.placement.device);
    const Job::Plan plan{.settings = settings_,
                         .output = folder / (stem + (settings_.num_frames == 1 ? ".png" : ".mp4")),
                         .ranks_on_device = ranks.ranks_on_device};
    Listener silent;
    const Job::Report report = Job(read_model(Arguments(flags), console), ranks.placement, plan, mesh).run(silent);
    for (const std::filesystem::path& file : report.files) console.say("Wrote " + file.string());
    ranks.placement.device->pool().trim();
  }

 private:
  const Arguments* arguments_;
  Settings settings_;
  bool has_lora_;
  bool continues_lora_;
};

void describe_training(train::Trainer& trainer, Placement placement, const ParallelConfig& parallel, Console& console) {
  const train::TrainingConfig& config = trainer.config();
  int64_t values = 0;
  for (const train::LearnedWeight& weight : trainer.optimiser().weights()) values += weight.values.count();
  console.say(fmt::format("{} on {} in {}: {} ({} values); {} clips, {} in a step, {} steps at a rate of {}; seed {}",
                          trainer.model().name(), placement.device->name(), placement.dtype,
                          config.lora_rank > 0 ? fmt::format("a LoRA of rank {}", config.lora_rank) : "all weights",
                          values, trainer.clips().shapes().size(), config.clips_in_a_step(), config.max_train_steps,
                          config.learning_rate, config.seed));
  if (config.learning_rate == 0) console.warn("--learning_rate 0 changes no weight");
  if (parallel.ranks() > 1) console.say(fmt::format("{} ranks: {}", parallel.ranks(), parallel.flags()));
  if (config.clips_in_a_step() % parallel.data == 0) return;
  console.warn(fmt::format(
      "some ranks will wait: --train_batch_size counts the clips of all ranks. Give a multiple of {}", parallel.data));
}

void run_training(const Arguments& arguments) {
  const Stopwatch clock;
  Console console;
  const std::string data = needed_folder(arguments, "data");
  const std::string folder = needed_folder(arguments, "output_dir");
  const int64_t checkpointing_steps = arguments.whole("checkpointing_steps", 100, 1, INT32_MAX);
  const int64_t validation_steps = arguments.whole("validation_steps", checkpointing_steps, 1, INT32_MAX);
  require_input(arguments.has("validation_prompt") || !arguments.has("validation_steps"),
                "--validation_steps has nothing to make. Give --validation_prompt TEXT too");
  const Training training(arguments, folder, console);
  const auto& model = training.model;
  const train::TrainingConfig& config = training.config;
  const auto& continued = training.continued;
  if (const int count = ranks_asked_for(arguments); launched_ranks() == 0 && count > 1) {
    defer_stop_signals();
    start_ranks(count, arguments, stop_requested);
  }
  const auto clips = train::open_clips(data, *model, console);
  const Ranks ranks = join_ranks(arguments);
  const Mesh mesh(training_parallel_config(arguments, config, ranks.world->size()), *ranks.world);

  train::Trainer trainer(*model, ranks.placement, config, *clips, mesh, continued ? &*continued : nullptr);
  const Validation validation(arguments, trainer, console);
  describe_training(trainer, ranks.placement, mesh.parallel(), console);
  if (continued) console.say("Continuing the LoRA " + continued->file.string());
  train::Run run(trainer, folder,
                 {checkpointing_steps, arguments.has("validation_prompt") ? validation_steps : 0,
                  training.request.loras, training.inputs()},
                 console);
  const int64_t first = trainer.position().steps;
  // This is a moving average, since one step's loss depends mostly on its noise level.
  std::optional<double> recent_loss;
  const auto on_step = [&](const train::StepReport& report) {
    recent_loss =
        std::lerp(recent_loss.value_or(0), report.loss, std::max(0.05, 1 / static_cast<double>(report.step - first)));
    console.tally("train",
                  static_cast<double>(report.step - first) / static_cast<double>(config.max_train_steps - first),
                  fmt::format("{}/{} steps, loss {:.4f}", report.step, config.max_train_steps, *recent_loss));
  };
  defer_stop_signals();
  if (first < config.max_train_steps)
    console.tally("train", 0, fmt::format("{}/{} steps", first, config.max_train_steps));
  const bool has_ended = run.go(
      {stop_requested, on_step, [&](int64_t step) { validation.run(step, run.result(), ranks, mesh, console); }});
  if (!has_ended) {
    console.say(fmt::format("Stopped after step {}. The same command goes on from {}", trainer.position().steps,
                            run.checkpoint().string()));
    ranks.world->barrier();
    exit_on_signal();
  }

  Device& device = *ranks.placement.device;
  const auto peak = static_cast<size_t>(
      std::ranges::max(all_gather_scalar(static_cast<double>(device.peak_memory()), *ranks.world, device)));
  console.say(first < config.max_train_steps
                  ? fmt::format("Wrote {} in {}; peak memory {}", run.result().string(), duration_text(clock.seconds()),
                                bytes_text(peak))
                  : fmt::format("Nothing was left to train: {} has all {} steps", run.result().string(), first));
  if (!arguments.has("json") || ranks.world->rank() > 0) return;
  Json json = config;
  json.update({{"model", model->name()},
               {"data", data},
               {"output_dir", folder},
               {"device", device.name()},
               {"dtype", format_as(ranks.placement.dtype)},
               {"ranks", ranks.world->size()},
               {"data_parallel_degree", mesh.parallel().data},
               {"ulysses_degree", mesh.parallel().ulysses},
               {"files", {run.result().string()}},
               {"steps", trainer.position().steps},
               {"steps_trained", trainer.position().steps - first},
               {"lora", arguments.list("lora")},
               {"digests", {{"model", run.identity().model}, {"data", run.identity().data}}},
               {"peak_memory_bytes", peak},
               {"seconds", {{"total", clock.seconds()}}}});
  print_report(json);
}

void train_or_advise(const Arguments& arguments) {
  try {
    run_training(arguments);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory("{}. Training takes less with --recompute full, a --num_latent_t, or a --ulysses_degree",
                      error.what());
  }
}

}  // namespace

Command train_command() {
  const Flags own{
      {"data", "DIR", "The dataset that `upslope preprocess` or FastVideo wrote"},
      {"output_dir", "DIR",
       "The folder for the result, the log and the checkpoint. A run resumes from a checkpoint that it finds there"},
      {"checkpointing_steps", "N", "The steps between checkpoints; 100 by default"},
      {"validation_prompt", "TEXT", "Prompts to make sample clips of during the run", Flag::Takes::several},
      {"validation_steps", "N", "The steps between sample clips; by default, as between checkpoints"}};
  const Flags parallel = in_group(
      groups::parallel,
      {{"num_devices", "N", "Use this many devices. Or give the degrees below"},
       {"data_parallel_degree", "N", "The number of groups of devices that take a step's clips in turn"},
       {"ulysses_degree", "N", "Ulysses sequence parallelism: splits each clip's tokens, and in attention the heads"}});
  Flags model = without(model_flags(trainable_model_help), {"lora_high_noise", "lora_low_noise"});
  std::ranges::find(model, "lora", &Flag::name)->help =
      "A LoRA to continue training. With --lora_rank 0, any number of them are merged into the weights first";
  return {.name = "train",
          .help = "Fine-tune a model on preprocessed clips, as a LoRA or on all of its weights",
          .examples = {"--data dataset --output_dir run --max_train_steps 200",
                       "--model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data dataset --output_dir run --lora_rank 64"},
          .flags = own + in_group("Training", train::training_options().flags()) + model +
                   without(device_flags(), {"max_device_memory"}) + parallel + rank_flags() + json_flag(),
          .run = train_or_advise};
}

}  // namespace upslope::cli

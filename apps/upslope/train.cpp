#include <fmt/ranges.h>

#include <cmath>
#include <numeric>
#include <random>

#include "dataset_flags.h"
#include "degree_flags.h"
#include "fastvideo_flags.h"
#include "model_flags.h"
#include "report.h"
#include "stop_signals.h"
#include "train_data.h"
#include "train_samples.h"
#include "training_flags.h"
#include "upslope/parallel/host_values.h"
#include "upslope/train/run.h"
#include "upslope/train/saved_run.h"
#include "upslope/train/training_plan.h"

namespace upslope::cli {
namespace {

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
    config = read_training_config(arguments, *model);
    const auto saved = train::SavedRun::read(train::Run::checkpoint_in(folder));
    if (arguments.text("seed", "") == "random") config.seed = random_seed(saved);
    // A run that moves to another device goes on with the same base weights.
    if (saved && config.quantize_base == train::BaseQuantization::automatic)
      config.quantize_base = saved->quantize_base();
    if (request.loras.empty()) return;
    if (saved && saved->merges_lora()) {
      if (config.lora_rank > 0)
        console.warn("this run began with --lora in its base weights. Its result works only beside that LoRA");
      return;
    }
    for (const ModelRequest::Lora& lora : request.loras) train::require_transformer_alone(lora.file);
    if (config.lora_rank == 0) return;
    const std::vector<std::filesystem::path> files = adopt_loras(arguments, request.loras, *model, config);
    ModelRequest bare = request;
    bare.loras.clear();
    Listener silent;
    adapted = std::exchange(model, open_requested_model(bare, silent));
    for (size_t i = 0; i < files.size(); ++i)
      continued.push_back({files[i], &adapted->weights(adapted->transformer_names()[i])});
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
  std::vector<train::ContinuedLora> continued;
};

train::Run::Plan read_run_plan(const Arguments& arguments) {
  const bool makes_samples = arguments.has("validation_prompt");
  for (const Flag& flag : sample_flags() + Flags{{"validation_steps"}}) {
    require_input(makes_samples || !arguments.has(flag.name),
                  "--{} has nothing to make. Give --validation_prompt TEXT too", flag.name);
  }
  train::Run::Plan plan{.checkpointing_steps = arguments.whole("checkpointing_steps", 100, 1, INT32_MAX)};
  if (makes_samples)
    plan.validation_steps = arguments.whole("validation_steps", plan.checkpointing_steps, 1, INT32_MAX);
  if (arguments.has("checkpoints_total_limit"))
    plan.most_kept_steps = arguments.whole("checkpoints_total_limit", 1, 1, INT32_MAX);
  const std::filesystem::path folder =
      std::filesystem::weakly_canonical(std::filesystem::absolute(arguments.text("output_dir", "")) / "");
  plan.heading = {arguments.text("run_name", (folder / "").parent_path().filename()), "",
                  arguments.list("validation_prompt")};
  return plan;
}

void describe_memory(const train::TrainingPlan& plan, const Arguments& arguments, Console& console) {
  if (plan.quantize_base == train::BaseQuantization::int8 && arguments.text("quantize_base", "") != "int8")
    console.say("The frozen weights are kept in int8, to fit the device. --quantize_base none streams them instead");
  if (plan.residency.blocks < 1)
    console.say(fmt::format("{:.0f}% of the blocks are streamed from the host", 100 * (1 - plan.residency.blocks)));
}

void describe_training(train::Trainer& trainer, Placement placement, const ParallelConfig& parallel, Console& console) {
  const train::TrainingConfig& config = trainer.config();
  int64_t values = 0;
  for (const train::LearnedWeight& weight : trainer.optimiser().weights()) values += weight.values.count();
  console.say(fmt::format("{} on {} in {}: {} ({} values); {} clips, {} in a step, {} steps at a rate of {}; seed {}",
                          trainer.model().name(), placement.device->name(), placement.dtype,
                          config.lora_rank > 0 ? fmt::format("a LoRA of rank {}", config.lora_rank) : "all weights",
                          values, std::ssize(trainer.clips().infos()) - trainer.held_out_clips(),
                          config.clips_in_a_step(), config.max_train_steps, config.learning_rate, config.seed));
  if (trainer.held_out_clips() > 0) console.say(fmt::format("{} more clips are held out", trainer.held_out_clips()));
  if (config.learning_rate == 0) console.warn("--learning_rate 0 changes no weight");
  if (parallel.ranks() > 1) console.say(fmt::format("{} ranks: {}", parallel.ranks(), parallel.flags()));
  if (config.clips_in_a_step() % parallel.data == 0) return;
  console.warn(fmt::format(
      "some ranks will wait: --train_batch_size counts the clips of all ranks. Give a multiple of {}", parallel.data));
}

/// Draws the run's progress, with a moving average of the loss, since one step's depends mostly on its noise level.
class TrainingProgress {
 public:
  TrainingProgress(int64_t first, int64_t last, Console& console) : first_(first), last_(last), console_(&console) {
    if (first < last) console.tally("train", 0, fmt::format("{}/{} steps", first, last));
  }

  void operator()(const train::StepReport& report) {
    const auto done = static_cast<double>(report.step - first_);
    recent_loss_ = std::lerp(recent_loss_, report.loss, std::max(0.05, 1 / done));
    console_->tally("train", done / static_cast<double>(last_ - first_),
                    fmt::format("{}/{} steps, loss {:.4f}", report.step, last_, recent_loss_));
    if (report.validation_loss)
      console_->say(fmt::format("Validation loss after step {}: {:.4f}", report.step, *report.validation_loss));
  }

 private:
  int64_t first_;
  int64_t last_;
  Console* console_;
  double recent_loss_ = 0;
};

Json report_of(const Arguments& arguments, const train::Trainer& trainer, const train::Run& run, const Mesh& mesh) {
  Json json = trainer.config();
  json.update({{"model", trainer.model().name()},
               {"data", arguments.text("data", "")},
               {"output_dir", arguments.text("output_dir", "")},
               {"device", trainer.device().name()},
               {"dtype", format_as(trainer.dtype())},
               {"ranks", mesh.world().size()},
               {"data_parallel_degree", mesh.parallel().data},
               {"ulysses_degree", mesh.parallel().ulysses},
               {"files", run.results()},
               {"steps", trainer.position().steps},
               {"lora", arguments.list("lora")},
               {"digests", {{"model", run.identity().model}, {"data", run.identity().data}}}});
  return json;
}

void run_training(const Arguments& given) {
  const Stopwatch clock;
  Console console;
  const Arguments arguments = from_fastvideo(given);
  needed_folder(arguments, "data");
  const std::string folder = needed_folder(arguments, "output_dir");
  train::Run::Plan run_plan = read_run_plan(arguments);
  const std::optional<size_t> budget = arguments.bytes("max_device_memory");
  const Training training(arguments, folder, console);
  const Model& model = *training.model;
  train::TrainingConfig config = training.config;
  if (const int count = ranks_asked_for(arguments); launched_ranks() == 0 && count > 1) {
    defer_stop_signals();
    start_ranks(count, arguments, stop_requested);
  }
  note_fastvideo_flags(given, console);
  const Ranks ranks = join_ranks(arguments);
  Device& device = *ranks.placement.device;
  const Mesh mesh(training_parallel_config(arguments, config, ranks.world->size()), *ranks.world);
  const auto clips = open_training_data(arguments, training.request, model, ranks, console);

  const train::TrainingPlan plan =
      train::plan_training(model, ranks.placement, {&config, clips.get(), mesh.parallel(), training.continued, budget},
                           AvailableMemory::of(device, ranks.ranks_on_device, mesh));
  config.quantize_base = plan.quantize_base;
  train::Trainer trainer(model, ranks.placement, config, *clips, mesh, training.continued, plan.residency);
  const ValidationSamples samples(arguments, trainer, console);
  describe_training(trainer, ranks.placement, mesh.parallel(), console);
  describe_memory(plan, arguments, console);
  for (const ModelRequest::Lora& lora : training.request.loras) {
    if (trainer.continues_lora()) console.say("Continuing the LoRA " + lora.file.string());
  }
  run_plan.loras = training.request.loras;
  run_plan.inputs = training.inputs();
  run_plan.heading.model = model.name();
  train::Run run(trainer, folder, run_plan, console);
  const int64_t first = trainer.position().steps;
  defer_stop_signals();
  const bool has_ended = run.go({stop_requested, TrainingProgress(first, config.max_train_steps, console),
                                 [&](int64_t step) { samples.generate(step, run.results(), ranks, mesh, console); }});
  if (!has_ended) {
    console.say(fmt::format("Stopped after step {}. The same command goes on from {}", trainer.position().steps,
                            run.checkpoint().string()));
    ranks.world->barrier();
    exit_on_signal();
  }

  const auto peak = static_cast<size_t>(
      std::ranges::max(all_gather_scalar(static_cast<double>(device.peak_memory()), *ranks.world, device)));
  const std::vector<std::filesystem::path> paths = run.results();
  const std::string results =
      fmt::format("{}", fmt::join(std::vector<std::string>(paths.begin(), paths.end()), " and "));
  console.say(
      first < config.max_train_steps
          ? fmt::format("Wrote {} in {}; peak memory {}", results, duration_text(clock.seconds()), bytes_text(peak))
          : fmt::format("Nothing was left to train: {} has all {} steps", results, first));
  if (!arguments.has("json") || ranks.world->rank() > 0) return;
  Json json = report_of(arguments, trainer, run, mesh);
  json.update({{"steps_trained", trainer.position().steps - first},
               {"resident_share", plan.residency.blocks},
               {"peak_memory_bytes", peak},
               {"seconds", {{"total", clock.seconds()}}}});
  print_report(json);
}

void train_or_advise(const Arguments& arguments) {
  try {
    run_training(arguments);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(
        "{}. Training takes less with smaller clips, a lower --max_device_memory, --recompute full, a "
        "--num_latent_t, or a --ulysses_degree",
        error.what());
  }
}

}  // namespace

Command train_command() {
  const Flags own{
      {"data", "DIR",
       "A folder of captioned clips or pictures, or a dataset that `upslope preprocess` or FastVideo wrote"},
      {"output_dir", "DIR",
       "The folder for the result, the log and the checkpoint. A run resumes from a checkpoint that it finds there"},
      {"checkpointing_steps", "N", "The steps between checkpoints, each of whose LoRAs is kept; 100 by default"},
      {"checkpoints_total_limit", "N", "Keep the LoRAs of only this many of the latest checkpoints"},
      {"run_name", "TEXT", "The title of report.html; the folder's name by default"}};
  const Flags samples = in_group(
      "Samples", sample_flags() +
                     Flags{{"validation_steps", "N", "The steps between samples; by default, as between checkpoints"}});
  const Flags parallel = in_group(
      groups::parallel,
      {{"num_devices", "N", "Use this many devices. Or give the degrees below"},
       {"data_parallel_degree", "N", "The number of groups of devices that take a step's clips in turn"},
       {"ulysses_degree", "N", "Ulysses sequence parallelism: splits each clip's tokens, and in attention the heads"}});
  Flags model = model_flags();
  std::ranges::find(model, "lora", &Flag::name)->help =
      "A LoRA to continue training. With --lora_rank 0, any number of them are merged into the weights first";
  return {.name = "train",
          .help = "Fine-tune a model on captioned clips or pictures, as a LoRA or on all of its weights",
          .examples = {"--data clips --output_dir run --max_train_steps 200",
                       "--model Tongyi-MAI/Z-Image --data photos --trigger_word ohwx --output_dir run"},
          .flags = own + in_group("Training", train::training_options().flags()) + samples + dataset_flags() + model +
                   device_flags() + parallel + rank_flags() + json_flag() + fastvideo_flags(),
          .run = train_or_advise};
}

}  // namespace upslope::cli

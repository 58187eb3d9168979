#include "batch.h"

#include "debug_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "result_flags.h"
#include "upslope/engine/engine.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/output.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/output_folders.h"

namespace upslope::cli {
namespace {

/// Runs `work`, and adds the line's place to any complaint about its input.
template <class Work>
auto blaming(const JobLine& line, const Work& work) {
  if (line.place.empty()) return work();
  try {
    return work();
  } catch (const OptionError& error) {
    throw InputError("{}", line.about(error.message()));
  } catch (const InputError& error) {
    throw InputError("{}", line.about(error.what()));
  }
}

/// Returns the command line's values with a line's own over them. A flag that the line turns off stays, with no values,
/// so that an earlier job's record does not fill it in.
Arguments::Values overridden(Arguments::Values values, const Arguments::Values& own) {
  if (own.contains("timesteps")) {
    values.erase("num_inference_steps");
    values.erase("flow_shift");
  }
  if (own.contains("num_inference_steps")) values.erase("timesteps");
  const std::filesystem::path folder = Arguments(values).text("output", "");
  for (const auto& [flag, words] : own) values[flag] = words;
  if (own.contains("output") && names_a_folder(folder)) values["output"] = {folder / own.at("output").back()};
  return values;
}

/// Returns the files that a plan writes, if their names have this `number`.
std::set<std::filesystem::path> files_of(const Job::Plan& plan, int64_t number = 1) {
  std::set<std::filesystem::path> files;
  for (size_t i = 0; i < plan.settings.prompt.size(); ++i) files.insert(output_path(plan, i, number));
  return files;
}

/// Whether the second job only adds prompts to the first, with the seeds and the files that they would have there.
bool continues(const Batch::Entry& first, const Batch::Entry& second) {
  const auto but_prompt = [](Arguments::Values values) {
    values.erase("prompt");
    return values;
  };
  const Settings& settings = first.plan.settings;
  return !first.has_own_name && !second.has_own_name && ending_of(first.plan.output) != ".safetensors" &&
         settings.seed + settings.prompt.size() == second.plan.settings.seed &&
         but_prompt(first.arguments.values()) == but_prompt(second.arguments.values());
}

}  // namespace

/// Adds a line's place to its warnings. What an earlier line has said is not repeated.
class Batch::LineListener final : public Listener {
 public:
  LineListener(Batch& batch, const JobLine& line) : batch_(&batch), line_(&line) {}

  void note(std::string_view message) override {
    if (batch_->said_.emplace(message).second) batch_->console_->note(message);
  }
  void warn(const Message& message) override {
    if (!batch_->said_.insert(message.text()).second) return;
    batch_->console_->warn(line_->place.empty() ? message : line_->about(message));
  }

 private:
  Batch* batch_;
  const JobLine* line_;
};

Batch::Batch(const Arguments& given, Console& console)
    : given_(given.values()), arguments_(EarlierJob(given).arguments()), console_(&console), lines_(1) {
  const std::vector<std::string> files = given.list("prompt_file");
  if (given.has("from_latents") || std::ranges::none_of(files, has_job_lines)) return;
  require_input(files.size() == 1,
                "--prompt_file is given {} times, but a file of JSON must be the only one. Join them", files.size());
  file_ = files[0];
  given_.erase("prompt_file");
  lines_ = read_job_lines(file_);
  const auto has_prompt = [](const JobLine& line) { return line.values.contains("prompt"); };
  require_input(!given.has("prompt") || !std::ranges::all_of(lines_, has_prompt),
                "--prompt would not be used, since every job in {} has its own. Leave it out", file_.string());
}

void Batch::open() {
  if (model_) return;
  if (has_lines()) {
    ModelRequest request = find_model_files(arguments_, *console_);
    request.loras.clear();
    models_ = std::make_unique<AdaptedModels>(request, arguments_, *console_);
  }
  model_ = models_ ? models_->base().model : read_model(arguments_, *console_);
  const JobLine flags;
  LineListener listener(*this, flags);
  given_ = with_cfg_applied(given_, *model_, listener);
  first_ = blaming(lines_[0], [&] { return read(lines_[0]); });
  const std::string& last = first_->plan.settings.prompt.back();
  if (given_.contains("prompt_file") && last.starts_with('{') && last.find(R"("prompt":)") != std::string::npos) {
    console_->warn(
        "each line of --prompt_file is taken as a prompt. If it holds settings in JSON, end its name in .jsonl");
  }
}

Workload Batch::workload(DType dtype) {
  open();
  if (!first_) throw Error("the jobs' split among ranks is chosen before they are settled");
  const Job::Plan& plan = first_->plan;
  return Workload::of(model_, plan.settings, plan.saved_latents ? model_->blank_inputs(plan.settings) : plan.inputs,
                      dtype);
}

AdaptedModels::Adapted Batch::with_loras(const Arguments& arguments, Listener& listener) const {
  std::vector<AdaptedModels::Lora> loras = read_loras(arguments);
  for (AdaptedModels::Lora& lora : loras) lora = models_->open(lora);
  return models_->with(loras, listener);
}

std::shared_ptr<const Model> Batch::model_for(const Entry& entry) const {
  Listener nobody;  // settle() has given the warnings.
  return models_ ? with_loras(entry.arguments, nobody).model : model_;
}

Batch::Request Batch::read(const JobLine& line) {
  LineListener listener(*this, line);
  Arguments::Values values = overridden(given_, with_cfg_applied(line.values, *model_, listener));
  if (!values.contains("settings_from")) imply_negative_prompt(values);  // A record has its own.
  const EarlierJob earlier{Arguments(values)};
  values = earlier.arguments().values();
  std::erase_if(values, [](const auto& flag) { return flag.second.empty(); });
  const Arguments arguments(values);
  require_input(!has_lines() || arguments.has("prompt"),
                R"(there is no prompt. Give "prompt", or --prompt for all lines)");
  const AdaptedModels::Adapted adapted =
      models_ ? with_loras(arguments, listener) : AdaptedModels::Adapted{model_, model_record(*model_, arguments_)};
  return {earlier, arguments, adapted, read_plan(arguments, *adapted.model, listener)};
}

Batch::Entry Batch::settled(const JobLine& line, Request request, const RankContext& rank_context) {
  LineListener listener(*this, line);
  const Arguments& arguments = request.arguments;
  const ParallelConfig& parallel = rank_context.mesh.parallel();
  Job::Plan& plan = request.plan;
  plan.ranks_on_device = rank_context.ranks_on_device;
  if (!plan.saved_latents)
    plan.settings = with_shortcuts(arguments, *model_, plan.settings, rank_context.placement, parallel, listener);
  plan.record = job_record(request.adapted.record, *model_, plan, rank_context.placement.dtype, parallel);
  request.earlier.require_same_files(plan.record);
  if (HostCommunicator* hosts = job_hosts()) follow_first_rank(plan, *model_, *hosts);
  if (has_lines()) plan.files_read.push_back(file_);
  require_stats_file_of_its_own(arguments, plan.output, plan.files_read);
  const bool has_own_name = line.values.contains("output") && plan.replaces_files;
  return {line.place, arguments, std::move(plan), has_own_name};
}

void Batch::settle(const RankContext& rank_context, Engine* engine) {
  size_t results = 0;
  for (const JobLine& line : lines_) {
    blaming(line, [&] {
      Request request = first_ ? *std::exchange(first_, std::nullopt) : read(line);
      // A line with no seed gets the one that its prompt would have in a text file.
      if (!line.values.contains("seed")) request.plan.settings.seed += results;
      Entry entry = settled(line, std::move(request), rank_context);
      if (has_lines()) {
        engine->dry_run(model_for(entry), entry.plan);
        entry.plan.inputs.clear();
        if (!entry.has_own_name) entry.plan.first_result = results;
        results += entry.plan.settings.prompt.size();
        require_input(results <= most_batch_results, "this makes over {} results in all. Split the file",
                      most_batch_results);
      }
      add(std::move(entry));
    });
  }
  if (!has_lines()) return;
  for (Entry& entry : entries_) entry.plan.record = entry.plan.record_of(0, entry.plan.settings.prompt.size());
  name_files(results);
  if (rank_context.mesh.world().rank() == 0) check_files();
}

// Lines that are one job have their prompts encoded together, and can go to data-parallel replicas.
void Batch::add(Entry entry) {
  if (entries_.empty() || !continues(entries_.back(), entry)) {
    entries_.push_back(std::move(entry));
    return;
  }
  std::ranges::copy(entry.plan.settings.prompt, std::back_inserter(entries_.back().plan.settings.prompt));
}

void Batch::name_files(size_t results) {
  for (Entry& entry : entries_) entry.plan.batch_results = entry.has_own_name ? 0 : results;
  int64_t number = 1;
  const auto is_taken = [&](const Entry& entry) {
    return !entry.plan.replaces_files && std::ranges::any_of(files_of(entry.plan, number), lexists);
  };
  while (std::ranges::any_of(entries_, is_taken)) ++number;
  for (Entry& entry : entries_) {
    if (!entry.plan.replaces_files) entry.plan.output = numbered(entry.plan.output, number);
  }
}

void Batch::check_files() const {
  const auto resolved = [](const std::filesystem::path& file) {
    std::error_code unreadable;
    const std::filesystem::path whole = weakly_canonical(absolute(file), unreadable);
    return unreadable ? file : whole;
  };
  std::map<std::filesystem::path, std::string> uses;
  for (const Entry& entry : entries_) {
    for (const auto& [input, files] : entry.plan.input_files) {
      for (const std::filesystem::path& file : files) uses.emplace(resolved(file), entry.place + " reads");
    }
    for (const auto& lora : read_loras(entry.arguments)) uses.emplace(resolved(lora.file), entry.place + " reads");
  }
  for (const Entry& entry : entries_) {
    blaming({.place = entry.place}, [&] {
      const Job::Plan& plan = entry.plan;
      const Output trial(plan,
                         plan.outputs_latents ? std::optional(stored_shape(*model_, plan.settings)) : std::nullopt);
      for (const std::filesystem::path& file : files_of(plan)) {
        const auto [use, is_new] = uses.emplace(resolved(file), entry.place + " writes");
        require_input(is_new, "its output would replace {}, which {}. Name another file", file.string(), use->second);
      }
    });
  }
}

Job::Plan Batch::plan_with_inputs(const Entry& entry) const {
  Job::Plan plan = entry.plan;
  Listener nobody;
  if (has_lines() && !plan.saved_latents) read_inputs(entry.arguments, *model_, nobody, plan);
  return plan;
}

}  // namespace upslope::cli

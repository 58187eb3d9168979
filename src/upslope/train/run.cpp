#include "upslope/train/run.h"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "upslope/core/stopwatch.h"
#include "upslope/io/mapped_file.h"
#include "upslope/parallel/host_values.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/draws.h"
#include "upslope/train/saved_run.h"

namespace upslope::train {

Run::Run(Trainer& trainer, std::filesystem::path folder, Plan plan, Listener& listener)
    : trainer_(&trainer), folder_(std::move(folder)), plan_(std::move(plan)) {
  require_not_an_input(checkpoint(), plan_.inputs);
  for (const std::filesystem::path& output : results()) require_not_an_input(output, plan_.inputs);
  for (const ResultFile& output : files_of({})) require_not_an_input(output.path, plan_.inputs);
  const bool is_first = trainer.world().rank() == 0;
  if (is_first) lock_ = claim_output_folder(folder_);
  identity_ = identity_of(trainer, plan_.loras);
  const std::optional<SavedRun> saved = SavedRun::read(checkpoint());
  require_ranks_agree(saved.has_value());
  if (saved) {
    saved->require_resumable(trainer, identity_, checkpoint(), listener);
    load_checkpoint(trainer, checkpoint());
    trainer.resume_at(saved->position);
  }
  if (is_first) prepare_folder(saved.has_value(), listener);
  if (!saved) return;
  if (saved->position.steps < trainer.config().max_train_steps) {
    listener.note(fmt::format("Going on from {}, after step {}", checkpoint().string(), saved->position.steps));
  }
  save_missing_results();
}

void Run::require_ranks_agree(bool resumes) const {
  const auto is_shared = [&](const std::string& text) {
    const std::vector<double> all =
        all_gather_scalar(as_fraction(digest_of(text)), trainer_->world(), trainer_->device());
    return std::ranges::min(all) == std::ranges::max(all);
  };
  require_input(is_shared(resumes ? "resumes" : "starts"),
                "only some ranks see {}. Give an --output_dir that all hosts share", checkpoint().string());
  for (const auto& [flag, digest] : {std::pair{"model", identity_.model},
                                     {"data", identity_.data},
                                     {"lora", identity_.lora},
                                     {"dtype", std::string(format_as(trainer_->dtype()))}}) {
    require_input(is_shared(digest), "the ranks differ in their --{}. Give all hosts the same", flag);
  }
}

std::set<int64_t> Run::steps_in_folder() const {
  std::set<int64_t> steps;
  for (const ResultFile& file : files_of({})) {
    std::error_code missing;
    for (const auto& entry : std::filesystem::directory_iterator(file.path.parent_path(), missing)) {
      const std::string name = entry.path().filename();
      int64_t step = 0;
      std::from_chars(&name[name.find('-') + 1], &name[name.size()], step);
      if (step > 0) steps.insert(step);
    }
  }
  return steps;
}

/// Opens the log. Before it changes anything, it refuses any file that the run would overwrite but did not write.
void Run::prepare_folder(bool resumes, Listener& listener) {
  // A run writes its checkpoint first, so this is somebody's finished work, or a model's own folder.
  for (const std::filesystem::path& result : results()) {
    require_input(resumes || !lexists(result),
                  "{} is there already, with no checkpoint to go on from. Give another --output_dir", result.string());
  }
  const int64_t first = trainer_->position().steps;
  for (const int64_t step : steps_in_folder()) {
    if (step <= first || step > trainer_->config().max_train_steps || !saves_at(step)) continue;
    for (const ResultFile& file : files_of(step)) {
      if (lexists(file.path)) refuse_to_replace(file.path);
    }
  }
  std::vector<std::filesystem::path> outdated;
  for (const ResultFile& file : files_of({})) {
    if (!resumes && lexists(file.path)) refuse_to_replace(file.path);
    const ResultMatch match = resumes ? compare_result(*trainer_, file, checkpoint()) : ResultMatch::absent;
    if (match == ResultMatch::other) refuse_to_replace(file.path);
    if (match == ResultMatch::other_values) outdated.push_back(file.path);
  }
  require_own_page(folder_);
  log_.emplace(folder_, first, listener);
  for (const std::filesystem::path& file : outdated) set_aside(file, listener);
  for (const ResultFile& file : files_of({})) remove_unfinished_files(file.path.parent_path());
}

std::vector<std::filesystem::path> Run::results() const {
  std::vector<std::filesystem::path> paths;
  for (const ResultFile& file : files_of({})) {
    if (!file.is_for_comfyui) paths.push_back(has_lora() ? file.path : file.path.parent_path());
  }
  return paths;
}

bool Run::is_due(int64_t step, int64_t interval) const {
  return interval > 0 && (step % interval == 0 || step == trainer_->config().max_train_steps);
}

bool Run::saves_at(int64_t step) const {
  return is_due(step, plan_.checkpointing_steps) || is_due(step, plan_.validation_steps);
}

// The last run may have been killed between writing its checkpoint and its results.
void Run::save_missing_results() {
  std::vector<ResultFile> files = files_of({});
  if (const int64_t step = trainer_->position().steps; saves_at(step))
    std::ranges::move(files_of(step), std::back_inserter(files));
  for (const ResultFile& file : files) {
    const bool is_there = all_gather_scalar(lexists(file.path) ? 1 : 0, trainer_->world(), trainer_->device())[0] > 0;
    if (!is_there) save_result(*trainer_, identity_, file);
  }
  trainer_->world().barrier();
}

void Run::remove_oldest_loras() const {
  if (!log_ || !plan_.most_kept_steps) return;
  int64_t kept = 0;
  for (const std::set<int64_t> steps = steps_in_folder(); const int64_t step : steps | std::views::reverse) {
    std::vector<ResultFile> own = files_of(step);
    std::erase_if(own, [&](const ResultFile& file) { return !is_lora_of(*trainer_, identity_, file.path); });
    if (step > trainer_->position().steps || own.empty() || ++kept <= *plan_.most_kept_steps) continue;
    for (const ResultFile& file : own) std::filesystem::remove(file.path);
  }
}

void Run::save() {
  if (log_) log_->flush();
  save_checkpoint(*trainer_, identity_, checkpoint());
  for (const ResultFile& file : files_of({})) save_result(*trainer_, identity_, file);
  // Each checkpoint's LoRA is kept, since the best step is often not the last.
  if (const int64_t step = trainer_->position().steps; saves_at(step)) {
    for (const ResultFile& file : files_of(step)) save_result(*trainer_, identity_, file);
    remove_oldest_loras();
  }
  trainer_->world().barrier();
}

void Run::write_page() const {
  if (log_) write_report_page(folder_, plan_.heading, SavedRun::of(*trainer_, identity_).config);
}

bool Run::go(const Hooks& hooks) {
  const int64_t last = trainer_->config().max_train_steps;
  const int64_t first = trainer_->position().steps;
  if ((first == 0 || first >= last) && plan_.validation_steps > 0) hooks.validate(first);
  if (first >= last) write_page();
  while (trainer_->position().steps < last) {
    trainer_->transformers().load();
    const Stopwatch clock;
    StepReport report = trainer_->step(hooks.wants_stop);
    const double seconds = clock.seconds();
    if (saves_at(report.step)) report.validation_loss = trainer_->validation_loss();
    if (log_) log_->add(report, seconds);
    hooks.on_step(report);
    if (!report.should_stop && !saves_at(report.step)) continue;

    save();
    if (!report.should_stop && is_due(report.step, plan_.validation_steps)) hooks.validate(report.step);
    write_page();
    if (report.should_stop) return false;
  }
  return true;
}

}  // namespace upslope::train

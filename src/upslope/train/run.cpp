#include "upslope/train/run.h"

#include <fcntl.h>
#include <sys/file.h>

#include <chrono>

#include "upslope/core/stopwatch.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"
#include "upslope/parallel/host_values.h"
#include "upslope/train/data/preprocess.h"
#include "upslope/train/saving.h"

namespace upslope::train {
namespace {

Json log_entry(const StepReport& report, double seconds) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return {{"step", report.step},
          {"loss", report.loss},
          {"grad_norm", report.grad_norm},
          {"learning_rate", report.learning_rate},
          {"seconds", seconds},
          {"time", now.count()}};
}

/// A process that is killed as it writes leaves these on some file systems.
void remove_unfinished_files(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(".upslope-") && name.ends_with(".part")) std::filesystem::remove(entry, ignored);
  }
}

}  // namespace

Run::Run(Trainer& trainer, std::filesystem::path folder, Listener& listener)
    : trainer_(&trainer), folder_(std::move(folder)) {
  Communicator& world = trainer.world();
  if (world.rank() == 0) claim_folder();
  const bool resumes = is_named(checkpoint());
  const std::vector<double> seen = from_each(resumes ? 1 : 0, world, trainer.device());
  require_input(std::ranges::min(seen) == std::ranges::max(seen),
                "only some ranks see {}. Give an --output_dir that all hosts share", checkpoint().string());
  if (resumes) {
    load_checkpoint(trainer, checkpoint(), listener);
    listener.note(fmt::format("Going on from {}, after step {}", checkpoint().string(), trainer.position().steps));
  } else {
    // A run writes its checkpoint first, so this is somebody's finished work, or a model's own folder.
    require_input(!is_named(result()),
                  "{} is there already, with no checkpoint to go on from. Give another --output_dir",
                  result().string());
  }
  if (world.rank() == 0) log_.emplace(folder_, trainer.position().steps);
}

void Run::claim_folder() {
  make_output_folder(folder_);
  lock_ = Descriptor(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const bool is_taken = flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;  // some have no locks
  require_input(!is_taken, "--output_dir {} is in use by another run. Wait for it, or give another", folder_.string());
  remove_unfinished_files(folder_);
  remove_unfinished_files(folder_ / "transformer");
}

std::filesystem::path Run::result() const {
  return folder_ / (trainer_->recipe().lora_rank > 0 ? "lora.safetensors" : "transformer");
}

void Run::save_result() {
  trainer_->recipe().lora_rank > 0 ? save_lora(*trainer_, result()) : save_transformer(*trainer_, result());
  trainer_->world().barrier();
}

void Run::save() {
  if (log_) log_->flush();
  save_checkpoint(*trainer_, checkpoint());
  save_result();
}

bool Run::go(const Plan& plan) {
  const int64_t last = trainer_->recipe().max_train_steps;
  const int64_t first = trainer_->position().steps;
  if (first >= last) save_result();  // the last run may have been killed between its two files
  if (first == 0 && plan.validation_steps > 0) plan.validate(0);
  while (trainer_->position().steps < last) {
    const Stopwatch clock;
    const StepReport report = trainer_->step(plan.wants_stop);
    if (log_) log_->add(log_entry(report, clock.seconds()));
    plan.on_step(report);

    const auto is_due = [&](int64_t interval) {
      return interval > 0 && (report.step % interval == 0 || report.step == last);
    };
    if (report.should_stop || is_due(plan.checkpointing_steps) || is_due(plan.validation_steps)) save();
    if (report.should_stop) return false;
    if (!is_due(plan.validation_steps)) continue;
    // Kept beside its samples, since the best step is often not the last.
    if (trainer_->recipe().lora_rank > 0)
      save_lora(*trainer_, folder_ / fmt::format("lora-{}.safetensors", report.step));
    plan.validate(report.step);
  }
  return true;
}

}  // namespace upslope::train

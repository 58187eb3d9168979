#include "upslope/engine/output.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/output_folders.h"
#include "upslope/io/safetensors.h"

namespace upslope {

std::filesystem::path output_path(const JobPlan& plan, size_t index, int64_t number) {
  std::filesystem::path path = numbered(plan.output, number);
  const bool has_all_prompts = ending_of(path) == ".safetensors";
  const size_t results = std::max(plan.batch_results, has_all_prompts ? 1 : plan.settings.prompt.size());
  if (results == 1) return path;
  return path.parent_path() / fmt::format("{}_{:0{}}{}", path.stem().string(),
                                          plan.first_result + (has_all_prompts ? 0 : index),
                                          std::to_string(results - 1).size(), path.extension().string());
}

Output::Output(const JobPlan& plan, const std::optional<Shape>& latent_row) : plan_(&plan), latent_row_(latent_row) {
  require_input(!latent_row || ending_of(plan.output) == ".safetensors",
                "--output {} cannot hold --output_type latent. Give it the ending .safetensors", plan.output.string());
  open_clip_ = clip_writer_for(plan.output, plan.settings.num_frames, plan.quality);
  if (!plan.replaces_files) find_free_names();
  for (size_t i = 0; i < (open_clip_ == nullptr ? 1 : plan.settings.prompt.size()); ++i) {
    require_no_input("--output", path_of(i), plan.files_read);
    require_writable(path_of(i));
  }
}

void Output::start_tensor_file(const std::string& name, const Shape& row) {
  const size_t prompts = plan_->settings.prompt.size();
  std::map<std::string, std::string> metadata;
  if (plan_->has_metadata) metadata[settings_key] = plan_->record_of(0, prompts).dump();
  file_ = std::make_unique<PendingFile>(with_folders_made(path_of(0)));
  file_->write(safetensors_header(name, row.with(0, static_cast<int64_t>(prompts)), metadata));
}

void Output::find_free_names() {
  for (size_t i = committed_; i < plan_->settings.prompt.size();) {
    const bool is_taken = lexists(path_of(i));
    number_ += is_taken ? 1 : 0;
    i = is_taken ? committed_ : i + 1;
  }
}

void Output::add(std::span<const float> values) {
  const Settings& settings = plan_->settings;
  const auto channels = [&] { return std::ssize(values) / (settings.height * settings.width); };
  if (open_clip_ == nullptr) {
    if (!file_ && latent_row_) start_tensor_file("latents", *latent_row_);
    if (!file_) start_tensor_file("video", {1, settings.num_frames, settings.height, settings.width, channels()});
    file_->write({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    return;
  }
  if (!clip_) {
    if (!plan_->replaces_files) find_free_names();
    file_ = std::make_unique<PendingFile>(with_folders_made(path_of(current_)));
    clip_ = open_clip_(*file_, {.frames = settings.num_frames,
                                .height = settings.height,
                                .width = settings.width,
                                .fps = settings.fps,
                                .title = settings.prompt[current_],
                                .comment = plan_->has_metadata ? plan_->record_of(current_, 1).dump() : "",
                                .channels = channels(),
                                .quality = plan_->quality.value_or(usual_quality)});
  }
  clip_->add(values);
}

void Output::finish_prompt() {
  if (clip_) std::exchange(clip_, nullptr)->finish();
  if (open_clip_ != nullptr || current_ + 1 == plan_->settings.prompt.size()) commit();
  ++current_;
}

void Output::commit() {
  if (plan_->replaces_files) {
    file_->commit();
  } else {
    // Another job took the name meanwhile.
    while (!file_->commit_as_new(path_of(current_).filename())) find_free_names();
  }
  files_.push_back(path_of(current_));
  committed_ = current_ + 1;
}

}  // namespace upslope

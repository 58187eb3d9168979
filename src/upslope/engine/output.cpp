#include "upslope/engine/output.h"

#include <algorithm>
#include <cctype>

#include "upslope/core/error.h"
#include "upslope/io/safetensors.h"

namespace upslope {

Output::Output(const JobPlan& plan, const std::optional<Shape>& latent_row) : plan_(&plan) {
  const Settings& settings = plan.settings;
  std::string ending = plan.output.extension();
  std::ranges::transform(ending, ending.begin(), [](unsigned char c) { return std::tolower(c); });
  if (ending != ".safetensors") {
    require_input(!latent_row, "--output {} cannot hold --output_type latent. Give it the ending .safetensors",
                  plan.output.string());
    choose_clip_writer(ending);
  }
  if (!plan.replaces_files) find_free_names();
  for (size_t i = 0; i < (open_clip_ == nullptr ? 1 : settings.prompt.size()); ++i) {
    require_no_input("--output", path_of(i), plan.files_read);
    const PendingFile trial(path_of(i));
  }
  if (open_clip_ != nullptr) return;

  file_ = std::make_unique<PendingFile>(path_of(0));
  if (latent_row) write_header("latents", *latent_row);
}

void Output::write_header(const std::string& name, const Shape& row) {
  const size_t prompts = plan_->settings.prompt.size();
  std::map<std::string, std::string> metadata;
  if (plan_->has_metadata) metadata[settings_key] = plan_->record_of(0, prompts).dump();
  file_->write(safetensors_header(name, row.with(0, static_cast<int64_t>(prompts)), metadata));
  has_header_ = true;
}

void Output::choose_clip_writer(const std::string& ending) {
  if (ending == ".mp4") {
    require_ffmpeg("libx264");
    open_clip_ = write_mp4;
  } else if (ending == ".gif") {
    require_ffmpeg("gif");
    open_clip_ = write_gif;
  } else {
    require_input(ending == ".png", "--output {} is of no known form. End it in .mp4, .gif, .png or .safetensors",
                  plan_->output.string());
    open_clip_ = write_png;
  }
}

void Output::find_free_names() {
  for (size_t i = committed_; i < plan_->settings.prompt.size();) {
    const bool is_taken = lexists(path_of(i));
    number_ += is_taken ? 1 : 0;
    i = is_taken ? committed_ : i + 1;
  }
}

std::filesystem::path Output::path_of(size_t index) const {
  std::filesystem::path path = numbered(plan_->output, number_);
  const size_t prompts = plan_->settings.prompt.size();
  if (open_clip_ == nullptr || prompts == 1) return path;
  const size_t digits = std::to_string(prompts - 1).size();
  return path.parent_path() /
         fmt::format("{}_{:0{}}{}", path.stem().string(), index, digits, path.extension().string());
}

void Output::add(std::span<const float> values) {
  const Settings& settings = plan_->settings;
  const auto channels = [&] { return std::ssize(values) / (settings.height * settings.width); };
  if (open_clip_ == nullptr) {
    if (!has_header_) write_header("video", {1, settings.num_frames, settings.height, settings.width, channels()});
    file_->write({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    return;
  }
  if (!clip_) {
    if (!plan_->replaces_files) find_free_names();
    file_ = std::make_unique<PendingFile>(path_of(current_));
    clip_ = open_clip_(*file_, {.frames = settings.num_frames,
                                .height = settings.height,
                                .width = settings.width,
                                .fps = settings.fps,
                                .title = settings.prompt[current_],
                                .comment = plan_->has_metadata ? plan_->record_of(current_, 1).dump() : "",
                                .channels = channels()});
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

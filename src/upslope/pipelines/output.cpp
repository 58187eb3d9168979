#include "upslope/pipelines/output.h"

#include <algorithm>
#include <cctype>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/safetensors.h"

namespace upslope {

Output::Output(std::filesystem::path path, Settings settings, const Json& made_by,
               const std::optional<Shape>& latent_row)
    : path_(std::move(path)),
      settings_(std::move(settings)),
      made_by_(made_by.dump(-1, ' ', false, Json::error_handler_t::replace)),
      wants_frames_(!latent_row) {
  std::string ending = path_.extension();
  std::ranges::transform(ending, ending.begin(), [](unsigned char c) { return std::tolower(c); });

  if (ending == ".safetensors") {
    const int64_t rows = std::ssize(settings_.prompt);
    const Shape shape = latent_row ? latent_row->with(0, rows)
                                   : Shape{rows, settings_.num_frames, settings_.height, settings_.width, 3};
    tensor_file_ = std::make_unique<PendingFile>(path_);
    tensor_file_->write(
        safetensors_header(latent_row ? "latents" : "video", shape, {{settings_key, metadata(settings_)}}));
    return;
  }
  require_input(!latent_row, "--output {} cannot hold --output_type latent. Give it the ending .safetensors",
                path_.string());
  if (ending == ".mp4") {
    require_ffmpeg("libx264");
    open_clip_ = write_mp4;
  } else if (ending == ".gif") {
    require_ffmpeg("gif");
    open_clip_ = write_gif;
  } else {
    require_input(ending == ".png", "--output {} is of no known form. End it in .mp4, .gif, .png or .safetensors",
                  path_.string());
    open_clip_ = write_png;
  }
  for (size_t i = 0; i < settings_.prompt.size(); ++i) const PendingFile trial(path_of(i));
}

std::filesystem::path Output::path_of(size_t index) const {
  if (open_clip_ == nullptr || settings_.prompt.size() == 1) return path_;
  const size_t digits = std::to_string(settings_.prompt.size() - 1).size();
  return path_.parent_path() /
         fmt::format("{}_{:0{}}{}", path_.stem().string(), index, digits, path_.extension().string());
}

void Output::add(std::span<const float> values) {
  if (tensor_file_) {
    tensor_file_->write({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    return;
  }
  if (!clip_) {
    clip_ = open_clip_(path_of(current_), {.frames = settings_.num_frames,
                                           .height = settings_.height,
                                           .width = settings_.width,
                                           .fps = settings_.fps,
                                           .title = settings_.prompt[current_],
                                           .comment = metadata(settings_.part(current_, 1))});
  }
  clip_->add(values);
}

void Output::finish_prompt() {
  ++current_;
  if (clip_) {
    std::exchange(clip_, nullptr)->finish();
  } else if (current_ == settings_.prompt.size()) {
    tensor_file_->commit();
  } else {
    return;
  }
  committed_ = current_;
}

std::string Output::metadata(const Settings& settings) const {
  Json json = Json::parse(made_by_);
  json.update(settings);
  return json.dump();
}

}  // namespace upslope

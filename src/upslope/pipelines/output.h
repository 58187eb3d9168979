#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "upslope/core/shape.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/io/pending_file.h"
#include "upslope/models/settings.h"

namespace upslope {

/// Where a job's results go: a media file for each prompt, or one .safetensors with a row for each.
class Output {
 public:
  /// An InputError, before any work, unless every file can be written. With `latent_row`, the shape of one prompt's
  /// latents, those are the result. `made_by` holds what the metadata tells beside the settings.
  Output(std::filesystem::path path, Settings settings, const nlohmann::json& made_by,
         const std::optional<Shape>& latent_row);

  bool wants_frames() const { return wants_frames_; }
  /// The file that holds prompt `index`'s result.
  std::filesystem::path path_of(size_t index) const;
  /// How many prompts' results are safely in their place.
  size_t committed() const { return committed_; }

  /// The next frame of the current prompt, or all of its latents.
  void add(std::span<const float> values);
  /// Moves on to the next prompt.
  void finish_prompt();

 private:
  std::string metadata(const Settings& settings) const;

  std::filesystem::path path_;
  Settings settings_;
  std::string made_by_;
  bool wants_frames_;
  decltype(&write_mp4) open_clip_ = nullptr;  // null for .safetensors
  std::unique_ptr<ClipWriter> clip_;
  std::unique_ptr<PendingFile> tensor_file_;
  size_t current_ = 0;
  size_t committed_ = 0;
};

/// The key in a .safetensors file's metadata that holds its settings, as JSON.
inline constexpr const char* settings_key = "upslope";

}  // namespace upslope

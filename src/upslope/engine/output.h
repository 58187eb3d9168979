#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "upslope/engine/job_plan.h"
#include "upslope/io/media/clip_writer.h"

namespace upslope {

/// Returns the file for prompt `index`'s result. A `number` above 1 gives another name, for when that one is taken.
std::filesystem::path output_path(const JobPlan& plan, size_t index, int64_t number = 1);

/// Where a job's results go: a media file for each prompt, or one .safetensors with a row for each.
class Output {
 public:
  /// Throws an InputError, before any work, unless every file can be written. It makes no file or folder yet. If
  /// `latent_row`, the shape of one prompt's latents, is given, the output holds latents instead of frames. The plan
  /// must outlive this object.
  Output(const JobPlan& plan, const std::optional<Shape>& latent_row);

  /// The file that is to hold prompt `index`'s result.
  std::filesystem::path path_of(size_t index) const { return output_path(*plan_, index, number_); }
  /// Return how many prompts' results are committed, and the files that hold them.
  size_t committed() const { return committed_; }
  const std::vector<std::filesystem::path>& files() const { return files_; }

  /// Appends the next frame of the current prompt, or all of its latents. A frame's size shows whether it has alpha.
  void add(std::span<const float> values);
  void finish_prompt();

 private:
  void start_tensor_file(const std::string& name, const Shape& row);
  void find_free_names();
  void commit();

  const JobPlan* plan_;
  std::optional<Shape> latent_row_;
  int64_t number_ = 1;                  // This number makes the output's name a free one.
  OpenClipWriter open_clip_ = nullptr;  // This is null for a .safetensors output.
  std::unique_ptr<PendingFile> file_;
  std::unique_ptr<ClipWriter> clip_;
  size_t current_ = 0;
  size_t committed_ = 0;
  std::vector<std::filesystem::path> files_;
};

/// The key in a .safetensors file's metadata that holds its job's record.
inline constexpr const char* settings_key = "upslope";

}  // namespace upslope

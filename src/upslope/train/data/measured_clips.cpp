#include "upslope/train/data/measured_clips.h"

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/pending_file.h"

namespace upslope::train {

MeasuredClips::MeasuredClips(std::filesystem::path file) : file_(std::move(file)) {
  if (file_.empty()) return;
  try {
    earlier_ = read_json_object(file_).get<Extents>();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the clips are measured again
  }
  std::erase_if(earlier_, [](const auto& entry) { return std::ranges::min(entry.second) < 1; });
}

ClipExtent MeasuredClips::extent_of(const std::filesystem::path& clip, const std::string& fingerprint, int64_t fps) {
  const std::string key = fmt::format("{} at {}", fingerprint, fps);
  if (const auto found = earlier_.find(key); found != earlier_.end()) {
    const auto [height, width, frames] = used_[key] = found->second;
    return {height, width, frames};
  }
  const ClipExtent extent = measure_clip(clip, fps);
  used_[key] = {extent.height, extent.width, extent.frames};
  return extent;
}

void MeasuredClips::save() const {
  if (file_.empty() || used_ == earlier_) return;
  PendingFile file(file_, "--data");
  file.write(Json(used_).dump());
  file.commit();
}

}  // namespace upslope::train

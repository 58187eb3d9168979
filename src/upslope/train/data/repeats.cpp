#include "upslope/train/data/repeats.h"

#include <algorithm>
#include <charconv>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/train/data/folders.h"

namespace upslope::train {
namespace {

/// Returns 0 unless the text is a count within the limit.
int64_t repeat_count_in(std::string_view text) {
  int64_t count = 0;
  const bool is_number = std::from_chars(text.begin(), text.end(), count).ptr == text.end();
  return is_number && !text.starts_with('0') && count > 0 && count <= most_repeats ? count : 0;
}

}  // namespace

int64_t repeats_of(const std::filesystem::path& file, const Repeats& repeats) {
  for (std::filesystem::path folder = file.parent_path(); folder.has_relative_path(); folder = folder.parent_path()) {
    if (const auto found = repeats.find(folder); found != repeats.end()) return found->second;
  }
  return 1;
}

Repeats repeats_in_names(std::span<const Captioned> clips) {
  Repeats repeats;
  for (const Captioned& clip : clips) {
    std::filesystem::path folder;
    for (const std::filesystem::path& part : std::filesystem::path(clip.file).parent_path()) {
      folder /= part;
      const size_t end = part.native().find('_');
      const int64_t count = end == std::string::npos ? 0 : repeat_count_in(part.native().substr(0, end));
      if (count > 0) repeats[folder] = count;
    }
  }
  return repeats;
}

Repeats parse_repeats(std::span<const std::string> words, std::span<const Captioned> clips) {
  Repeats repeats;
  for (const std::string& word : words) {
    const size_t equals = word.rfind('=');
    const int64_t count = equals == std::string::npos ? 0 : repeat_count_in(word.substr(equals + 1));
    require_input(count > 0, "--repeats {:.200} is not FOLDER=N, with N from 1 to {}", word, most_repeats);
    const std::filesystem::path folder =
        (std::filesystem::path(word.substr(0, equals)) / "").lexically_normal().parent_path();
    require_input(!folder.empty() &&
                      std::ranges::any_of(clips, [&](const Captioned& clip) { return lies_in(clip.file, folder); }),
                  "--repeats {:.200} names no folder of clips inside --data. Give the folder's path from there", word);
    repeats[folder] = count;
  }
  return repeats;
}

std::string repeats_as_text(const Repeats& repeats) { return Json(repeats).dump(); }

Repeats repeats_from_text(const std::string& text, const std::string& origin) {
  if (text.empty()) return {};
  const Json counts = parse_json_object(text, origin);
  Repeats repeats;
  for (const auto& [folder, count] : counts.items()) {
    repeats[folder] = repeat_count_in(count.dump());
    require_input(repeats[folder] > 0, "{} repeats {:.200} {} times, but the count must be from 1 to {}", origin,
                  folder, excerpt(count), most_repeats);
  }
  return repeats;
}

}  // namespace upslope::train

#include "upslope/train/data/captions.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <set>

#include "upslope/core/error.h"
#include "upslope/io/text/prompt.h"
#include "upslope/io/text/unicode.h"
#include "upslope/train/data/folders.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;

bool is_utf8(std::string_view name) { return valid_utf8_prefix(name) == name.size(); }

/// Names are compared in Unicode's NFC, since macOS stores them decomposed and tables seldom do.
std::string normalised_name(const fs::path& file) {
  return nfc(fs::path(file).replace_extension().native()) + to_lower(nfc(file.extension().native()));
}

bool is_caption_file(const fs::path& file) {
  const std::string ending = to_lower(file.extension().native());
  return ending == ".txt" || ending == ".caption";
}

/// The word must stand alone: "sks" is not in "desks".
bool mentions(std::string_view caption, std::string_view word) {
  const auto is_letter = [&](size_t at) {
    return at < caption.size() && std::isalnum(static_cast<unsigned char>(caption[at])) != 0;
  };
  for (size_t at = caption.find(word); at != std::string_view::npos; at = caption.find(word, at + 1)) {
    if (!is_letter(at - 1) && !is_letter(at + word.size())) return true;
  }
  return false;
}

// The placeholder is ai-toolkit's.
std::string with_trigger_word(std::string caption, const std::string& word) {
  constexpr std::string_view place = "[trigger]";
  if (caption.find(place) == std::string::npos) return mentions(caption, word) ? caption : word + ", " + caption;
  for (size_t at = caption.find(place); at != std::string::npos; at = caption.find(place, at + word.size()))
    caption.replace(at, place.size(), word);
  return caption;
}

class ClipFinder {
 public:
  explicit ClipFinder(fs::path folder) : folder_(std::move(folder)), listing_(list_folder(folder_)) {
    for (const auto& [file, reason] : listing_.passed_over) found_.file_reports[file] = {reason};
    for (const std::string& file : listing_.files) {
      found_.file_reports[file] = {reason_if_unused(file)};
      if (is_utf8(file)) on_disk_.emplace(normalised_name(file), file);
    }
  }

  CaptionedClips find(const std::string& trigger_word) && {
    for (const std::string& table : tables()) add_rows_of(table);
    for (const std::string& file : listing_.files) {
      if (is_utf8(file) && is_clip_or_still(file) && !table_of_.contains(file)) add_caption_beside(file);
    }
    if (!trigger_word.empty()) add_trigger_word(trigger_word);
    std::ranges::sort(found_.clips);
    return std::move(found_);
  }

 private:
  static std::string reason_if_unused(const std::string& file) {
    if (!is_utf8(file)) return "its name is not UTF-8";
    if (is_clip_or_still(file)) return "it has no caption";
    if (is_caption_file(file)) return "no clip or still takes its caption from it";
    return "it is no clip, still or caption of a known format";
  }

  /// Returns the caption tables, those of outer folders first.
  std::vector<std::string> tables() const {
    std::map<fs::path, std::string> by_folder;
    for (const std::string& file : listing_.files) {
      if (!is_utf8(file) || !is_caption_table(file)) continue;
      const auto [other, is_alone] = by_folder.emplace(fs::path(file).parent_path(), file);
      require_input(is_alone, "--data {} has both {} and {}. Keep one", folder_.string(), other->second, file);
    }
    std::vector<std::string> files;
    files.reserve(by_folder.size());
    for (const auto& entry : by_folder) files.push_back(entry.second);
    return files;
  }

  std::optional<std::string> name_on_disk(const fs::path& file) const {
    if (std::ranges::binary_search(listing_.files, file.native())) return file;
    const auto found = on_disk_.find(normalised_name(file));
    return found == on_disk_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Returns the path relative to the folder, or nothing if it leads outside.
  std::optional<fs::path> place_inside(const fs::path& named) const {
    fs::path file = named.lexically_normal();
    if (file.is_absolute()) {
      std::error_code unreadable;
      file = (fs::weakly_canonical(file.parent_path(), unreadable) / file.filename())
                 .lexically_relative(fs::canonical(folder_));
    }
    return file.empty() || *file.begin() == ".." ? std::nullopt : std::optional(file);
  }

  void add_rows_of(const std::string& table) {
    found_.file_reports[table] = {};
    const fs::path home = fs::path(table).parent_path();
    for (const auto& [name, caption] : read_caption_table(folder_ / table)) {
      const std::optional<fs::path> place = place_inside(home / name);
      if (!place) {
        found_.file_reports[home / name] = {
            fmt::format("{} names it, but it lies outside --data. Copy it there", table)};
        continue;
      }
      const std::string file = name_on_disk(*place).value_or(*place);
      if (const std::string& first = table_of_.emplace(file, table).first->second; first != table) {
        found_.file_reports[file].changes.push_back(
            {"captioned twice", fmt::format("{} counts, and not {}", first, table)});
      } else if (std::error_code missing; !fs::is_regular_file(folder_ / file, missing)) {
        found_.file_reports[file] = {fmt::format("{} names it, but there is no such file", table)};
      } else {
        add(file, caption);
      }
    }
  }

  void add_caption_beside(const std::string& file) {
    for (const char* ending : {".txt", ".caption"}) {
      for (const fs::path& place : {fs::path(file).replace_extension(ending), fs::path(file).concat(ending)}) {
        const std::optional<std::string> beside = name_on_disk(place);
        if (!beside) continue;
        const bool is_added = add(file, read_caption_file(folder_ / *beside));
        found_.file_reports[*beside] = {is_added ? "" : "it is empty"};
        if (is_added) return;
      }
    }
  }

  void add_trigger_word(const std::string& word) {
    for (Captioned& clip : found_.clips) clip.caption = with_trigger_word(clip.caption, word);
    for (const std::string& file : listing_.files) {
      if (!is_utf8(file) || !is_clip_or_still(file) || captioned_.contains(file)) continue;
      add(file, word);
      found_.file_reports[file].changes.push_back({"captioned", "with the trigger word alone"});
    }
  }

  bool add(const std::string& file, const std::string& caption) {
    FileReport& file_report = found_.file_reports[file];
    if (!clean_prompt(caption).empty()) {
      found_.clips.push_back({file, caption});
      captioned_.insert(file);
      file_report.why_skipped.clear();
      return true;
    }
    if (!captioned_.contains(file)) file_report.why_skipped = "its caption is empty";
    return false;
  }

  fs::path folder_;
  Listing listing_;
  std::map<std::string, std::string> on_disk_;   // The keys are the files' normalised names.
  std::map<std::string, std::string> table_of_;  // This gives the first table that names each file.
  std::set<std::string> captioned_;
  CaptionedClips found_;
};

}  // namespace

CaptionedClips find_clips(const fs::path& folder, const std::string& trigger_word) {
  return ClipFinder(folder).find(trigger_word);
}

}  // namespace upslope::train

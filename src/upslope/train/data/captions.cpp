#include "upslope/train/data/captions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/media/clip_reader.h"
#include "upslope/io/text/prompt.h"
#include "upslope/io/text/unicode.h"
#include "upslope/train/data/text_files.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;
using Keys = std::span<const std::string_view>;

// As Hugging Face's datasets, DiffSynth and others name them. The earlier are preferred.
constexpr auto file_keys = std::to_array<std::string_view>(
    {"file_name", "filename", "file", "path", "video", "video_path", "image", "image_path", "media_path"});
constexpr auto caption_keys = std::to_array<std::string_view>({"caption", "text", "prompt"});

std::string trimmed(std::string_view text) {
  const size_t first = std::min(text.find_first_not_of(" \t\n"), text.size());
  return std::string(text.substr(first, text.find_last_not_of(" \t\n") + 1 - first));
}

Captioned listed(std::string file, std::string_view caption, const std::string& origin) {
  require_valid_prompt(caption, origin);
  require_input(!file.empty() && valid_utf8_prefix(file) == file.size(), "{} names no file. Give each caption one",
                origin);
  std::ranges::replace(file, '\\', '/');
  return {fs::path(file).lexically_normal(), trimmed(caption)};
}

size_t place_of(Keys keys, const std::vector<std::string>& names, const std::string& origin) {
  for (const std::string_view key : keys) {
    const auto found = std::ranges::find(names, key, [](const std::string& name) { return to_lower(trimmed(name)); });
    if (found != names.end()) return static_cast<size_t>(found - names.begin());
  }
  throw InputError("{} has none of {}, but {:.200}. Name the columns file_name and caption", origin,
                   fmt::join(keys, ", "), fmt::format("{}", names));
}

std::vector<Captioned> read_csv_captions(const fs::path& path) {
  const std::vector<CsvRow> rows = parse_csv(read_text_file(path), path);
  if (rows.empty()) return {};
  const std::vector<std::string>& names = rows[0].fields;
  const size_t file = place_of(file_keys, names, "the first line of " + path.string());
  const size_t caption = place_of(caption_keys, names, "the first line of " + path.string());
  std::vector<Captioned> clips;
  for (const auto& [line, fields] : std::span(rows).subspan(1)) {
    const std::string origin = fmt::format("line {} of {}", line, path.string());
    require_input(fields.size() == names.size(),
                  "{} has {} fields, but the first has {}. Put a caption that holds a comma in double quotes", origin,
                  fields.size(), names.size());
    clips.push_back(listed(trimmed(fields[file]), fields[caption], origin));
  }
  return clips;
}

std::vector<Captioned> read_jsonl_captions(const fs::path& path) {
  std::vector<Captioned> clips;
  std::istringstream lines(read_text_file(path));
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::string origin = fmt::format("line {} of {}", ++number, path.string());
    if (trimmed(line).empty()) continue;
    const Json object = parse_json_object(line, origin);
    std::vector<std::string> names;
    for (const auto& item : object.items()) names.push_back(item.key());
    const auto text_of = [&](Keys keys) {
      const std::string& name = names[place_of(keys, names, origin)];
      require_input(object[name].is_string(), "{}: {} is {}. Give text", origin, name, excerpt(object[name]));
      return object[name].get<std::string>();
    };
    clips.push_back(listed(text_of(file_keys), text_of(caption_keys), origin));
  }
  return clips;
}

std::vector<Captioned> read_captions_beside(const fs::path& folder, const std::vector<std::string>& media) {
  std::vector<Captioned> clips;
  for (const std::string& file : media) {
    const fs::path path = folder / file;
    const std::array places{fs::path(path).replace_extension(".txt"), fs::path(path).replace_extension(".TXT"),
                            fs::path(path).concat(".txt")};
    const auto* const found = std::ranges::find_if(places, is_named);
    if (found == places.end()) continue;
    const std::string caption = read_text_file(*found);
    require_valid_prompt(caption, found->string());
    clips.push_back({file, trimmed(caption)});
  }
  return clips;
}

}  // namespace

std::vector<std::string> files_under(const fs::path& folder) {
  std::vector<std::string> files;
  try {
    for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
      std::error_code is_broken;
      if (entry->path().filename().native().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory(is_broken)) {
        files.push_back(entry->path().lexically_relative(folder));
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError("--data {} cannot be read: {}. Name a folder", folder.string(), error.code().message());
  }
  std::ranges::sort(files);
  return files;
}

CaptionedClips find_clips(const fs::path& folder) {
  std::vector<std::string> media = files_under(folder);
  std::erase_if(media, [](const std::string& file) { return medium_of(file) == Medium::none; });
  const fs::path csv = folder / "metadata.csv";
  const fs::path jsonl = folder / "metadata.jsonl";
  require_input(!is_named(csv) || !is_named(jsonl), "--data {} has both metadata.csv and metadata.jsonl. Keep one",
                folder.string());
  CaptionedClips found;
  if (is_named(csv)) {
    found.clips = read_csv_captions(csv);
  } else {
    found.clips = is_named(jsonl) ? read_jsonl_captions(jsonl) : read_captions_beside(folder, media);
  }
  std::ranges::sort(found.clips, {}, [](const Captioned& clip) { return std::tie(clip.file, clip.caption); });
  for (const std::string& file : media) {
    if (!std::ranges::binary_search(found.clips, file, {}, &Captioned::file)) found.uncaptioned.push_back(file);
  }
  return found;
}

}  // namespace upslope::train

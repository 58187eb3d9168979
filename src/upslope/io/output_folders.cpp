#include "upslope/io/output_folders.h"

#include <climits>

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/pending_file.h"

namespace upslope {

bool names_a_folder(const std::filesystem::path& output) {
  std::error_code unreadable;
  return output.native().ends_with('/') || (!output.has_extension() && is_directory(output, unreadable));
}

void require_writable(const std::filesystem::path& file, std::string_view flag) {
  std::filesystem::path first_new = file;
  for (; first_new.has_parent_path() && !lexists(first_new.parent_path()); first_new = first_new.parent_path()) {
    require_input(first_new.filename().native().size() <= NAME_MAX, "{} {} cannot be written: {}. Shorten it", flag,
                  file.string(), system_reason(ENAMETOOLONG));
  }
  const PendingFile trial(first_new, first_new == file ? flag : fmt::format("{} {}: its folder", flag, file.string()));
}

std::filesystem::path with_folders_made(std::filesystem::path file, std::string_view flag) {
  std::error_code error;
  if (file.has_parent_path()) std::filesystem::create_directories(file.parent_path(), error);
  require_input(!error, "{} {} cannot be written: {}. Name a file in a folder that you may write to", flag,
                file.string(), error.message());
  return file;
}

}  // namespace upslope

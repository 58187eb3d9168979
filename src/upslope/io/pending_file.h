#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "upslope/io/descriptor.h"

namespace upslope {

/// A file that appears whole or not at all. It is written beside its place, and commit() moves it there.
/// Until then it has no name, where the file system allows, so that even a killed process leaves nothing.
class PendingFile {
 public:
  /// An InputError where the place cannot be written, which names `flag`.
  explicit PendingFile(const std::filesystem::path& path, std::string_view flag = "--output");
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  const std::filesystem::path& path() const { return path_; }
  /// Where the bytes are until commit().
  const std::filesystem::path& temporary() const { return temporary_; }

  /// Appends, also to what another program wrote.
  void write(std::string_view bytes);
  void commit();
  /// Takes another name in the same folder, unless a file has that name.
  [[nodiscard]] bool commit_as_new(const std::filesystem::path& name);

 private:
  bool is_named() const { return temporary_.parent_path() == path_.parent_path(); }
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor file_;
};

/// `path` for the first, and then NAME-2.ENDING, NAME-3.ENDING and so on.
std::filesystem::path numbered(const std::filesystem::path& path, int64_t number);
/// The first of those that no file has.
std::filesystem::path free_name(const std::filesystem::path& path);

/// An InputError where `output` is one of `inputs`, by whatever name or link.
void require_no_input(std::string_view flag, const std::filesystem::path& output,
                      std::span<const std::filesystem::path> inputs);

}  // namespace upslope

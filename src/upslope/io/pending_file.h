#pragma once

#include <filesystem>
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

 private:
  bool is_named() const { return temporary_.parent_path() == path_.parent_path(); }
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor file_;
};

}  // namespace upslope

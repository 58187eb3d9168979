#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "upslope/core/weight.h"

namespace upslope {

/// Whether there is such a name. True of a broken link too, which is what a hub's cache holds after a cut download.
inline bool is_named(const std::filesystem::path& path) {
  std::error_code unreadable;
  return std::filesystem::exists(std::filesystem::symlink_status(path, unreadable));
}

/// One of a model's files, mapped read-only. A missing or empty file, or a Git LFS pointer, is an InputError.
class MappedFile final : public HostMemory {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override;

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(data_), size_}; }
  std::string_view text() const { return {static_cast<const char*>(data_), size_}; }

  void evict(std::span<const std::byte> bytes) const override;

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace upslope

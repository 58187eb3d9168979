#include "upslope/io/known_files.h"

#include "upslope/core/environment.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

fs::path link_for(const std::string& digest) {
  const fs::path cache = user_folder("XDG_CACHE_HOME", ".cache");
  const bool is_digest = !digest.empty() && digest.find_first_not_of("0123456789abcdef") == std::string::npos;
  return cache.empty() || !is_digest ? fs::path() : cache / "upslope/files" / digest;
}

}  // namespace

void remember_file(const std::string& digest, const fs::path& path) {
  const fs::path link = link_for(digest);
  if (link.empty()) return;
  std::error_code ignored;
  const fs::path target = fs::absolute(path, ignored);
  if (remembered_file(digest) == target) return;
  fs::create_directories(link.parent_path(), ignored);
  fs::permissions(link.parent_path(), fs::perms::owner_all, ignored);
  fs::remove(link, ignored);
  fs::create_symlink(target, link, ignored);
}

fs::path remembered_file(const std::string& digest) {
  std::error_code none;
  return fs::read_symlink(link_for(digest), none);
}

}  // namespace upslope

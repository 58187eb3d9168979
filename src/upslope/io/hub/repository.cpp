#include "upslope/io/hub/repository.h"

#include <pwd.h>
#include <unistd.h>

#include "upslope/core/environment.h"

namespace upslope {

Revision Repository::latest() const {
  try {
    return list();
  } catch (const Json::exception& error) {
    client_.refuse_reply(error.what());
  }
}

std::filesystem::path path_from(const char* variable, const std::filesystem::path& otherwise) {
  std::string path(environment(variable).empty() ? otherwise.native() : environment(variable));
  if (path != "~" && !path.starts_with("~/")) return path;
  const passwd* user = environment("HOME").empty() ? getpwuid(getuid()) : nullptr;
  return path.replace(0, 1, user == nullptr ? environment("HOME") : user->pw_dir);
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace upslope

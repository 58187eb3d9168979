#include "upslope/io/text/lines.h"

#include <fstream>

#include "upslope/core/error.h"
#include "upslope/io/descriptor.h"
#include "upslope/io/text/unicode.h"

namespace upslope {

std::vector<std::string> read_lines(const std::filesystem::path& path, std::string_view flag) {
  constexpr size_t largest_file = size_t{16} << 20;
  std::ifstream file(path, std::ios::binary);  // The file is not memory-mapped, since it may be a pipe.
  std::string text(largest_file + 1, 0);
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    throw InputError("{} {} cannot be read: {}. Check the path", flag, path.string(), system_reason());
  }
  text.resize(static_cast<size_t>(file.gcount()));
  require_input(text.size() <= largest_file, "{} {} is over the limit of {} bytes. Split it", flag, path.string(),
                largest_file);

  std::vector<std::string> lines;
  size_t start = text.starts_with("\ufeff") ? std::string_view("\ufeff").size() : 0;
  while (start < text.size()) {
    const size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    const std::string& line = lines.emplace_back(text.substr(start, end - start));
    const size_t valid = valid_utf8_prefix(line);
    require_input(valid == line.size(),
                  "line {} of {} {} is not UTF-8 text, from byte {} on. Save or convert it as UTF-8", lines.size(),
                  flag, path.native(), valid + 1);
    start = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  return lines;
}

}  // namespace upslope

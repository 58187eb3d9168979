#include "support/files.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"

namespace upslope::test {

fs::path data(const std::string& name) {
  const fs::path named = outside_folder("UPSLOPE_TEST_DATA");
  return (named.empty() ? install_root() / "share/upslope/test-data" : named) / name;
}

fs::path model_folder(const std::string& name) {
  return name == "wan-shapes" ? install_root() / "share/upslope/wan-shapes" : data(name);
}

fs::path outside_folder(const char* variable) {
  const fs::path named = environment(variable);
  return fs::is_directory(named) ? fs::absolute(named) : fs::path();
}

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const fs::path& path, std::string_view bytes) { std::ofstream(path, std::ios::binary) << bytes; }

void edit_file(const fs::path& path, std::string_view from, std::string_view to) {
  std::string bytes = read_file(path);
  const size_t at = bytes.find(from);
  require<Error>(at != std::string::npos, "{} does not hold {}", path.string(), from);
  write_file(path, bytes.replace(at, from.size(), to));
}

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "upslope-test-XXXXXX";
  require<Error>(mkdtemp(name.data()) != nullptr, "no scratch folder can be made");
  path_ = fs::canonical(name);
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::vector<std::string> Scratch::names() const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(path_)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

testing::AssertionResult contains_all(std::string_view text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string_view::npos)
      return testing::AssertionFailure() << "no '" << part << "' in: " << text;
  }
  return testing::AssertionSuccess();
}

}  // namespace upslope::test

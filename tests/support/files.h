#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace upslope::test {

namespace fs = std::filesystem;

/// tests/data, or the folder in UPSLOPE_TEST_DATA.
fs::path data(const std::string& name);

/// "wan-shapes", or a model in tests/data.
fs::path model_folder(const std::string& name);

/// The folder that an environment variable names; empty where it names none that exists.
fs::path outside_folder(const char* variable);

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view bytes);
/// Replaces the first `from`, which must be there.
void edit_file(const fs::path& path, std::string_view from, std::string_view to);

/// A fresh folder that is removed with all it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const fs::path& path() const { return path_; }
  fs::path operator/(const std::string& name) const { return path_ / name; }
  /// The names in it, sorted.
  std::vector<std::string> names() const;

 private:
  fs::path path_;
};

testing::AssertionResult contains_all(std::string_view text, const std::vector<std::string>& parts);

/// Whether `work` throws a Failure whose message holds every one of `parts`.
template <class Failure>
testing::AssertionResult throws(const std::function<void()>& work, const std::vector<std::string>& parts) {
  try {
    work();
  } catch (const Failure& error) {
    return contains_all(error.what(), parts);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace upslope::test

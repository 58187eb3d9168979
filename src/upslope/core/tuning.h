#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "upslope/core/dtype.h"

namespace upslope {

/// A second way in which a vendor's libraries give an op.
struct Path {
  std::string_view name;
  std::string_view op;
  bool is_default;  // whether it is taken until `upslope tune` has tried it
};

/// The paths that a device takes, each for one type. They are kept in a file for the hardware and its software.
class Tuning {
 public:
  enum class Choice : uint8_t { off, on, wrong };

  /// Reads the user's file for `system`, if there is one. An InputError where that is not in the format of text().
  explicit Tuning(std::string_view system);

  /// For a kernel to ask, once it knows that the path could serve its call.
  bool takes(const Path& path, DType dtype);
  /// What has been asked since the last call, by the names that choices have: "NAME TYPE".
  std::map<std::string, Path> take_asked();

  std::map<std::string, Choice> choices() const;
  void choose(const std::string& name, Choice choice);

  /// Empty where the user has no cache folder.
  const std::filesystem::path& file() const { return file_; }
  /// The line "upslope-tuning 1", and then one of "NAME TYPE CHOICE" for each.
  std::string text() const;

 private:
  std::filesystem::path file_;
  mutable std::mutex mutex_;
  std::map<std::string, Choice> choices_;
  std::map<std::string, Path> asked_;
};

std::string_view format_as(Tuning::Choice choice);

}  // namespace upslope

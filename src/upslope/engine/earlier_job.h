#pragma once

#include "upslope/io/json.h"
#include "upslope/options/arguments.h"

namespace upslope {

/// Reads the record of an earlier job from the file that `--settings_from` or `--from_latents` names, if either is
/// given.
class EarlierJob {
 public:
  explicit EarlierJob(const Arguments& given);

  /// Returns the flags that were given, completed from the record. With --from_latents, only the model's flags are
  /// completed.
  Arguments arguments() const { return Arguments(values_); }

  /// Throws an InputError if a file that was found through the record differs from the one that the earlier job read.
  void require_same_files(const Json& record) const;

 private:
  bool is_open(const std::string& flag) const { return record_.contains(flag) && !given_.has(flag); }
  std::string find(const std::string& flag, const std::string& name, const std::string& digest) const;
  void take_file(const std::string& flag);
  void take_setting(const std::string& flag);
  void take_model(bool with_loras);
  void drop_derived_settings();
  void take_settings();

  Arguments given_;
  Arguments::Values values_;
  std::string flag_;  // This is settings_from or from_latents.
  std::filesystem::path file_;
  Json record_;
  std::vector<std::string> found_;  // These flags' files were found through the record.
};

}  // namespace upslope

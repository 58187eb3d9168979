#pragma once

// The commands know nothing of the parser, which is slow to compile: each lists its flags, and reads their text.

#include <map>
#include <string>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/models/settings.h"

namespace upslope::cli {

struct Flag {
  enum class Takes : uint8_t { nothing, one, several };

  std::string name;   // without the dashes
  std::string value;  // what the help calls it
  std::string help;
  Takes takes = Takes::one;
};

/// The flags that were given. A value of the wrong kind is an InputError that names the flag.
class Arguments {
 public:
  explicit Arguments(std::map<std::string, std::vector<std::string>> values) : values_(std::move(values)) {}

  bool has(const std::string& flag) const { return values_.contains(flag); }
  std::vector<std::string> list(const std::string& flag) const;
  std::string text(const std::string& flag, const std::string& otherwise) const;
  /// The first of `choices` unless the flag gives another.
  std::string choice(const std::string& flag, const std::vector<std::string>& choices) const;
  int64_t whole(const std::string& flag, int64_t otherwise) const;
  int64_t whole(const std::string& flag, int64_t otherwise, int64_t least, int64_t most) const;
  std::vector<float> numbers(const std::string& flag) const;
  /// Such as 16GiB, 7.5G or 900MiB. A bare number is GiB.
  std::optional<size_t> bytes(const std::string& flag) const;
  double number(const std::string& flag, double otherwise) const;

 private:
  std::map<std::string, std::vector<std::string>> values_;
};

struct Command {
  std::string name;
  std::string help;
  std::vector<Flag> flags;
  void (*run)(const Arguments&);
};

Command generate_command();
Command devices_command();
Command bench_command();
Command selftest_command();
Command plan_command();
Command preprocess_command();
Command train_command();

/// `flags`, and then those that several commands share: the clip's size, and where it is computed.
std::vector<Flag> with_shared_flags(std::vector<Flag> flags);
void read_size(const Arguments& arguments, Settings& settings);
Placement read_placement(const Arguments& arguments);

}  // namespace upslope::cli

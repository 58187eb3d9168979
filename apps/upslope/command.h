#pragma once

// The commands do not include the parser, which is slow to compile. Each lists its flags, and reads their text.

#include <string>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/engine/device_flags.h"
#include "upslope/options/settings.h"

namespace upslope::cli {

struct Command {
  std::string name;
  std::string help;
  std::vector<std::string> examples;  // --help opens with these command lines.
  Flags flags;
  void (*run)(const Arguments&);
  std::string operand{};  // A word right after the command's name is this flag's value.
};

Command generate_command();
Command serve_command();
Command devices_command();
Command bench_command();
Command calibrate_command();
Command selftest_command();
Command tune_command();
Command plan_command();
Command preprocess_command();
Command train_command();
Command export_command();
Command completion_command();

/// Returns the commands in the order of --help, with their flags' second names.
std::vector<Command> all_commands();

inline Flags json_flag() {
  return {{"json", "", "Print the result as one JSON object", Flag::Takes::nothing, groups::output}};
}

}  // namespace upslope::cli

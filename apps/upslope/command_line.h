#pragma once

#include <optional>
#include <span>

#include "command.h"
#include "flag_names.h"

namespace upslope::cli {

struct CommandLine {
  const Command* command;
  Arguments arguments;
  Spellings typed;  // These flags were given by their second names.
};

/// Parses the program's arguments. If they ask for help or the version, it prints that and returns nothing.
std::optional<CommandLine> parse_command_line(std::vector<std::string> words, std::span<const Command> commands);

/// Returns the message with each flag in the name that the user gave it.
std::string as_typed(const Message& message, const Spellings& typed);

}  // namespace upslope::cli

#include "help.h"

#include <sstream>

#include "flag_names.h"

namespace upslope::cli {
namespace {

constexpr size_t line_length = 100;

/// Wraps `text` with a hanging indent of `indent` columns. A `label` that is too long takes a line of its own.
std::string hanging(const std::string& label, size_t indent, const std::string& text) {
  std::string done;
  std::string line = label;
  const auto end_line = [&] { done += std::exchange(line, "") + "\n"; };
  if (!label.empty() && label.size() + 2 > indent) end_line();
  std::istringstream words(text);
  for (std::string word; words >> word; line += word) {
    if (line.size() > indent && line.size() + 1 + word.size() > line_length) end_line();
    line.resize(line.size() > indent ? line.size() + 1 : indent, ' ');
  }
  end_line();
  return done;
}

std::string entry_for(const Flag& flag) {
  std::string label = "  " + dashed(flag.name);
  if (flag.takes != Flag::Takes::nothing) label += " " + flag.value + (flag.takes == Flag::Takes::several ? "..." : "");
  return hanging(label, 34, flag.help);
}

}  // namespace

std::string help_for(const Command& command) {
  std::string text = hanging("", 0, command.help + ".") + "\nExamples:\n";
  for (const std::string& example : command.examples) text += fmt::format("  upslope {} {}\n", command.name, example);
  std::vector<std::string> listed;
  for (const Flag& first : command.flags) {
    if (std::ranges::count(listed, first.group) > 0) continue;
    listed.push_back(first.group);
    text += fmt::format("\n{}:\n", first.group.empty() ? "Options" : first.group);
    for (const Flag& flag : command.flags) text += flag.group == first.group ? entry_for(flag) : "";
  }
  return text;
}

std::string help_for(std::span<const Command> commands) {
  std::string text =
      "Upslope generates video and pictures with diffusion transformers, on whatever device you have.\n\n"
      "Example:\n  upslope generate --prompt \"a red ball moving left in the snow\" -o ball.mp4\n\nCommands:\n";
  for (const Command& command : commands) text += hanging("  " + command.name, 14, command.help);
  return text + "\n`upslope COMMAND --help` lists a command's flags, and `upslope --version` prints the version.\n";
}

}  // namespace upslope::cli

// Prints a shell's completion script, which follows from the commands' flags.

#include <fmt/ranges.h>

#include <cctype>
#include <sstream>

#include "command.h"
#include "flag_names.h"

namespace upslope::cli {
namespace {

/// Returns the literal words among a flag's values, such as `random` of "N|random".
std::vector<std::string> literal_values(const Flag& flag) {
  std::vector<std::string> words;
  std::istringstream values(flag.value);
  for (std::string word; std::getline(values, word, '|');) {
    if (std::islower(static_cast<unsigned char>(word[0])) != 0) words.push_back(word);
  }
  return words;
}

bool takes_paths(const Flag& flag) {
  return flag.value.find("FILE") != std::string::npos || flag.value.find("DIR") != std::string::npos;
}

std::vector<std::string> operands_of(const Command& command) {
  const auto flag = std::ranges::find(command.flags, command.operand, &Flag::name);
  return flag == command.flags.end() ? std::vector<std::string>() : literal_values(*flag);
}

/// Returns the first sentence of a help text, with a backslash before each `special` character.
std::string description(const std::string& help, std::string_view special) {
  std::string text;
  for (const char c : help.substr(0, help.find(". "))) {
    if (special.find(c) != std::string_view::npos) text += '\\';
    text += c;
  }
  return text;
}

std::string bash_script(std::span<const Command> commands) {
  std::string names;
  std::string flags;
  std::string values;
  for (const Command& command : commands) {
    names += command.name + " ";
    std::vector<std::string> words = operands_of(command);
    for (const Flag& flag : command.flags) {
      words.push_back(dashed(flag.name));
      if (flag.takes == Flag::Takes::nothing) continue;
      values += fmt::format("    {}:{}:{}) {} ;;\n", command.name, dashed(flag.name),
                            flag.takes == Flag::Takes::several ? "*" : "1",
                            takes_paths(flag) ? "compopt -o default; return"
                                              : fmt::format("words='{}'", fmt::join(literal_values(flag), " ")));
    }
    flags += fmt::format("    {}) words='{} --help' ;;\n", command.name, fmt::join(words, " "));
  }
  return fmt::format(R"sh(_upslope() {{
  local word=$2 words='{}--help --version' flag= place=0 i
  if ((COMP_CWORD > 1)); then case ${{COMP_WORDS[1]}} in
{}  esac; fi
  # The word is value number $place of the last flag before it. Bash makes a word of the = in --flag=value.
  for ((i = COMP_CWORD; i > 1; i--)); do
    [[ ${{COMP_WORDS[i]}} == -* ]] && flag=${{COMP_WORDS[i]#--}} && break
    [[ ${{COMP_WORDS[i]}} == = ]] && ((i < COMP_CWORD)) || place=$((place + 1))
  done
  [[ $flag == -? ]] || flag=--${{flag//-/_}}
  COMPREPLY=()
  if ((place > 0)); then case ${{COMP_WORDS[1]}}:$flag:$place in
{}  esac; fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -F _upslope upslope
)sh",
                     names, flags, values);
}

std::string zsh_script(std::span<const Command> commands) {
  constexpr std::string_view in_quotes = R"("$`)";
  std::string names;
  std::string cases;
  for (const Command& command : commands) {
    names += fmt::format("    \"{}:{}\"\n", command.name, description(command.help, in_quotes));
    cases += fmt::format("    {}) _arguments --help", command.name);
    if (!command.operand.empty()) cases += fmt::format(" '1: :({})'", fmt::join(operands_of(command), " "));
    for (const Flag& flag : command.flags) {
      const std::vector<std::string> words = literal_values(flag);
      std::string action = words.empty() ? " " : fmt::format("({})", fmt::join(words, " "));
      if (takes_paths(flag)) action = "_files";
      cases += fmt::format(" \\\n      \"*{}[{}]{}\"", dashed(flag.name), description(flag.help, R"("$`[])"),
                           flag.takes == Flag::Takes::nothing ? "" : fmt::format(":{}:{}", flag.name, action));
    }
    if (has_flag(command.flags, "lora")) cases += " '*:file:_files'";  // Some flags take several files.
    cases += " ;;\n";
  }
  return fmt::format(R"sh(#compdef upslope
_upslope() {{
  local -a names=(
{}  )
  if ((CURRENT == 2)); then
    _describe command names
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _upslope ]]; then _upslope "$@"; else compdef _upslope upslope; fi
)sh",
                     names, cases);
}

std::string fish_script(std::span<const Command> commands) {
  std::string script = "complete -c upslope -f\n";
  for (const Command& command : commands) {
    script += fmt::format("complete -c upslope -n __fish_use_subcommand -a {} -d '{}'\n", command.name,
                          description(command.help, "'"));
    const std::string start = fmt::format("complete -c upslope -n '__fish_seen_subcommand_from {}'", command.name);
    if (!command.operand.empty()) script += fmt::format("{} -a '{}'\n", start, fmt::join(operands_of(command), " "));
    for (const Flag& flag : command.flags) {
      const std::string value =
          takes_paths(flag) ? " -r -F" : fmt::format(" -x -a '{}'", fmt::join(literal_values(flag), " "));
      script += fmt::format("{} -{} {}{} -d '{}'\n", start, flag.name.size() == 1 ? 's' : 'l', flag.name,
                            flag.takes == Flag::Takes::nothing ? "" : value, description(flag.help, "'"));
    }
  }
  return script;
}

void print_completion(const Arguments& arguments) {
  require_input(arguments.has("shell"), "name a shell, as in `upslope completion bash`. There are bash, zsh and fish");
  const std::string shell = arguments.choice("shell", {"bash", "zsh", "fish"});
  const std::map<std::string, decltype(&bash_script)> scripts{
      {"bash", bash_script}, {"zsh", zsh_script}, {"fish", fish_script}};
  fmt::print("{}", scripts.at(shell)(all_commands()));
}

}  // namespace

Command completion_command() {
  return {.name = "completion",
          .help = "Print a script with which a shell completes commands, flags and their values",
          .examples = {"bash > ~/.local/share/bash-completion/completions/upslope", R"(zsh > "$fpath[1]/_upslope")",
                       "fish > ~/.config/fish/completions/upslope.fish"},
          .flags = {{"shell", "bash|zsh|fish", "The shell. Its name alone is enough"}},
          .run = print_completion,
          .operand = "shell"};
}

}  // namespace upslope::cli

#include "command_line.h"

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "fastvideo_flags.h"
#include "help.h"
#include "result_flags.h"
#include "upslope/core/build_id.h"
#include "upslope/engine/job_flags.h"
#include "upslope/options/suggestion.h"
#include "xdit_flags.h"

namespace upslope::cli {
namespace {

// CLI11 interprets values such as "[a, b]", "-x" and "bench". With this character before them, they all stay text.
constexpr char guard = '\'';

/// Returns the flag's name with underscores, or an empty string if the word is not a flag.
std::string flag_named_by(const std::string& word) {
  std::string name = word.substr(0, word.find('='));
  if (name.size() == 2 && name[0] == '-' && std::isalpha(static_cast<unsigned char>(name[1])) != 0) return {name[1]};
  name = name.starts_with("--") ? name.substr(2) : "";
  std::ranges::replace(name, '-', '_');
  return name;
}

/// Matches words such as -seed, or --output after a word processor has joined its dashes. It does not match a prompt,
/// which has spaces, or a number such as -1.
bool looks_like_flag(std::string_view word) {
  return std::ranges::any_of(std::array<std::string_view, 3>{"-", "–", "—"}, [&](std::string_view dash) {
    return word.starts_with(dash) && word.size() > dash.size() && word.find(' ') == std::string_view::npos &&
           (std::isalpha(static_cast<unsigned char>(word[dash.size()])) != 0 || word[dash.size()] == '-');
  });
}

/// Refuses a first word that is no command, unless it asks for help or the version.
void require_program_flag(const std::string& word, std::span<const Command> commands) {
  if (word == "-h" || word == "--help" || word == "--version") return;
  require_input(!word.starts_with('-'), "name a command before {:.80}, as in `upslope generate`. See `upslope --help`",
                word);
  std::vector<std::string> names(commands.size());
  std::ranges::transform(commands, names.begin(), &Command::name);
  throw InputError("{:.80} is no command. {}The commands are {}", word, did_you_mean(nearest_name(word, names)),
                   fmt::join(names, ", "));
}

/// Refuses a word that is neither one of the command's flags nor a value.
[[noreturn]] void refuse_word(const std::string& word, const Command& command, std::span<const Command> commands) {
  const std::string see = fmt::format("`upslope {} --help`", command.name);
  std::string name = flag_named_by(word);
  require_input(!name.empty() || looks_like_flag(word), "{:.80?} belongs to no flag. {}See {}", word,
                has_flag(command.flags, "prompt") ? "Give a prompt with --prompt, and put text in quotes. " : "", see);
  const bool has_wrong_dashes = name.empty();
  if (has_wrong_dashes) name = flag_named_by("--" + word.substr(std::min(word.find_first_not_of("-–—"), word.size())));
  command.name == "train" ? refuse_fastvideo_flag(name) : refuse_xdit_flag(name);
  const std::string meant = flag_meant_by(name, command.flags);
  const std::string hint = did_you_mean(meant.empty() ? "" : dashed(meant));
  require_input(!has_wrong_dashes, "{:.80} is no flag. {}Flags begin with two plain dashes: see {}", word, hint, see);
  require_input(command.name != "serve" || !has_flag(with_short_names(setting_flags() + Flags{cfg_flag()}), name),
                "{} is no flag of serve, since each request has its own settings. See {}", dashed(name), see);
  const auto owner = std::ranges::find_if(commands, [&](const Command& other) { return has_flag(other.flags, name); });
  throw InputError("{:.80} is no flag of {}{}. {}See {}", word.substr(0, word.find('=')), command.name,
                   owner == commands.end() ? "" : ", but of " + owner->name, hint, see);
}

/// Spells flags with underscores and guards their values. The result is in reverse order, as CLI11 takes it.
std::vector<std::string> prepare(std::span<const std::string> words, const Command& command,
                                 std::span<const Command> commands) {
  const Flags& flags = command.flags;
  std::vector<std::string> prepared{command.name};
  auto open = flags.end();  // The next word would be a value of this flag.
  bool needs_value = false;
  const auto require_value_came = [&] {
    if (needs_value) throw InputError("{0} has no value. Give {0} {1}", dashed(open->name), open->value);
  };
  for (const std::string& word : words.subspan(1)) {
    const size_t equals = word.find('=');
    const std::string name = flag_named_by(word);
    const bool is_text = name.empty() && !looks_like_flag(word);
    if (const auto flag = std::ranges::find(flags, name, &Flag::name); flag != flags.end()) {
      require_value_came();
      require_input(flag->takes != Flag::Takes::nothing || equals == std::string::npos,
                    "{} takes no value. Give it alone, or leave it out", dashed(name));
      prepared.push_back("--" + name +
                         (equals == std::string::npos ? "" : std::string("=") + guard + word.substr(equals + 1)));
      needs_value = flag->takes != Flag::Takes::nothing && equals == std::string::npos;
      open = flag;
    } else if (std::exchange(needs_value, false) ||
               (open != flags.end() && open->takes == Flag::Takes::several && is_text)) {
      prepared.push_back(guard + word);
    } else if (word == "-h" || word == "--help") {
      return {word, command.name};
    } else if (is_text && prepared.size() == 1 && !command.operand.empty()) {
      prepared.push_back("--" + command.operand + "=" + guard + word);
    } else {
      refuse_word(word, command, commands);
    }
  }
  require_value_came();
  std::ranges::reverse(prepared);
  return prepared;
}

void add_command(CLI::App& app, const Command& command) {
  CLI::App* parser = app.add_subcommand(command.name);
  parser->formatter_fn([&](const auto&... /*parser*/) { return help_for(command); });
  for (const Flag& flag : command.flags) {
    if (flag.takes == Flag::Takes::nothing) {
      parser->add_flag("--" + flag.name);
      continue;
    }
    CLI::Option* option = parser->add_option("--" + flag.name)->take_all();
    if (flag.takes == Flag::Takes::several) option->expected(1, -1)->allow_extra_args();
  }
}

Arguments::Values values_of(const CLI::App& parser, const Command& command) {
  Arguments::Values values;
  for (const Flag& flag : command.flags) {
    for (const std::string& value : parser.get_option("--" + flag.name)->results()) {
      values[flag.name].push_back(value.substr(1));
    }
  }
  return values;
}

}  // namespace

std::optional<CommandLine> parse_command_line(std::vector<std::string> words, std::span<const Command> commands) {
  if (!words.empty() && words[0] == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  require_input(!words.empty(), "name a command.\n\n{}", help_for(commands));
  const auto command = std::ranges::find(commands, words[0], &Command::name);
  if (command == commands.end()) {
    require_program_flag(words[0], commands);
    words.resize(1);
  } else {
    words = prepare(words, *command, commands);
  }

  CLI::App app("", "upslope");
  app.formatter_fn([&](const auto&... /*parser*/) { return help_for(commands); });
  app.set_version_flag("--version", "upslope " UPSLOPE_VERSION);
  if (command != commands.end()) add_command(app, *command);
  try {
    app.parse(std::move(words));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw InputError("{}. See `upslope --help`", error.what());
  }
  Arguments::Values values = values_of(*app.get_subcommands().front(), *command);
  try {
    Spellings typed = expand_short_names(values);
    return CommandLine{&*command, Arguments(std::move(values)), std::move(typed)};
  } catch (const OptionError& error) {
    throw InputError("{}", as_typed(error.message(), {}));
  }
}

std::string as_typed(const Message& message, const Spellings& typed) {
  return message.spelled([&](const std::string& flag) { return dashed(typed.contains(flag) ? typed.at(flag) : flag); });
}

}  // namespace upslope::cli

#include <CLI/CLI.hpp>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <utility>

#include "command.h"
#include "help.h"
#include "ranks.h"
#include "report.h"
#include "upslope/core/build_id.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/platform.h"
#include "xdit_flags.h"

namespace upslope::cli {
namespace {

// CLI11 interprets values such as "[a, b]", "-x" and "bench". With this character before them, they all stay text.
constexpr char guard = '\'';

volatile std::sig_atomic_t stop_signal = SIGINT;

void on_stop_signal(int signal) {
  stop_signal = signal;
  request_interrupt();
}

void handle_signals() {
  struct sigaction action = {};
  action.sa_handler = on_stop_signal;
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);  // A second signal ends the program at once.
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  // Ignoring these signals turns them into failed writes, after which the latents can still be saved.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
}

/// Returns the flag's name with underscores, or an empty string if the word is not a flag.
std::string flag_named_by(const std::string& word) {
  std::string name = word.starts_with("--") ? word.substr(2, word.find('=') - 2) : "";
  std::ranges::replace(name, '-', '_');
  return name;
}

/// Matches words such as -o, or --output after a word processor has joined its dashes. It does not match a prompt,
/// which has spaces, or a number such as -1.
bool looks_like_flag(std::string_view word) {
  return std::ranges::any_of(std::array<std::string_view, 3>{"-", "–", "—"}, [&](std::string_view dash) {
    return word.starts_with(dash) && word.size() > dash.size() && word.find(' ') == std::string_view::npos &&
           (std::isalpha(static_cast<unsigned char>(word[dash.size()])) != 0 || word[dash.size()] == '-');
  });
}

void refuse_foreign_flag(const std::string& word, const Command& command) {
  const std::string name = flag_named_by(word);
  refuse_xdit_flag(name);
  require_input(!name.empty() || word == "-h" || !looks_like_flag(word),
                "{} is no flag. Flags begin with two plain dashes: see `upslope {} --help`", word, command.name);
}

/// Spells flags with underscores and guards their values. The result is in reverse order, as CLI11 takes it.
std::vector<std::string> prepare(std::span<char*> words, const std::vector<Command>& commands) {
  const auto command = std::ranges::find(commands, words.empty() ? "" : words[0], &Command::name);
  const Flags flags = command == commands.end() ? Flags() : command->flags;
  std::vector<std::string> prepared;
  auto open = flags.end();  // The next word would be a value of this flag.
  bool needs_value = false;
  const auto require_value_came = [&] {
    if (needs_value) throw InputError("--{0} has no value. Give --{0} {1}", open->name, open->value);
  };
  for (const std::string word : words) {
    const size_t equals = word.find('=');
    const std::string name = flag_named_by(word);
    if (const auto flag = std::ranges::find(flags, name, &Flag::name); flag != flags.end()) {
      require_value_came();
      require_input(flag->takes != Flag::Takes::nothing || equals == std::string::npos,
                    "--{} takes no value. Give it alone, or leave it out", name);
      prepared.push_back("--" + name +
                         (equals == std::string::npos ? "" : std::string("=") + guard + word.substr(equals + 1)));
      needs_value = flag->takes != Flag::Takes::nothing && equals == std::string::npos;
      open = flag;
    } else if (std::exchange(needs_value, false)) {
      prepared.push_back(guard + word);
    } else {
      if (command != commands.end()) refuse_foreign_flag(word, *command);
      const bool is_further_value =
          open != flags.end() && open->takes == Flag::Takes::several && name.empty() && !looks_like_flag(word);
      prepared.push_back(is_further_value ? guard + word : word);
      if (!is_further_value) open = flags.end();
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

Arguments arguments_of(const CLI::App& parser, const Command& command) {
  std::map<std::string, std::vector<std::string>> values;
  for (const Flag& flag : command.flags) {
    for (const std::string& value : parser.get_option("--" + flag.name)->results()) {
      values[flag.name].push_back(value.substr(1));
    }
  }
  return Arguments(std::move(values));
}

void shut_down_after_failure() {
  try {
    shut_down_platforms();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
  }
}

void run(std::span<char*> words) {
  std::vector<Command> commands{generate_command(), devices_command(),  bench_command(), calibrate_command(),
                                plan_command(),     selftest_command(), tune_command(),  preprocess_command(),
                                train_command(),    export_command()};
#ifdef UPSLOPE_SERVER
  commands.insert(commands.begin() + 1, serve_command());
#endif
  CLI::App app("", "upslope");
  app.formatter_fn([&](const auto&... /*parser*/) { return help_for(commands); });
  app.set_version_flag("--version", "upslope " UPSLOPE_VERSION);
  app.require_subcommand(0, 1);
  for (const Command& command : commands) add_command(app, command);
  try {
    app.parse(prepare(words, commands));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    throw InputError("{}. See `upslope {}--help`", error.what(), chosen.empty() ? "" : chosen[0]->get_name() + " ");
  }
  require_input(!app.get_subcommands().empty(), "name a command.\n\n{}", app.help());
  const CLI::App& parser = *app.get_subcommands().front();
  const Command& command = *std::ranges::find(commands, parser.get_name(), &Command::name);
  const Arguments arguments = arguments_of(parser, command);
  enter_job(command, arguments);
  command.run(arguments);
  flush_output();
  leave_job();
  shut_down_platforms();
}

}  // namespace
}  // namespace upslope::cli

int main(int argc, char** argv) {
  using namespace upslope::cli;
  handle_signals();
  try {
    run(std::span(argv, static_cast<size_t>(argc)).subspan(1));
    return 0;
  } catch (const std::exception& error) {
    const auto ending = upslope::ExitStatus::of(error);
    fail_job(ending);
    ending.print();
    if (ending.status == upslope::ExitStatus::interrupted)
      std::raise(stop_signal);  // Dying by the signal also stops a shell loop around the program.
    shut_down_after_failure();
    return ending.status;
  }
}

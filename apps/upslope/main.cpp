#include <csignal>

#include "command_line.h"
#include "ranks.h"
#include "report.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/platform.h"

namespace upslope::cli {
namespace {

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

void shut_down_after_failure() {
  try {
    shut_down_platforms();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
  }
}

void run(std::span<char*> words) {
  const std::vector<Command> commands = all_commands();
  const std::optional<CommandLine> line = parse_command_line({words.begin(), words.end()}, commands);
  if (!line) return;
  enter_job(*line->command, line->arguments);
  try {
    line->command->run(line->arguments);
  } catch (const OptionError& error) {
    throw InputError("{}", as_typed(error.message(), line->typed));
  }
  flush_output();
  leave_job();
  shut_down_platforms();
}

}  // namespace

std::vector<Command> all_commands() {
  std::vector<Command> commands{generate_command(), devices_command(),  bench_command(), calibrate_command(),
                                plan_command(),     selftest_command(), tune_command(),  preprocess_command(),
                                train_command(),    export_command()};
#ifdef UPSLOPE_SERVER
  commands.insert(commands.begin() + 1, serve_command());
#endif
  commands.push_back(completion_command());
  for (Command& command : commands) command.flags = with_short_names(command.flags);
  return commands;
}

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

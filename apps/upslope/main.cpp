#include "command_line.h"
#include "ranks.h"
#include "report.h"
#include "stop_signals.h"
#include "upslope/core/platform.h"

namespace upslope::cli {
namespace {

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
    if (ending.status == upslope::ExitStatus::interrupted) end_by_stop_signal();
    shut_down_after_failure();
    return ending.status;
  }
}

#include "report.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "upslope/core/environment.h"
#include "upslope/core/error.h"
#include "upslope/core/stopwatch.h"

namespace upslope::cli {
namespace {

/// Notes that are still in the pipe could reach mpirun in the middle of the report.
void wait_until_notes_are_read() {
  // The wait is limited to this many seconds, since a wrapper script may read only at the end.
  constexpr double patience = 2;
  for (const Stopwatch clock; clock.seconds() < patience; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    int unread = 0;
    if (ioctl(STDERR_FILENO, FIONREAD, &unread) != 0 || unread == 0) return;
  }
}

}  // namespace

void print_report(const Json& report) {
  if (!environment("PRTE_LAUNCHED").empty()) wait_until_notes_are_read();  // mpirun sets this variable.
  fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
  flush_output();
}

void print_lines(const std::vector<std::string>& lines) {
  for (const std::string& line : lines) fmt::print("{}\n", line);
  flush_output();
}

std::string verdict(const CrossCheck::Row& row) {
  const std::string what =
      row.failure.empty() ? fmt::format("error {:.2g} is over {:.2g}", row.error, row.bound) : row.failure;
  return fmt::format("{}({}): {}.", row.op, row.arguments, what);
}

void flush_output() { require<Error>(std::fflush(stdout) == 0, "the standard output cannot be written"); }

}  // namespace upslope::cli

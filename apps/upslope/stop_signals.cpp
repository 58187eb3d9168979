#include "stop_signals.h"

#include <atomic>
#include <csignal>

#include "ranks.h"
#include "upslope/core/interrupt.h"

namespace upslope::cli {
namespace {

std::atomic<int> deferred_signal{0};

}  // namespace

bool stop_requested() { return deferred_signal != 0; }

void defer_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { deferred_signal = signal; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
}

void exit_on_signal() {
  if (launched_ranks() <= 1) {
    std::signal(deferred_signal, SIG_DFL);
    std::raise(deferred_signal);
  }
  throw Interrupted();
}

}  // namespace upslope::cli

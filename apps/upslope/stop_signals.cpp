#include "stop_signals.h"

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>

#include "ranks.h"
#include "upslope/core/interrupt.h"

namespace upslope::cli {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<int> stop_signal{SIGINT};
std::atomic<int> deferred_signal{0};
std::array<std::atomic<Clock::rep>, NSIG> first_arrival{};

void end_by(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

/// Returns whether the signal has not come before, and ends the program if it came a while ago. A prompt repeat is the
/// same request: `timeout` signals both its child and its group, and wrappers pass on a Ctrl-C that the terminal sent
/// too.
bool note_arrival(int signal) {
  const Clock::rep now = Clock::now().time_since_epoch().count();
  Clock::rep first = 0;
  if (first_arrival[signal].compare_exchange_strong(first, now)) return true;
  if (Clock::duration(now - first) >= std::chrono::seconds(1)) end_by(signal);
  return false;
}

void on_stop_signals(void (*handler)(int)) {
  struct sigaction action = {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
}

}  // namespace

void handle_signals() {
  on_stop_signals([](int signal) {
    if (!note_arrival(signal)) return;
    stop_signal = signal;
    request_interrupt();
  });
  // Ignoring these signals turns them into failed writes, after which the latents can still be saved.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
}

void end_by_stop_signal() {
  if (first_arrival[stop_signal] != 0) end_by(stop_signal);
}

void defer_stop_signals() {
  on_stop_signals([](int signal) {
    if (signal == SIGINT) note_arrival(signal);
    deferred_signal = signal;
  });
}

bool stop_requested() { return deferred_signal != 0; }

void exit_on_signal() {
  if (launched_ranks() <= 1) end_by(deferred_signal);
  throw Interrupted();
}

}  // namespace upslope::cli

#include "upslope/distributed/watchdog.h"

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>

#include "upslope/core/interrupt.h"

namespace upslope {
namespace {

constexpr auto watch_tick = std::chrono::milliseconds(40);
constexpr double seconds_to_unwind = 4;
constexpr double seconds_for_rank_0_to_answer = seconds_to_unwind + 2;
constexpr double seconds_for_last_messages = 0.3;

}  // namespace

Watchdog::Watchdog(HostLinks& links, int tag, double timeout, std::function<void(int)> end_process)
    : channel_(links, tag),
      rank_(links.rank()),
      timeout_(timeout),
      end_process_(std::move(end_process)),
      hang_detector_(timeout),
      peers_(static_cast<size_t>(links.size())),
      thread_([this] { run(); }) {}

void Watchdog::follow(std::shared_ptr<Traffic> traffic) {
  const std::scoped_lock lock(mutex_);
  traffic_.push_back(std::move(traffic));
}

void Watchdog::finish_rendezvous() {
  if (rank_ != 0 || !launcher_) return;
  // This replaces SIGKILL: from here on, rank 0 notices the launcher's death itself, and unwinds.
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  launcher_.tell({});
}

void Watchdog::fail(const ExitStatus& exit_status) {
  const std::scoped_lock lock(mutex_);
  unwound_ = exit_status.on_rank(rank_);
  wake_.notify_all();
}

void Watchdog::stop() {
  if (!thread_.joinable()) return;
  // Nothing is left to save, and soon nothing will notice the launcher's death.
  if (launcher_) prctl(PR_SET_PDEATHSIG, SIGKILL);
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  wake_.notify_all();
  thread_.join();
  channel_.close();
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  for (; !is_stopping_ || verdict_; wake_.wait_for(lock, watch_tick)) {
    try {
      check_once();
    } catch (const std::exception& error) {
      now_ += std::chrono::duration<double>(watch_tick).count();
      if (!verdict_) decide(ExitStatus::of(error).on_rank(rank_));
    }
    const bool is_due = now_ > deadline_ || (announces_verdict_ && unwound_);
    if (verdict_ && is_due) conclude();
  }
}

void Watchdog::check_once() {
  const HangDetector::Reading own = hang_detector_.read(verdict_ ? decltype(traffic_)() : traffic_);
  now_ = own.now;
  read_messages();
  if (launcher_.is_hung_up()) {
    if (rank_ != 0) end_process_(ExitStatus::failed);
    // A launcher that hung up and is still alive prints its own message instead.
    if (!verdict_) decide({ExitStatus::failed, "the ranks' launcher was killed"});
  }
  if (!verdict_ && unwound_) report(*unwound_);
  if (!verdict_) check_for_hangs(own);
  const bool is_heartbeat_due = now_ - last_heartbeat_ > std::min(timeout_ / 8, 1.0);
  if (peers_.size() > 1 && is_heartbeat_due && channel_.has_sent_all()) send_heartbeat();
}

void Watchdog::read_messages() {
  for (const Message& message : channel_.receive()) {
    peers_[message.rank] = {now_, message.has_waited_too_long};
    if (message.kind == Message::Kind::shutdown && rank_ != 0) end_process_(message.status);
    if (message.kind != Message::Kind::heartbeat && !verdict_) decide({message.status, message.text.data()});
  }
}

void Watchdog::check_for_hangs(const HangDetector::Reading& own) {
  const auto hang = [&](const std::string& what) {
    return ExitStatus{ExitStatus::failed, fmt::format("{} for longer than --timeout {}", what, timeout_)};
  };
  peers_[rank_] = {now_, own.waiting > timeout_};
  const auto watched = std::span(peers_).first(rank_ == 0 ? peers_.size() : static_cast<size_t>(rank_ == 1));
  const auto silent = std::ranges::find_if(watched, [&](const PeerState& peer) { return now_ - peer.when > timeout_; });
  if (own.stuck > timeout_) {
    report(hang(fmt::format("rank {} has neither computed nor waited for another rank", rank_)));
  } else if (silent != watched.end()) {
    decide(hang(fmt::format("rank {} has not answered", silent - watched.begin())));
  } else if (rank_ == 0 && std::ranges::all_of(peers_, &PeerState::has_waited_too_long)) {
    decide(hang("rank 0 and all the others have waited for each other"));
  }
}

void Watchdog::send_heartbeat() {
  last_heartbeat_ = now_;
  Message heartbeat(Message::Kind::heartbeat, rank_);
  heartbeat.has_waited_too_long = peers_[rank_].has_waited_too_long;
  channel_.send(heartbeat, rank_ == 0 ? 1 : 0);
}

void Watchdog::report(const ExitStatus& exit_status) {
  if (rank_ == 0) {
    decide(exit_status);
    return;
  }
  verdict_ = exit_status;  // This rank announces it if rank 0 does not answer.
  deadline_ = now_ + seconds_for_rank_0_to_answer;
  channel_.send({Message::Kind::failure, rank_, exit_status}, 0);
}

void Watchdog::decide(const ExitStatus& exit_status) {
  verdict_ = exit_status;
  announces_verdict_ = true;
  deadline_ = now_ + (rank_ == 0 ? seconds_to_unwind : 0);
  if (rank_ != 0 || unwound_) return;
  request_interrupt();  // This comes first, so that what an aborted transfer leaves is never taken for a result.
  // Aborting runs on its own thread, because a driver may take any time over it and the deadline must hold.
  std::thread([traffic = traffic_] { std::ranges::for_each(traffic, &Traffic::abandon); }).detach();
}

void Watchdog::conclude() {
  const ExitStatus verdict = verdict_.value_or(ExitStatus());
  if (!launcher_.tell(verdict)) verdict.print();
  for (int other = 0; other < std::ssize(peers_); ++other) {
    if (other != rank_) channel_.send({Message::Kind::shutdown, rank_, {verdict.status}}, other);
  }
  // The launcher ends the ranks that cannot be reached.
  for (const Stopwatch sending; !channel_.has_sent_all() && sending.seconds() < seconds_for_last_messages;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  end_process_(verdict.status);
}

}  // namespace upslope

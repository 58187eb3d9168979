#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "upslope/distributed/control_channel.h"
#include "upslope/distributed/hang_detector.h"
#include "upslope/distributed/launcher_socket.h"

namespace upslope {

/// A thread on each rank that ends the whole job, with one message, when any rank fails or hangs.
///
/// Ranks send rank 0 their failures and a regular heartbeat. Rank 0 takes the first failure as the verdict, interrupts
/// its main thread so that it can save its work, announces the verdict and shuts the other ranks down. Rank 1 listens
/// to rank 0's heartbeat, and takes over if that stops.
class Watchdog {
 public:
  /// `end_process` is called with the job's status, from the watchdog's thread, once the job has failed. It must not
  /// return.
  Watchdog(HostLinks& links, int tag, double timeout, std::function<void(int)> end_process);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  void follow(std::shared_ptr<Traffic> traffic);
  /// Tells the watchdog that all ranks have connected.
  void finish_rendezvous();
  /// Reports that the main thread has unwound with this status, and now only waits for `end_process`.
  void fail(const ExitStatus& exit_status);
  void stop();

 private:
  using Message = ControlChannel::Message;

  struct PeerState {
    double when = 0;
    bool has_waited_too_long = false;
  };

  void run();
  void check_once();
  void read_messages();
  void check_for_hangs(const HangDetector::Reading& own);
  void send_heartbeat();
  void report(const ExitStatus& exit_status);
  void decide(const ExitStatus& exit_status);
  void conclude();

  ControlChannel channel_;
  int rank_;
  double timeout_;
  std::function<void(int)> end_process_;
  LauncherSocket launcher_ = LauncherSocket::inherited();

  // These members are shared with the main thread.
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Traffic>> traffic_;
  std::optional<ExitStatus> unwound_;
  bool is_stopping_ = false;

  HangDetector hang_detector_;
  double now_ = 0;
  double last_heartbeat_ = 0;
  std::vector<PeerState> peers_;  // The last news from each rank.
  std::optional<ExitStatus> verdict_;
  double deadline_ = 0;  // Once there is a verdict, the job ends by this time.
  bool announces_verdict_ = false;
  std::thread thread_;
};

}  // namespace upslope

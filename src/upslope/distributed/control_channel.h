#pragma once

#include <array>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "upslope/core/host_links.h"
#include "upslope/distributed/exit_status.h"

namespace upslope {

/// Carries the watchdogs' messages over the host's links, on a thread of its own.
///
/// A call into MPI may never return: its queues in shared memory spin on a peer that was killed or stopped while it
/// wrote to one. Only `close` waits for the links, so a watchdog keeps its deadlines all the same.
class ControlChannel {
 public:
  struct Message {
    enum class Kind : uint8_t { heartbeat, failure, shutdown };
    Message() = default;
    Message(Kind what, int sender, const ExitStatus& exit_status = {});

    Kind kind{};
    bool has_waited_too_long = false;
    int rank = 0;
    int status = 0;
    std::array<char, 3000> text{};  // It is short enough for MPI to send it eagerly.
  };

  ControlChannel(HostLinks& links, int tag);

  void send(const Message& message, int to);
  /// Returns whether every message has left, or has failed to.
  bool has_sent_all();
  /// Returns the messages that have arrived. A link's error arrives as a failure of this rank.
  std::vector<Message> receive();
  void close();

 private:
  struct Transmission {
    Message message;
    int peer;
    std::unique_ptr<HostLinks::Request> request{};
  };

  void run(const std::stop_token& stop);
  bool has_left(Transmission& outgoing);
  void poll_incoming();
  void deliver(const Message& message);
  void deliver(const std::exception& error);

  HostLinks* links_;
  int tag_;
  // Its message outlives the thread, because a receive that has begun cannot be cancelled.
  Transmission incoming_{{}, HostLinks::any_rank};

  std::mutex mutex_;  // It is never held during a call on the links.
  std::condition_variable_any wake_;
  std::list<Transmission> queued_;
  std::vector<Message> arrived_;
  bool is_sending_ = false;
  std::jthread thread_;
};

}  // namespace upslope

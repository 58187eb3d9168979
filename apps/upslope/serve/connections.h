#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <future>
#include <limits>
#include <list>
#include <mutex>

#include "upslope/core/stopwatch.h"

namespace upslope::serve {

/// A server's connections, each on a thread of its own. No client can hold one for long by sending or reading slowly.
class Connections {
 public:
  /// One socket, for as long as it is served.
  class Connection {
   public:
    Connection(Connections& all, int socket);
    Connection(const Connection&) = delete;
    Connection& operator=(const Connection&) = delete;
    ~Connection();

    /// Runs `transfer`, which waits for the client and gives the bytes moved. -1 once the client is too far behind.
    ssize_t pace(const std::function<ssize_t()>& transfer);
    void begin_request() { lag_ = 0; }

   private:
    friend class Connections;
    static constexpr double never = std::numeric_limits<double>::infinity();

    Connections* all_;
    int socket_;
    double lag_ = 0;                            // seconds waited, less those that the bytes were worth
    std::atomic<double> behind_since_ = never;  // while it waits
  };

  explicit Connections(size_t most) : most_(most) {}

  /// Begins a connection's thread. While there is no room, it drops whichever client is furthest behind, or waits.
  void start(std::function<void()> serve);
  /// Any thread may call it. From then on start() does not wait.
  void begin_closing() { is_closing_ = true; }
  /// Gives the replies in hand a moment, and drops the rest.
  void close();

 private:
  size_t running();
  void drop_the_slowest();

  size_t most_;
  Stopwatch clock_;
  std::atomic<bool> is_closing_ = false;
  std::mutex mutex_;
  std::list<Connection*> open_;
  std::list<std::future<void>> threads_;
};

}  // namespace upslope::serve

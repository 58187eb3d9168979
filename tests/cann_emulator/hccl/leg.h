#pragma once

#include <array>

#include "cann_emulator/hccl/group.h"
#include "cann_emulator/runtime/memory.h"

namespace cann_emulator {

/// One direction of a call between two ranks. Each end states its terms when it reaches the call, and only
/// then does any data leave, so nothing is ever buffered for a call that has not been reached.
class Leg {
 public:
  enum class Way : uint8_t { out, in };

  /// Both ends must give the same `terms` and `bytes`.
  Leg(const Group& group, Way way, int peer, const std::string& terms, Place place, size_t bytes);

  /// Does what it can without waiting. False if that is nothing.
  bool step();
  bool is_done() const { return is_agreed() && moved_ == bytes_; }

  int peer() const { return peer_; }
  const Socket& socket() const { return socket_; }
  bool waits_to_write() const { return way_ == Way::out && is_agreed(); }
  std::string describe() const {
    return (way_ == Way::out ? "to send to rank " : "to receive from rank ") + text(peer_);
  }

 private:
  using Terms = std::array<char, 120>;

  bool is_agreed() const { return said_ == sizeof(Terms) && heard_ == sizeof(Terms); }

  Socket socket_;
  Way way_;
  int peer_;
  Place place_;
  size_t bytes_;
  Terms own_{};
  Terms theirs_{};
  size_t said_ = 0;
  size_t heard_ = 0;
  size_t moved_ = 0;
};

}  // namespace cann_emulator

#include "upslope/distributed/socket_links.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "upslope/core/error.h"

namespace upslope {
namespace {

struct Header {
  int64_t tag;
  uint64_t bytes;
};

/// The socket to one peer. Messages are buffered whole at both ends, so a request may be destroyed at any time.
class Connection {
 public:
  struct Message {
    int tag;
    std::vector<std::byte> bytes;
  };

  explicit Connection(int socket) : socket_(socket) { fcntl(socket, F_SETFD, FD_CLOEXEC); }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { ::close(socket_); }

  /// Queues a message, and returns its sequence number, counted from 1.
  uint64_t post(std::span<const std::byte> bytes, int tag) {
    if (socket_ < 0) {
      arrived.push_back({tag, {bytes.begin(), bytes.end()}});
      return 0;
    }
    const Header header{tag, bytes.size()};
    std::vector<std::byte>& whole = outgoing_.emplace_back(sizeof header + bytes.size());
    std::memcpy(whole.data(), &header, sizeof header);
    std::copy_n(bytes.data(), bytes.size(), whole.data() + sizeof header);
    return sent_ + outgoing_.size();
  }

  void move() {
    while (!outgoing_.empty() && write_some()) continue;
    while (socket_ >= 0 && !has_ended_ && read_some()) continue;
  }

  void end() const {
    if (outgoing_.empty()) shutdown(socket_, SHUT_WR);
  }

  bool has_sent(uint64_t number) const { return sent_ >= number; }
  bool cannot_send() const { return is_broken_; }
  bool has_ended() const { return has_ended_; }
  bool is_quiet() const { return socket_ < 0 || (has_ended_ && (outgoing_.empty() || is_broken_)); }

  std::list<Message> arrived;

 private:
  static bool must_wait() { return errno == EAGAIN || errno == EINTR; }

  bool write_some() {
    const auto rest = std::span(outgoing_.front()).subspan(written_);
    const ssize_t count = ::send(socket_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0) {
      is_broken_ = !must_wait();
      return false;
    }
    written_ += count;
    if (count < std::ssize(rest)) return true;
    outgoing_.pop_front();
    written_ = 0;
    ++sent_;
    return true;
  }

  bool read_some() {
    const auto rest = read_ < sizeof header_ ? std::as_writable_bytes(std::span(&header_, 1)).subspan(read_)
                                             : std::span(incoming_).subspan(read_ - sizeof header_);
    const ssize_t count = recv(socket_, rest.data(), rest.size(), MSG_DONTWAIT);
    if (count <= 0) {
      has_ended_ = count == 0 || !must_wait();
      return false;
    }
    read_ += count;
    if (read_ == sizeof header_) incoming_.resize(header_.bytes);
    if (read_ == sizeof header_ + incoming_.size()) {
      arrived.push_back({static_cast<int>(header_.tag), std::exchange(incoming_, {})});
      read_ = 0;
    }
    return true;
  }

  int socket_;
  std::deque<std::vector<std::byte>> outgoing_;
  size_t written_ = 0;
  uint64_t sent_ = 0;
  Header header_{};
  std::vector<std::byte> incoming_;
  size_t read_ = 0;
  bool has_ended_ = false;
  bool is_broken_ = false;
};

class SocketLinks final : public HostLinks {
 public:
  explicit SocketLinks(const std::vector<int>& sockets)
      : rank_(static_cast<int>(std::ranges::find(sockets, -1) - sockets.begin())) {
    require(std::ranges::count(sockets, -1) == 1, "of a rank's sockets, just one must be -1, in its own place");
    for (const int socket : sockets) connections_.emplace_back(socket);
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(connections_.size()); }

  std::unique_ptr<Request> send(std::span<const std::byte> bytes, int peer, int tag) override {
    const std::scoped_lock lock(mutex_);
    const uint64_t number = connections_[peer].post(bytes, tag);
    connections_[peer].move();
    return std::make_unique<Sending>(*this, peer, number);
  }

  std::unique_ptr<Request> receive(std::span<std::byte> bytes, int peer, int tag) override {
    return std::make_unique<Receiving>(*this, bytes, peer, tag);
  }

  // The sockets are drained first, because closing one with unread bytes discards what its peer has not yet read.
  void close() override {
    const std::scoped_lock lock(mutex_);
    do {
      move();
      std::ranges::for_each(connections_, &Connection::end);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    } while (!std::ranges::all_of(connections_, &Connection::is_quiet));
  }

 private:
  struct Sending final : Request {
    Sending(SocketLinks& owner, int to, uint64_t place) : links(&owner), peer(to), number(place) {}

    bool is_done() override {
      const std::scoped_lock lock(links->mutex_);
      links->move();
      const Connection& connection = links->connections_[peer];
      require<Error>(connection.has_sent(number) || !connection.cannot_send(),
                     "the link to rank {} failed: it has gone", peer);
      return connection.has_sent(number);
    }

    SocketLinks* links;
    int peer;
    uint64_t number;
  };

  struct Receiving final : Request {
    Receiving(SocketLinks& owner, std::span<std::byte> place, int from, int label)
        : links(&owner), bytes(place), peer(from), tag(label) {
      const std::scoped_lock lock(links->mutex_);
      links->waiting_.push_back(this);
    }
    Receiving(const Receiving&) = delete;
    Receiving& operator=(const Receiving&) = delete;
    ~Receiving() override {
      const std::scoped_lock lock(links->mutex_);
      links->waiting_.remove(this);
    }

    bool is_done() override {
      const std::scoped_lock lock(links->mutex_);
      if (received_bytes < 0) links->move();
      require<Error>(received_bytes >= 0 || peer == any_rank || !links->connections_[peer].has_ended(),
                     "the link to rank {} failed: it has gone", peer);
      require<Error>(received_bytes < 0 || received_bytes == std::ssize(bytes),
                     "rank {} sent {} bytes, where {} were expected: the two ranks' calls differ", peer, received_bytes,
                     bytes.size());
      return received_bytes >= 0;
    }

    bool takes_from(int sender) {
      auto& arrived = links->connections_[sender].arrived;
      const auto message = std::ranges::find(arrived, tag, &Connection::Message::tag);
      if (message == arrived.end()) return false;
      peer = sender;
      received_bytes = std::ssize(message->bytes);
      if (received_bytes == std::ssize(bytes)) std::ranges::copy(message->bytes, bytes.begin());
      arrived.erase(message);
      return true;
    }

    SocketLinks* links;
    std::span<std::byte> bytes;
    int peer;
    int tag;
    int64_t received_bytes = -1;
  };

  void move() {
    std::ranges::for_each(connections_, &Connection::move);
    waiting_.remove_if([&](Receiving* request) {
      if (request->peer != any_rank) return request->takes_from(request->peer);
      for (int sender = 0; sender < size(); ++sender) {
        if (request->takes_from(sender)) return true;
      }
      return false;
    });
  }

  int rank_;
  std::mutex mutex_;
  std::deque<Connection> connections_;
  std::list<Receiving*> waiting_;  // The pending receives, oldest first.
};

}  // namespace

std::unique_ptr<HostLinks> socket_links(const std::vector<int>& sockets) {
  return std::make_unique<SocketLinks>(sockets);
}

}  // namespace upslope

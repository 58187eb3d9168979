#include "upslope/distributed/control_channel.h"

#include <utility>

namespace upslope {
namespace {

constexpr auto tick_at_rest = std::chrono::milliseconds(40);
constexpr auto tick_while_sending = std::chrono::milliseconds(2);

}  // namespace

ControlChannel::Message::Message(Kind what, int sender, const ExitStatus& exit_status)
    : kind(what), rank(sender), status(exit_status.status) {
  exit_status.message.copy(text.data(), text.size() - 1);
}

ControlChannel::ControlChannel(HostLinks& links, int tag)
    : links_(&links), tag_(tag), thread_([this](const std::stop_token& stop) { run(stop); }) {}

void ControlChannel::send(const Message& message, int to) {
  const std::scoped_lock lock(mutex_);
  queued_.push_back({message, to});
  is_sending_ = true;
  wake_.notify_all();
}

bool ControlChannel::has_sent_all() {
  const std::scoped_lock lock(mutex_);
  return !is_sending_;
}

std::vector<ControlChannel::Message> ControlChannel::receive() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(arrived_, {});
}

void ControlChannel::close() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  thread_.join();
  incoming_.request.reset();
}

void ControlChannel::run(const std::stop_token& stop) {
  std::list<Transmission> outgoing;
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    outgoing.splice(outgoing.end(), queued_);
    lock.unlock();
    outgoing.remove_if([&](Transmission& transmission) { return has_left(transmission); });
    poll_incoming();
    lock.lock();
    is_sending_ = !outgoing.empty() || !queued_.empty();
    wake_.wait_for(lock, stop, is_sending_ ? tick_while_sending : tick_at_rest, [&] { return !queued_.empty(); });
  }
}

bool ControlChannel::has_left(Transmission& outgoing) {
  try {
    if (!outgoing.request) {
      outgoing.request = links_->send(std::as_bytes(std::span(&outgoing.message, 1)), outgoing.peer, tag_);
    }
    return outgoing.request->is_done();
  } catch (const std::exception& error) {
    deliver(error);
    return true;
  }
}

void ControlChannel::poll_incoming() {
  try {
    while (!incoming_.request || incoming_.request->is_done()) {
      if (incoming_.request) deliver(incoming_.message);
      incoming_.request =
          links_->receive(std::as_writable_bytes(std::span(&incoming_.message, 1)), incoming_.peer, tag_);
    }
  } catch (const std::exception& error) {
    incoming_.request.reset();
    deliver(error);
  }
}

void ControlChannel::deliver(const Message& message) {
  const std::scoped_lock lock(mutex_);
  arrived_.push_back(message);
}

void ControlChannel::deliver(const std::exception& error) {
  deliver({Message::Kind::failure, links_->rank(), ExitStatus::of(error).on_rank(links_->rank())});
}

}  // namespace upslope

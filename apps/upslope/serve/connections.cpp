#include "serve/connections.h"

#include <sys/socket.h>

#include <algorithm>
#include <thread>

namespace upslope::serve {
namespace {

constexpr double least_bytes_a_second = 4096;
constexpr double most_lag = 10;
constexpr double most_lag_when_full = 0.5;
constexpr double seconds_to_close = 1;
constexpr auto moment = std::chrono::milliseconds(1);

}  // namespace

Connections::Connection::Connection(Connections& all, int socket) : all_(&all), socket_(socket) {
  const std::scoped_lock lock(all.mutex_);
  all.open_.push_back(this);
}

Connections::Connection::~Connection() {
  const std::scoped_lock lock(all_->mutex_);
  all_->open_.remove(this);
}

ssize_t Connections::Connection::pace(const std::function<ssize_t()>& transfer) {
  if (lag_ > most_lag) return -1;
  behind_since_ = all_->clock_.seconds() - lag_;
  const ssize_t bytes = transfer();
  const double waited = all_->clock_.seconds() - behind_since_.exchange(never);
  lag_ = std::max(0.0, waited - (static_cast<double>(bytes) / least_bytes_a_second));
  return bytes;
}

size_t Connections::running() {
  threads_.remove_if([](const auto& thread) { return thread.wait_for(0 * moment) == std::future_status::ready; });
  return threads_.size();
}

void Connections::drop_the_slowest() {
  const std::scoped_lock lock(mutex_);
  const auto slowest = std::ranges::min_element(open_, {}, [](Connection* each) { return each->behind_since_.load(); });
  if (slowest == open_.end() || clock_.seconds() - (*slowest)->behind_since_ < most_lag_when_full) return;
  shutdown((*slowest)->socket_, SHUT_RDWR);
}

void Connections::start(std::function<void()> serve) {
  while (running() >= most_ && !is_closing_) {
    drop_the_slowest();
    std::this_thread::sleep_for(moment);
  }
  threads_.push_back(std::async(std::launch::async, std::move(serve)));
}

void Connections::close() {
  for (const Stopwatch closing; running() > 0; std::this_thread::sleep_for(moment)) {
    if (closing.seconds() < seconds_to_close) continue;
    const std::scoped_lock lock(mutex_);
    for (const Connection* each : open_) shutdown(each->socket_, SHUT_RDWR);
  }
}

}  // namespace upslope::serve

#include "upslope/distributed/host_group.h"

#include <algorithm>
#include <numeric>

namespace upslope {

HostGroup::HostGroup(ProgressEngine& progress)
    : progress_(&progress), members_(static_cast<size_t>(progress.links().size())), rank_(progress.links().rank()) {
  std::iota(members_.begin(), members_.end(), 0);
}

// Bruck's algorithm takes log2(ranks) rounds, so a large job opens few connections for it.
void HostGroup::all_gather(std::span<const std::byte> part, std::span<std::byte> whole) {
  // The parts start with this rank's, and wrap around.
  const auto parts = std::make_shared<std::vector<std::byte>>(whole.size());
  std::copy_n(part.data(), part.size(), parts->data());
  for (int held = 1; held < size(); held *= 2) {
    const size_t bytes = part.size() * std::min(held, size() - held);
    Transfer round = transfer(parts);
    receive(round, std::span(*parts).subspan(part.size() * held, bytes), (rank_ + held) % size());
    send(round, std::span(*parts).first(bytes), (rank_ - held + size()) % size());
    progress_->wait(*progress_->start(std::move(round)));
  }
  std::ranges::rotate_copy(*parts, parts->end() - (std::ssize(part) * rank_), whole.begin());
}

HostGroup HostGroup::part(int colour) {
  struct SplitRequest {
    int64_t colour;
    int64_t next_group;
  };
  const std::vector<SplitRequest> requests = gather(SplitRequest{colour, progress_->next_group});
  const int64_t number = std::ranges::max(requests, {}, &SplitRequest::next_group).next_group;
  progress_->next_group = number + 1;

  HostGroup group = *this;
  group.tag_ = static_cast<int>(number % (spare_tag / 2) * 2);
  group.members_.clear();
  for (int other = 0; other < size(); ++other) {
    if (other == rank_) group.rank_ = group.size();
    if (requests[other].colour == colour) group.members_.push_back(members_[other]);
  }
  return group;
}

void HostGroup::send(Transfer& transfer, std::span<const std::byte> bytes, int peer) const {
  if (!bytes.empty()) transfer.requests.push_back(progress_->links().send(bytes, members_[peer], transfer.tag));
}

void HostGroup::receive(Transfer& transfer, std::span<std::byte> bytes, int peer) const {
  if (!bytes.empty()) transfer.requests.push_back(progress_->links().receive(bytes, members_[peer], transfer.tag));
}

std::vector<int> HostGroup::peers() const {
  std::vector<int> peers;
  for (int step = 1; step < size(); ++step) peers.push_back((rank_ + step) % size());
  return peers;
}

}  // namespace upslope

#include "upslope/train/offload_buffers.h"

#include <algorithm>
#include <utility>

#include "upslope/io/host_threads.h"

namespace upslope::train {
namespace {

using Direction = StagedStream::Direction;

size_t padded_bytes(const Tensor& x) {
  return round_up(static_cast<int64_t>(x.bytes()), StagedStream::pinned_alignment);
}

}  // namespace

OffloadBuffers::Buffer OffloadBuffers::allocate(size_t bytes) const {
  size_t pinned = bytes;
  for (const Buffer& buffer : buffers_) pinned += buffer.is_pinned ? buffer.bytes : 0;
  if (pinned <= most_pinned_) return {stream().pinned_buffer(bytes), bytes, true};
  const auto pageable = std::make_shared<HostBuffer<std::byte>>(bytes);
  return {{pageable, pageable->span().data()}, bytes, false};
}

void OffloadBuffers::transfer(const Buffer& buffer, std::span<const Tensor> tensors, Direction direction) const {
  auto* next = static_cast<std::byte*>(buffer.memory.get());
  for (const Tensor& x : tensors) {
    if (x.count() == 0) continue;
    void* const place = std::exchange(next, next + padded_bytes(x));
    const auto [to, from] = direction == Direction::to_host ? std::pair(place, x.data()) : std::pair(x.data(), place);
    if (buffer.is_pinned) {
      stream().queue_copy(to, from, x.bytes(), direction);
    } else if (direction == Direction::to_host) {
      stream().download(to, from, x.bytes());
    } else {
      stream().upload(to, from, x.bytes());
    }
  }
}

void OffloadBuffers::store(size_t block, std::span<const Tensor> tensors) {
  size_t bytes = 0;
  for (const Tensor& x : tensors) bytes += padded_bytes(x);
  buffers_.resize(std::max(buffers_.size(), block + 1));
  Buffer& buffer = buffers_[block];
  if (buffer.bytes < bytes) {
    buffer = {};
    buffer = allocate(bytes);
  }
  transfer(buffer, tensors, Direction::to_host);
}

void OffloadBuffers::load(size_t block, std::span<const Tensor> tensors) {
  transfer(buffers_[block], tensors, Direction::to_device);
}

}  // namespace upslope::train

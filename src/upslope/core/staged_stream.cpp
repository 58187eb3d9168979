#include "upslope/core/staged_stream.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "upslope/core/interrupt.h"
#include "upslope/core/shape.h"

namespace upslope {
namespace {

/// Copies on several threads. One thread cannot saturate the link to the card, least of all while it takes page faults
/// on a mapped file.
void copy_on_host(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t piece = size_t{512} << 10;
  static const unsigned threads = std::clamp(std::thread::hardware_concurrency() * 3 / 4, 1U, 12U);
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (bytes > 2 * piece)
  for (size_t at = 0; at < bytes; at += piece) std::memcpy(to + at, from + at, std::min(piece, bytes - at));
}

}  // namespace

std::shared_ptr<void> StagedStream::pinned_buffer(size_t bytes) {
  return {pin(bytes), [this](void* memory) { unpin(memory); }};
}

std::byte* StagedStream::stage(size_t bytes) {
  if (used_ + bytes > slot_bytes) {
    slots_[slot_].drained = record();
    slot_ = (slot_ + 1) % slots_.size();
    used_ = 0;
    if (slots_[slot_].drained) slots_[slot_].drained->wait();
  }
  Slot& slot = slots_[slot_];
  if (slot.memory == nullptr) slot.memory = static_cast<std::byte*>(pin(slot_bytes));
  std::byte* place = slot.memory + used_;
  used_ += round_up(static_cast<int64_t>(bytes), pinned_alignment);
  return place;
}

void StagedStream::upload(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += slot_bytes) {
    const size_t part = std::min(slot_bytes, bytes - done);
    std::byte* pinned = stage(part);
    copy_on_host(pinned, static_cast<const std::byte*>(from) + done, part);
    queue_copy(static_cast<std::byte*>(to) + done, pinned, part, Direction::to_device);
  }
}

void StagedStream::download(void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += slot_bytes) {
    const size_t part = std::min(slot_bytes, bytes - done);
    std::byte* pinned = stage(part);
    queue_copy(pinned, static_cast<const std::byte*>(from) + done, part, Direction::to_host);
    synchronize();
    throw_if_interrupted();  // A failed job aborts its collectives, and what they leave behind is not a result.
    copy_on_host(static_cast<std::byte*>(to) + done, pinned, part);
    used_ = 0;
  }
}

}  // namespace upslope

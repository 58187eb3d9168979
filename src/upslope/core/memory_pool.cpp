#include "upslope/core/memory_pool.h"

#include <algorithm>

#include "upslope/core/error.h"

namespace upslope {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;
constexpr size_t largest_small_block = mebibyte / 4;
constexpr size_t small_segment = 4 * mebibyte;
constexpr size_t least_large_segment = 16 * mebibyte;
constexpr size_t page = 2 * mebibyte;

size_t rounded(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// NOLINTNEXTLINE(performance-no-int-to-ptr): device addresses are only ever numbers to the host.
void* pointer_to(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

MemoryPool::MemoryPool(std::unique_ptr<MemorySource> source, bool caching)
    : source_(std::move(source)), caching_(caching) {}

MemoryPool::~MemoryPool() {
  for (const auto& [address, block] : blocks_) {
    if (address == block.segment) source_->release(pointer_to(address));
  }
}

void* MemoryPool::allocate(size_t bytes, Stream& stream) {
  const std::scoped_lock lock(mutex_);
  if (captured_ranges_ == nullptr) collect_waiting();  // Events must not be queried during graph capture.
  const size_t size = rounded(source_->padded(std::max<size_t>(bytes, 1)), caching_ ? MemorySource::alignment : 1);
  const bool small = size <= largest_small_block;

  auto block = best_fit(size, address_of(&stream), small);
  if (block == blocks_.end()) {
    // A segment holds a whole number of such blocks, so that many weights of one size leave no gaps.
    const size_t segment = small ? small_segment : rounded(rounded(least_large_segment, size), page);
    block = add_segment(caching_ ? segment : size, address_of(&stream), small);
  }
  if (captured_ranges_ != nullptr)
    (*captured_ranges_)[block->first] = std::max((*captured_ranges_)[block->first], block->first + size);
  return take(block, size);
}

void* MemoryPool::take(Blocks::iterator block, size_t size) {
  free_.erase(key(block));
  if (block->second.size > size) {
    Block rest = block->second;
    rest.size -= size;
    free_.insert(key(blocks_.emplace(block->first + size, rest).first));
  }
  block->second.size = size;
  block->second.free = false;
  statistics_.in_use += size;
  statistics_.peak_in_use = std::max(statistics_.peak_in_use, statistics_.in_use);
  return pointer_to(block->first);
}

void MemoryPool::release(void* data, std::span<Stream* const> other_users) {
  const std::scoped_lock lock(mutex_);
  if (other_users.empty()) {
    make_free(address_of(data));
    return;
  }
  Waiting& waiting = waiting_.emplace_back(Waiting{address_of(data), {}});
  for (Stream* user : other_users) waiting.events.push_back(user->record());
}

void MemoryPool::reserve(size_t bytes, Stream& stream) {
  if (!caching_ || bytes == 0) return;
  const std::scoped_lock lock(mutex_);
  for (const bool small : {false, true}) {
    const size_t size = small ? small_segment : rounded(bytes, page);
    if (best_fit(size, address_of(&stream), small) != blocks_.end()) continue;
    if (!small) {
      std::set<FreeKey> of_others = free_;  // These may be other streams' reservations, so they are kept.
      std::erase_if(of_others, [&](const FreeKey& entry) { return std::get<0>(entry) == address_of(&stream); });
      std::erase_if(free_, [&](const FreeKey& entry) { return of_others.contains(entry); });
      release_free_segments();
      free_.merge(of_others);
    }
    if (source_->free_bytes() > size + size / 8) add_segment(size, address_of(&stream), small);
  }
}

std::vector<void*> MemoryPool::hold_memory_of(const std::function<void()>& work) {
  std::map<uintptr_t, uintptr_t> ranges;
  const auto watch = [&](decltype(captured_ranges_) target) {
    const std::scoped_lock lock(mutex_);
    captured_ranges_ = target;
  };
  watch(&ranges);
  try {
    work();
  } catch (...) {
    watch(nullptr);
    throw;
  }
  watch(nullptr);

  const std::scoped_lock lock(mutex_);
  std::vector<void*> held;
  auto use = ranges.begin();
  uintptr_t used_until = 0;
  for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
    const uintptr_t end = block->first + block->second.size;
    for (; use != ranges.end() && use->first < end; ++use) used_until = std::max(used_until, use->second);
    if (block->second.free && used_until > block->first) {
      held.push_back(take(block, std::min(used_until, end) - block->first));
    }
  }
  return held;
}

void MemoryPool::trim() {
  const std::scoped_lock lock(mutex_);
  collect_waiting();
  release_free_segments();
}

MemoryPool::Statistics MemoryPool::statistics() const {
  const std::scoped_lock lock(mutex_);
  return statistics_;
}

void MemoryPool::reset_peak() {
  const std::scoped_lock lock(mutex_);
  statistics_.peak_in_use = statistics_.in_use;
}

MemoryPool::FreeKey MemoryPool::key(Blocks::iterator block) {
  return {block->second.stream, block->second.small, block->second.size, block->first};
}

MemoryPool::Blocks::iterator MemoryPool::best_fit(size_t size, uintptr_t stream, bool small) {
  const auto found = free_.lower_bound({stream, small, size, 0});
  if (found == free_.end()) return blocks_.end();
  const auto& [found_stream, found_small, found_size, address] = *found;
  return found_stream == stream && found_small == small ? blocks_.find(address) : blocks_.end();
}

void* MemoryPool::take_from_source(size_t size) {
  try {
    return source_->allocate(size);
  } catch (const OutOfMemory&) {
    // During capture this could free the graph's temporaries.
    if (captured_ranges_ == nullptr) release_free_segments();
  }
  try {
    return source_->allocate(size);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(
        "out of device memory ({}): {} MiB more were wanted, with {} MiB in use. Ask for a smaller size or "
        "fewer frames, or stop other programs on the device",
        error.what(), size / mebibyte, statistics_.in_use / mebibyte);
  }
}

MemoryPool::Blocks::iterator MemoryPool::add_segment(size_t size, uintptr_t stream, bool small) {
  void* data = take_from_source(size);
  statistics_.reserved += size;
  ++statistics_.source_allocations;
  const auto block = blocks_.emplace(address_of(data), Block{size, address_of(data), stream, small, true}).first;
  free_.insert(key(block));
  return block;
}

void MemoryPool::make_free(uintptr_t address) {
  auto block = blocks_.find(address);
  statistics_.in_use -= block->second.size;
  block->second.free = true;
  const auto joins = [&](Blocks::iterator neighbour) {
    return neighbour != blocks_.end() && neighbour->second.free && neighbour->second.segment == block->second.segment;
  };
  if (const auto next = std::next(block); joins(next)) {
    free_.erase(key(next));
    block->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && joins(std::prev(block))) {
    const auto previous = std::prev(block);
    free_.erase(key(previous));
    previous->second.size += block->second.size;
    blocks_.erase(block);
    block = previous;
  }
  free_.insert(key(block));
  if (!caching_) release_free_segments();
}

void MemoryPool::collect_waiting() {
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    const bool idle = std::ranges::all_of(waiting.events, [](const auto& event) { return event->reached(); });
    if (idle) make_free(waiting.address);
    return idle;
  });
}

void MemoryPool::release_free_segments() {
  std::erase_if(free_, [&](const FreeKey& entry) {
    const auto block = blocks_.find(std::get<3>(entry));
    const auto next = std::next(block);
    const uintptr_t segment = block->second.segment;
    if (block->first != segment || (next != blocks_.end() && next->second.segment == segment)) return false;
    source_->release(pointer_to(segment));
    statistics_.reserved -= block->second.size;
    blocks_.erase(block);
    return true;
  });
}

}  // namespace upslope

#pragma once

// Short pieces of host work, shared among the processor's cores.

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace upslope {

/// Calls `work` with each number below `count`, on up to 16 threads. It throws what any call throws.
void parallel_for(size_t count, const std::function<void(size_t)>& work);

/// Copies on several threads, since one alone is slow to fault in the pages of new memory.
void parallel_copy(std::span<const std::byte> from, std::span<std::byte> to);
inline void parallel_copy(std::span<const float> from, std::span<float> to) {
  parallel_copy(std::as_bytes(from), std::as_writable_bytes(to));
}

/// Host memory whose values start undefined, so that its pages are first touched by the threads that fill it.
template <class Value>
class HostBuffer {
 public:
  HostBuffer() = default;
  // NOLINTNEXTLINE(*-avoid-c-arrays): a vector would clear the values.
  explicit HostBuffer(size_t size) : values_(std::make_unique_for_overwrite<Value[]>(size)), size_(size) {}

  std::span<Value> span() const { return {values_.get(), values_ ? size_ : 0}; }

 private:
  std::unique_ptr<Value[]> values_;  // NOLINT(*-avoid-c-arrays)
  size_t size_ = 0;
};

}  // namespace upslope

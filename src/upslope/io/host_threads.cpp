#include "upslope/io/host_threads.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

#include "upslope/core/error.h"

namespace upslope {

void parallel_for(size_t count, const std::function<void(size_t)>& work) {
  static const size_t most_threads = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min(count, most_threads) && next < count)
    others.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (std::future<void>& other : others) other.get();
}

void parallel_copy(std::span<const std::byte> from, std::span<std::byte> to) {
  constexpr size_t piece = size_t{1} << 20;
  require(from.size() <= to.size(), "{} bytes do not fit the room for {}", from.size(), to.size());
  parallel_for((from.size() + piece - 1) / piece, [&](size_t index) {
    const size_t start = index * piece;
    // GCC 12 compiles std::ranges::copy from const values to a scalar loop.
    std::memcpy(&to[start], &from[start], std::min(piece, from.size() - start));
  });
}

}  // namespace upslope

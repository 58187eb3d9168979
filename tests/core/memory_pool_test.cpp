#include "upslope/core/memory_pool.h"

#include <cstdlib>
#include <random>

#include "support/files.h"
#include "upslope/core/error.h"

namespace upslope::test {
namespace {

constexpr size_t mebibyte = 1 << 20;

class LimitedSource final : public MemorySource {
 public:
  explicit LimitedSource(size_t limit) : left_(limit) {}

  void* allocate(size_t bytes) override {
    require<OutOfMemory>(bytes <= left_, "no room");
    left_ -= bytes;
    return sizes_.emplace(std::aligned_alloc(alignment, bytes), bytes).first->first;
  }
  void release(void* data) noexcept override {
    left_ += sizes_.extract(data).mapped();
    std::free(data);
  }
  size_t free_bytes() override { return left_; }
  size_t peak_bytes() override { return 0; }

 private:
  size_t left_;
  std::map<void*, size_t> sizes_;
};

/// This stream's events are reached only after synchronize().
class BusyStream final : public ImmediateStream {
 public:
  std::unique_ptr<Event> record() override { return std::make_unique<Pending>(idle_); }
  void synchronize() override { idle_ = true; }

 private:
  struct Pending final : Event {
    explicit Pending(const bool& flag) : idle(&flag) {}
    bool reached() const override { return *idle; }
    void wait() const override {}
    double seconds_since(const Event& /*earlier*/) const override { return 0; }
    const bool* idle;
  };
  bool idle_ = false;
};

class Pool : public testing::Test {
 protected:
  ImmediateStream stream_;
  MemoryPool pool_{std::make_unique<LimitedSource>(256 * mebibyte), true};
};

TEST_F(Pool, BlocksNeverOverlapAndAllComeBack) {
  std::mt19937 generator(1);
  std::map<std::byte*, size_t> live;
  for (int round = 0; round < 5000; ++round) {
    if (live.size() > generator() % 40) {
      pool_.release(live.extract(std::next(live.begin(), static_cast<int>(generator() % live.size()))).key());
      continue;
    }
    const size_t bytes = 1 + (generator() % (size_t{1} << (generator() % 23)));
    const auto [block, fresh] = live.emplace(static_cast<std::byte*>(pool_.allocate(bytes, stream_)), bytes);
    ASSERT_TRUE(fresh);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block->first) % MemorySource::alignment, 0);
    ASSERT_TRUE(block == live.begin() || std::prev(block)->first + std::prev(block)->second <= block->first);
    ASSERT_TRUE(std::next(block) == live.end() || block->first + bytes <= std::next(block)->first);
  }
  for (const auto& [data, bytes] : live) pool_.release(data);
  pool_.trim();
  EXPECT_EQ(pool_.statistics().in_use, 0);
  EXPECT_EQ(pool_.statistics().reserved, 0);
}

TEST_F(Pool, ManyBlocksOfOneSizeLeaveFewGaps) {
  for (const size_t size : {mebibyte, 6 * mebibyte, 9 * mebibyte, 14 * mebibyte, 18 * mebibyte}) {
    std::vector<void*> blocks(144 * mebibyte / size);
    for (void*& block : blocks) block = pool_.allocate(size, stream_);
    EXPECT_EQ(pool_.statistics().reserved, pool_.statistics().in_use) << size;
    for (void* block : blocks) pool_.release(block);
    pool_.trim();
  }
}

TEST_F(Pool, ABlockWaitsForEveryStreamThatUsedIt) {
  BusyStream other;
  void* shared = pool_.allocate(16 * mebibyte, stream_);
  pool_.release(shared, std::array<Stream*, 1>{&other});
  EXPECT_NE(pool_.allocate(16 * mebibyte, stream_), shared);
  other.synchronize();
  EXPECT_NE(pool_.allocate(16 * mebibyte, other), shared);
  EXPECT_EQ(pool_.allocate(16 * mebibyte, stream_), shared);
}

TEST_F(Pool, EachStreamKeepsItsReservation) {
  ImmediateStream other;
  pool_.reserve(64 * mebibyte, stream_);
  pool_.reserve(32 * mebibyte, other);
  const int64_t before = pool_.statistics().source_allocations;
  pool_.allocate(64 * mebibyte, stream_);
  pool_.allocate(32 * mebibyte, other);
  EXPECT_EQ(pool_.statistics().source_allocations, before);
}

TEST_F(Pool, HeldMemoryServesNobodyElse) {
  pool_.reserve(64 * mebibyte, stream_);
  std::byte* temporary = nullptr;
  const std::vector<void*> held = pool_.hold_memory_of([&] {
    temporary = static_cast<std::byte*>(pool_.allocate(8 * mebibyte, stream_));
    pool_.release(temporary);
  });
  void* later = pool_.allocate(8 * mebibyte, stream_);
  EXPECT_GE(later, temporary + (8 * mebibyte));
  pool_.release(later);
  for (void* block : held) pool_.release(block);
  EXPECT_EQ(pool_.statistics().in_use, 0);
}

TEST_F(Pool, GivesUpItsCacheBeforeItFails) {
  pool_.release(pool_.allocate(150 * mebibyte, stream_));
  EXPECT_NE(pool_.allocate(200 * mebibyte, stream_), nullptr);
  EXPECT_TRUE(throws<OutOfMemory>([&] { pool_.allocate(100 * mebibyte, stream_); },
                                  {"no room", "100 MiB more", "200 MiB in use"}));
}

}  // namespace
}  // namespace upslope::test

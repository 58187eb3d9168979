// The rules of graph capture, each broken on purpose.

#include <thread>

#include "cann_emulator/fixture.h"

namespace {

constexpr auto global = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
constexpr auto local = ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
constexpr auto relaxed = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;

class CannEmulatorCapture : public CannEmulator {
 protected:
  void SetUp() override {
    CannEmulator::SetUp();
    data = upload({1});
    ASSERT_EQ(aclrtCreateStream(&second), 0);
  }

  void begin(aclmdlRICaptureMode mode = relaxed) { ASSERT_EQ(aclmdlRICaptureBegin(stream, mode), 0); }
  int end() { return aclmdlRICaptureEnd(stream, &graph); }
  int triple() { return LAUNCH(aclnnMuls, view(data, {1}), scalar(3), view(data, {1})); }
  int clear(aclrtStream on) const { return aclrtMemsetAsync(data, 4, 0, 4, on); }
  int copy_back() { return aclrtMemcpy(&unpinned, 4, data, 4, ACL_MEMCPY_DEVICE_TO_HOST); }
  int copy_back(aclrtStream on) { return aclrtMemcpyAsync(&unpinned, 4, data, 4, ACL_MEMCPY_DEVICE_TO_HOST, on); }

  float replayed() {
    EXPECT_EQ(aclmdlRIExecuteAsync(graph, stream), 0);
    EXPECT_EQ(aclrtSynchronizeStream(stream), 0);
    return peek(data, 1)[0];
  }

  static aclrtEvent new_event() {
    aclrtEvent event = nullptr;
    EXPECT_EQ(aclrtCreateEventExWithFlag(&event, 0x1), 0);
    return event;
  }

  static aclrtEvent record(aclrtStream on) {
    aclrtEvent event = new_event();
    EXPECT_EQ(aclrtRecordEvent(event, on), 0);
    return event;
  }

  static void follow(aclrtStream later, aclrtStream earlier) {
    ASSERT_EQ(aclrtStreamWaitEvent(later, record(earlier)), 0);
  }

  static void on_another_thread(const std::function<void()>& body) {
    std::thread([&] {
      ASSERT_EQ(aclrtSetDevice(0), 0);
      body();
    }).join();
  }

  /// Passes if a capture refuses the call with this status, and then fails at its end.
  testing::AssertionResult spoils(int status, const std::function<int()>& call, aclmdlRICaptureMode mode = relaxed) {
    begin(mode);
    const int got = call();
    const int ending = end();
    if (got == status && ending == 507903) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the call gave " << got << ", and the end " << ending;
  }

  void* data = nullptr;
  float unpinned = 0;
  aclrtStream second = nullptr;
  aclmdlRI graph = nullptr;
};

TEST_F(CannEmulatorCapture, WorkRunsOnlyWhenReplayed) {
  begin(global);
  ASSERT_EQ(triple(), 0);
  ASSERT_EQ(end(), 0);
  ASSERT_EQ(aclrtSynchronizeStream(stream), 0);
  EXPECT_EQ(peek(data, 1), Floats{1});
  EXPECT_EQ(replayed(), 3);
  EXPECT_EQ(replayed(), 9);
}

TEST_F(CannEmulatorCapture, NoModeAllowsAWaitOrAQuery) {
  aclrtEvent earlier = record(stream);
  aclrtEventRecordedStatus status{};
  EXPECT_TRUE(spoils(107027, [&] { return aclrtSynchronizeStream(stream); }));
  EXPECT_TRUE(spoils(107027, [&] { return aclrtSynchronizeStream(second); }));
  EXPECT_TRUE(spoils(107027, [&] { return aclrtSynchronizeDevice(); }));
  EXPECT_TRUE(spoils(107028, [&] { return aclrtSynchronizeEvent(record(stream)); }));
  EXPECT_TRUE(spoils(107028, [&] { return aclrtQueryEventStatus(earlier, &status); }));

  begin();
  aclrtEvent captured = record(stream);
  on_another_thread([&] {
    EXPECT_EQ(aclrtSynchronizeStream(second), 0);
    EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 107027, "being captured"));
    EXPECT_TRUE(refused(aclrtQueryEventStatus(captured, &status), 107028, "recorded during a capture"));
  });
  EXPECT_TRUE(refused(end(), 507903, "being captured"));
}

TEST_F(CannEmulatorCapture, TheModeSaysWhoMayCopySynchronously) {
  const auto copy_elsewhere = [&] {
    int status = -1;
    on_another_thread([&] { status = copy_back(); });
    return status;
  };
  EXPECT_TRUE(spoils(107030, copy_elsewhere, global));
  for (const auto mode : {global, local}) {
    EXPECT_TRUE(spoils(107030, [&] { return copy_back(); }, mode));
    EXPECT_TRUE(spoils(107041, [&] { return copy_back(second); }, mode));
  }
  begin(local);
  EXPECT_EQ(copy_elsewhere(), 0);
  EXPECT_EQ(end(), 0);
  begin(relaxed);
  EXPECT_EQ(copy_back(), 0);
  EXPECT_EQ(end(), 0);
}

TEST_F(CannEmulatorCapture, OnlyPinnedCopiesAreCapturedAndEachReplayReadsAnew) {
  EXPECT_TRUE(spoils(107000, [&] { return copy_back(stream); }));
  void* pinned = nullptr;
  ASSERT_EQ(aclrtMallocHost(&pinned, 4), 0);
  begin(global);
  ASSERT_EQ(aclrtMemcpyAsync(data, 4, pinned, 4, ACL_MEMCPY_HOST_TO_DEVICE, stream), 0);
  ASSERT_EQ(end(), 0);
  for (const float value : {5.0F, 7.0F}) {
    *static_cast<float*>(pinned) = value;
    EXPECT_EQ(replayed(), value);
  }
}

TEST_F(CannEmulatorCapture, TheDefaultStreamTakesNoPart) {
  EXPECT_TRUE(refused(aclmdlRICaptureBegin(nullptr, relaxed), 107000, "default stream"));
  EXPECT_TRUE(spoils(107031, [&] { return clear(nullptr); }));
  EXPECT_EQ(clear(nullptr), 0);
}

TEST_F(CannEmulatorCapture, ACapturedStreamIsNotFreeForOtherUses) {
  begin();
  ASSERT_EQ(end(), 0);
  EXPECT_TRUE(spoils(107027, [&] { return aclmdlRIExecuteAsync(graph, stream); }));
  EXPECT_TRUE(spoils(107027, [&] { return aclmdlRICaptureBegin(stream, relaxed); }));
  EXPECT_TRUE(spoils(107027, [&] { return aclrtDestroyStream(stream); }));
}

TEST_F(CannEmulatorCapture, ItWaitsOnlyForItsOwnEvents) {
  aclrtEvent earlier = record(second);
  EXPECT_TRUE(spoils(107024, [&] { return aclrtStreamWaitEvent(stream, earlier); }));
  EXPECT_TRUE(spoils(107024, [&] { return aclrtStreamWaitEvent(stream, new_event()); }));
  begin();
  aclrtEvent captured = record(stream);
  ASSERT_EQ(end(), 0);
  EXPECT_TRUE(refused(aclrtStreamWaitEvent(second, captured), 107028, "finished capture"));
}

TEST_F(CannEmulatorCapture, ItEndsWhereItBegan) {
  EXPECT_TRUE(refused(end(), 107029, "not being captured"));
  begin();
  follow(second, stream);
  EXPECT_TRUE(refused(aclmdlRICaptureEnd(second, &graph), 107036, "another stream"));
  follow(stream, second);
  on_another_thread([&] { EXPECT_EQ(end(), 0); });
  for (const auto mode : {global, local}) {
    begin(mode);
    on_another_thread([&] { EXPECT_TRUE(refused(end(), 107038, "another thread")); });
  }
}

TEST_F(CannEmulatorCapture, AStreamThatJoinsMustReturnAndThenRest) {
  begin();
  follow(second, stream);
  EXPECT_TRUE(refused(end(), 107025, "has not waited"));

  begin();
  follow(second, stream);
  follow(stream, second);
  ASSERT_EQ(clear(second), 0);
  EXPECT_TRUE(refused(end(), 107025, "has not waited"));
}

TEST_F(CannEmulatorCapture, AStreamMayReturnThroughAnother) {
  aclrtStream third = nullptr;
  ASSERT_EQ(aclrtCreateStream(&third), 0);
  begin();
  follow(second, stream);
  follow(third, second);
  ASSERT_EQ(clear(third), 0);
  follow(second, third);
  follow(stream, second);
  ASSERT_EQ(end(), 0);
  ASSERT_EQ(aclrtSynchronizeDevice(), 0);
  EXPECT_EQ(peek(data, 1), Floats{1});
  EXPECT_EQ(replayed(), 0);
}

TEST_F(CannEmulatorCapture, AGraphAndItsMemoryOutliveEveryReplay) {
  begin();
  ASSERT_EQ(triple(), 0);
  ASSERT_EQ(end(), 0);
  ASSERT_EQ(aclrtFree(data), 0);
  ASSERT_EQ(aclmdlRIExecuteAsync(graph, stream), 0);
  EXPECT_TRUE(refused(aclmdlRIDestroy(graph), 107037, "still queued"));
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "aclnnMuls: its memory was freed"));
  ASSERT_EQ(aclmdlRIDestroy(graph), 0);
  EXPECT_TRUE(refused(aclmdlRIExecuteAsync(graph, stream), 107000, "not a live graph"));
}

}  // namespace

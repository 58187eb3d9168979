// Each class of rule, broken on purpose.

#include <cmath>
#include <thread>

#include "cann_emulator/fixture.h"

namespace {

constexpr int invalid = 161002;

void* after(void* data, size_t bytes) { return static_cast<char*>(data) + bytes; }

TEST_F(CannEmulator, RefusesTypes) {
  EXPECT_TRUE(refused(LAUNCH(aclnnSilu, blank({4}, ACL_INT32), blank({4})), invalid, "aclnnSilu: self is int32"));
  EXPECT_TRUE(refused(LAUNCH(aclnnMul, blank({4}), blank({4}), blank({4}, ACL_INT32)), invalid, "out is int32"));
  EXPECT_TRUE(refused(LAUNCH(aclnnMm, blank({2, 2}, ACL_BF16), blank({2, 2}, ACL_BF16), blank({2, 2}, ACL_FLOAT16), 0),
                      invalid, "must be float32 or bfloat16"));
  EXPECT_TRUE(
      refused(LAUNCH(aclnnRmsNorm, blank({2}), nullptr, 1e-6, blank({2}), blank({1})), 161001, "gamma is null"));
  restart_with("CANN_EMULATOR_SOC", "Ascend310P3");
  EXPECT_TRUE(refused(LAUNCH(aclnnSilu, blank({4}, ACL_BF16), blank({4}, ACL_BF16)), invalid, "self is bfloat16"));
}

TEST_F(CannEmulator, RefusesFormatsAndExactFloatConvolution) {
  const auto attempt = [&](aclFormat format, int8_t math) {
    const auto one = [&] { return blank({1, 1, 1, 1, 1}, ACL_FLOAT, format); };
    return convolve(one(), one(), nullptr, {1, 1, 1}, {0, 0, 0}, one(), math);
  };
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, blank({4}, ACL_FLOAT, ACL_FORMAT_FRACTAL_NZ), blank({4})), invalid, "format"));
  EXPECT_TRUE(refused(attempt(ACL_FORMAT_ND, 1), invalid, "NCDHW"));
  EXPECT_TRUE(refused(attempt(ACL_FORMAT_NCDHW, 0), invalid, "cubeMathType 0"));
  restart_with("CANN_EMULATOR_EXACT_CONVOLUTION", "1");
  EXPECT_EQ(attempt(ACL_FORMAT_NCDHW, 0), 0);
}

TEST_F(CannEmulator, RefusesShapesAndStrides) {
  EXPECT_TRUE(refused(LAUNCH(aclnnMul, blank({2}), blank({3}), blank({3})), invalid, "do not broadcast"));
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, blank({4}), blank({2, 2})), invalid, "shape must be [4]"));
  const Sizes columns{1, 2};
  aclTensor* transposed = view(allocate(16), {2, 2}, {.strides = columns.data()});
  EXPECT_TRUE(refused(LAUNCH(aclnnMm, blank({2, 2}), blank({2, 2}), transposed, 0), invalid, "must be contiguous"));
  const int64_t zero = 0;
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, blank({4}), view(allocate(16), {4}, {.strides = &zero})), invalid, "overlap"));
  aclTensor* square = blank({2, 2});
  EXPECT_TRUE(refused(LAUNCH(aclnnMm, square, blank({2, 2}), square, 0), invalid, "out overlaps self"));
}

TEST_F(CannEmulator, RefusesRanksAndBackwardViews) {
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, blank(Sizes(9, 1)), blank(Sizes(9, 1))), invalid, "rank must be from 0 to 8"));
  EXPECT_TRUE(refused(LAUNCH(aclnnSoftmax, blank({4}), 1, blank({4})), invalid, "dim is 1"));
  const int64_t back = -1;
  aclTensor* reversed = view(allocate(16), {4}, {.strides = &back, .offset = 3});
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, reversed, blank({4})), invalid, "negative"));
}

TEST_F(CannEmulator, AnOutputMayBeAnInputButNotPartOfOne) {
  void* data = allocate(32);
  const auto at = [&](int64_t offset) { return view(data, {4}, {.offset = offset, .storage = 8}); };
  EXPECT_EQ(LAUNCH(aclnnExp, at(0), at(0)), 0);
  EXPECT_EQ(LAUNCH(aclnnExp, at(0), at(4)), 0);
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, at(0), at(3)), invalid, "out overlaps self"));
}

TEST_F(CannEmulator, RefusesBadPlaces) {
  const auto exp_of = [&](aclTensor* x) { return LAUNCH(aclnnExp, x, blank({4})); };
  Floats on_host(64);
  EXPECT_TRUE(refused(exp_of(view(after(allocate(64), 16), {4})), invalid, "32-byte aligned"));
  EXPECT_TRUE(refused(exp_of(view(allocate(64), {4}, {.offset = 1})), invalid, "exceeds its storage"));
  EXPECT_TRUE(refused(exp_of(view(allocate(16), {4}, {.storage = 5})), invalid, "allocation ends"));
  EXPECT_EQ(exp_of(view(on_host.data(), {4})), invalid);
  void* pool = allocate(256);
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, view(pool, {16}), view(after(pool, 64), {16})), invalid, "padding of self"));
  EXPECT_EQ(LAUNCH(aclnnExp, view(pool, {16}), view(after(pool, 128), {16})), 0);
}

TEST_F(CannEmulator, HostCannotReadDeviceMemory) {
  const auto* data = static_cast<volatile char*>(allocate(4));
  EXPECT_DEATH(std::exit(*data * 0), "");
}

TEST_F(CannEmulator, MemoryIsPoisonUntilTheStreamIsWaitedFor) {
  void* data = allocate(4);
  ASSERT_EQ(LAUNCH(aclnnInplaceFillScalar, view(data, {1}), scalar(3)), 0);
  EXPECT_TRUE(std::isnan(peek(data, 1)[0]));
  ASSERT_EQ(aclrtSynchronizeStream(stream), 0);
  EXPECT_EQ(peek(data, 1), Floats{3});
  EXPECT_EQ(cann_emulator_count("mallocs"), 1);
  EXPECT_EQ(cann_emulator_count("launches"), 1);
  EXPECT_EQ(cann_emulator_count("waits"), 1);
  EXPECT_EQ(cann_emulator_count("synchronous_copies"), 2);
}

TEST_F(CannEmulator, CopiesFromPinnedMemoryAreDeferred) {
  void* pinned = nullptr;
  ASSERT_EQ(aclrtMallocHost(&pinned, 4), 0);
  void* data = allocate(4);
  *static_cast<float*>(pinned) = 1;
  ASSERT_EQ(aclrtMemcpyAsync(data, 4, pinned, 4, ACL_MEMCPY_HOST_TO_DEVICE, stream), 0);
  *static_cast<float*>(pinned) = 2;
  ASSERT_EQ(aclrtSynchronizeStream(stream), 0);
  EXPECT_EQ(peek(data, 1), Floats{2});
}

TEST_F(CannEmulator, RefusesBadCopies) {
  Floats unpinned(8);
  void* pinned = nullptr;
  ASSERT_EQ(aclrtMallocHost(&pinned, 16), 0);
  void* data = allocate(32);
  const auto copy = [&](void* to, const void* from, size_t bytes, aclrtMemcpyKind kind) {
    return aclrtMemcpyAsync(to, 64, from, bytes, kind, stream);
  };
  const auto up = ACL_MEMCPY_HOST_TO_DEVICE;
  EXPECT_TRUE(refused(aclrtMemcpy(data, 4, pinned, 8, up), 107000, "destination's limit"));
  EXPECT_TRUE(refused(copy(data, nullptr, 4, up), 107000, "src is null"));
  EXPECT_TRUE(refused(copy(data, pinned, 32, up), 107000, "overruns its pinned allocation"));
  EXPECT_TRUE(refused(copy(after(data, 24), pinned, 16, up), 107000, "allocation ends"));
  EXPECT_TRUE(refused(copy(data, allocate(4), 4, up), 107000, "the kind says host"));
  EXPECT_TRUE(refused(copy(unpinned.data(), pinned, 4, up), 107000, "not in live device memory"));
  EXPECT_TRUE(refused(copy(data, after(data, 4), 8, ACL_MEMCPY_DEVICE_TO_DEVICE), 107000, "overlap"));
  EXPECT_TRUE(refused(copy(pinned, unpinned.data(), 4, ACL_MEMCPY_HOST_TO_HOST), 207000, "from host to host"));

  ASSERT_EQ(copy(data, pinned, 4, up), 0);
  ASSERT_EQ(aclrtFreeHost(pinned), 0);
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "aclrtMemcpyAsync: its memory was freed"));
}

TEST_F(CannEmulator, OnlyAnEventOrdersStreams) {
  aclrtStream other = nullptr;
  aclrtEvent event = nullptr;
  ASSERT_EQ(aclrtCreateStream(&other), 0);
  ASSERT_EQ(aclrtCreateEventExWithFlag(&event, 0x1), 0);
  void* data = upload({7});
  ASSERT_EQ(aclrtMemsetAsync(data, 4, 0, 4, other), 0);
  ASSERT_EQ(aclrtRecordEvent(event, other), 0);
  EXPECT_EQ(values_of(view(data, {1}), {1}), Floats{7});
  aclrtEventRecordedStatus status{};
  ASSERT_EQ(aclrtQueryEventStatus(event, &status), 0);
  EXPECT_EQ(status, ACL_EVENT_RECORDED_STATUS_NOT_READY);
  ASSERT_EQ(aclrtStreamWaitEvent(stream, event), 0);
  EXPECT_EQ(values_of(view(data, {1}), {1}), Floats{0});
  ASSERT_EQ(aclrtQueryEventStatus(event, &status), 0);
  EXPECT_EQ(status, ACL_EVENT_RECORDED_STATUS_COMPLETE);
  float milliseconds = 0;
  EXPECT_TRUE(refused(aclrtEventElapsedTime(&milliseconds, event, event), 107006, "timing flag"));
}

TEST_F(CannEmulator, AnEventServesOnlyAsItsFlagsSay) {
  aclrtEvent event = nullptr;
  EXPECT_TRUE(refused(aclrtCreateEventExWithFlag(&event, 0x4), 107000, "flag is 4"));
  ASSERT_EQ(aclrtCreateEventExWithFlag(&event, 0x8), 0);
  float milliseconds = -1;
  EXPECT_TRUE(refused(aclrtEventElapsedTime(&milliseconds, event, event), 107006, "never recorded"));
  ASSERT_EQ(aclrtRecordEvent(event, stream), 0);
  EXPECT_TRUE(refused(aclrtStreamWaitEvent(stream, event), 107000, "lacks the flag 0x1"));
  EXPECT_TRUE(refused(aclrtEventElapsedTime(&milliseconds, event, event), 507006, "not complete"));
  ASSERT_EQ(aclrtSynchronizeEvent(event), 0);
  ASSERT_EQ(aclrtEventElapsedTime(&milliseconds, event, event), 0);
  EXPECT_EQ(milliseconds, 0);
}

TEST_F(CannEmulator, AFreedAddressStaysDead) {
  void* data = allocate(16);
  ASSERT_EQ(aclrtFree(data), 0);
  EXPECT_NE(allocate(16), data);
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, view(data, {4}), blank({4})), invalid, "not in live device memory"));
  EXPECT_TRUE(refused(aclrtMalloc(&data, 0, ACL_MEM_MALLOC_HUGE_FIRST), 107000, "the size is 0"));
}

TEST_F(CannEmulator, UseAfterFreeFaultsAtTheWait) {
  void* data = allocate(16);
  ASSERT_EQ(LAUNCH(aclnnExp, view(data, {4}), blank({4})), 0);
  ASSERT_EQ(aclrtFree(data), 0);
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "aclnnExp: its memory was freed"));
  EXPECT_TRUE(refused(aclrtFree(data), 107000, "live allocation"));
}

TEST_F(CannEmulator, AnExecutorServesOnceAndNeedsItsWorkspace) {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  const auto fresh = [&] {
    EXPECT_EQ(aclnnMmGetWorkspaceSize(blank({2, 2}), blank({2, 2}), blank({2, 2}), 0, &size, &executor), 0);
    return executor;
  };
  fresh();
  void* workspace = upload(Floats(size / 4));
  ASSERT_EQ(aclnnMm(workspace, size, executor, stream), 0);
  EXPECT_TRUE(refused(aclnnMm(workspace, size, executor, stream), invalid, "not a live executor"));
  EXPECT_TRUE(refused(aclnnMm(nullptr, size, fresh(), stream), 161001, "workspace is null"));
  EXPECT_TRUE(refused(aclnnMm(workspace, 32, fresh(), stream), invalid, "workspace has 32 bytes"));
  EXPECT_TRUE(refused(aclnnMm(allocate(32), size, fresh(), stream), invalid, "allocation ends"));
  ASSERT_EQ(aclrtSynchronizeStream(stream), 0);
  EXPECT_TRUE(std::isnan(peek(workspace, 1)[0]));
}

TEST_F(CannEmulator, ThePhasesMustMatch) {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  void* large = allocate(1 << 20);
  const auto plan = [&](aclTensor* x) {
    EXPECT_EQ(aclnnMmGetWorkspaceSize(x, blank({2, 2}), blank({2, 2}), 0, &size, &executor), 0);
  };
  plan(blank({2, 2}));
  EXPECT_TRUE(refused(aclnnExp(large, size, executor, stream), invalid, "made for aclnnMm"));
  EXPECT_TRUE(refused(aclnnMm(large, size, nullptr, stream), 161001, "executor is null"));
  plan(view(large, {2, 2}));
  EXPECT_TRUE(refused(aclnnMm(large, size, executor, stream), invalid, "workspace overlaps self"));

  const Sizes shape{2, 2};
  aclTensor* brief =
      aclCreateTensor(shape.data(), 2, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, shape.data(), 2, allocate(16));
  plan(brief);
  ASSERT_EQ(aclDestroyTensor(brief), 0);
  EXPECT_TRUE(refused(aclnnMm(large, size, executor, stream), invalid, "self was destroyed between the two phases"));
}

TEST_F(CannEmulator, DescriptorsAreDestroyedExactlyOnce) {
  const int64_t one = 1;
  aclIntArray* first = aclCreateIntArray(&one, 1);
  ASSERT_EQ(aclDestroyIntArray(first), 0);
  aclCreateIntArray(&one, 1);
  EXPECT_TRUE(refused(aclDestroyIntArray(first), invalid, "not a live integer array"));
  EXPECT_EQ(cann_emulator_count("live_descriptors"), 1);
  EXPECT_TRUE(refused(aclFinalize(), 500000, "1 leaked"));
  SetUp();
}

TEST_F(CannEmulator, EachThreadSetsItsDevice) {
  std::thread([&] {
    EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 107002, "aclrtSetDevice"));
    EXPECT_TRUE(refused(aclrtSetDevice(16), 107001, "no device 16"));
    ASSERT_EQ(aclrtSetDevice(1), 0);
    EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 107003, "belongs to device 0"));
  }).join();
}

TEST_F(CannEmulator, NothingCrossesDevices) {
  aclTensor* x = blank({4});
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  aclrtEvent event = nullptr;
  aclmdlRI graph = nullptr;
  ASSERT_EQ(aclnnExpGetWorkspaceSize(x, x, &size, &executor), 0);
  ASSERT_EQ(aclrtCreateEventExWithFlag(&event, 0x1), 0);
  ASSERT_EQ(aclmdlRICaptureBegin(stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL), 0);
  ASSERT_EQ(aclmdlRICaptureEnd(stream, &graph), 0);

  ASSERT_EQ(aclrtSetDevice(1), 0);
  ASSERT_EQ(aclrtCreateStream(&stream), 0);
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, x, blank({4})), invalid, "self is on device 0"));
  EXPECT_TRUE(refused(aclnnExp(nullptr, 0, executor, stream), invalid, "made on device 0"));
  EXPECT_TRUE(refused(aclrtRecordEvent(event, stream), 107003, "event belongs to another device"));
  EXPECT_TRUE(refused(aclmdlRIExecuteAsync(graph, stream), 107003, "graph belongs to another device"));
}

TEST_F(CannEmulator, RefusesValuesThatItDoesNotKnow) {
  void* data = allocate(4);
  size_t bytes = 0;
  EXPECT_TRUE(refused(aclrtMemcpy(data, 4, data, 4, aclrtMemcpyKind{9}), 107000, "unknown kind"));
  EXPECT_TRUE(refused(aclmdlRICaptureBegin(stream, aclmdlRICaptureMode{3}), 107000, "unknown mode"));
  EXPECT_TRUE(refused(aclrtMalloc(&data, 4, aclrtMemMallocPolicy{3}), 107000, "policies"));
  EXPECT_TRUE(refused(aclrtGetMemInfo(ACL_DDR_MEM, &bytes, &bytes), 107000, "HBM"));
  EXPECT_TRUE(refused(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_SATURATION), 207000, "Inf/NaN"));
  EXPECT_TRUE(refused(LAUNCH(aclnnReduceSum, blank({4}), array({0}), true, ACL_DOUBLE, blank({1})), invalid, "dtype"));
  EXPECT_EQ(aclCreateScalar(&bytes, aclDataType{16}), nullptr);
  EXPECT_EQ(aclCreateScalar(nullptr, ACL_FLOAT), nullptr);
  EXPECT_EQ(aclCreateIntArray(nullptr, 1), nullptr);
}

TEST_F(CannEmulator, StartsAndStopsInOrder) {
  EXPECT_TRUE(refused(aclInit(nullptr), 100002, "already initialised"));
  EXPECT_TRUE(refused(aclrtResetDevice(0), 107000, "streams first"));
  ASSERT_EQ(aclrtDestroyStream(stream), 0);
  ASSERT_EQ(aclrtResetDevice(0), 0);
  EXPECT_TRUE(refused(aclrtResetDevice(0), 107002, "more often than it was set"));
  TearDown();
  EXPECT_TRUE(refused(aclrtSetDevice(0), 100001, "aclInit has not succeeded"));
  SetUp();
}

TEST_F(CannEmulator, ComplainsOfAnExitWithoutFinalising) {
  EXPECT_EXIT(std::exit(0), testing::ExitedWithCode(0), "without aclFinalize");
  EXPECT_TRUE(refused(aclrtResetDeviceForce(0), 107000, "streams first"));
}

TEST_F(CannEmulator, RunsOutOfStreams) {
  aclrtStream another = nullptr;
  for (int made = 2; made < 1984; ++made) ASSERT_EQ(aclrtCreateStream(&another), 0);
  EXPECT_TRUE(refused(aclrtCreateStream(&another), 107000, "at most 1984"));
}

TEST_F(CannEmulator, RunsOutOfMemory) {
  restart_with("CANN_EMULATOR_MEMORY_MB", "1");
  void* held = allocate(600'000);
  void* data = nullptr;
  EXPECT_TRUE(refused(aclrtMalloc(&data, 600'000, ACL_MEM_MALLOC_HUGE_FIRST), 207001, "out of memory"));
  ASSERT_EQ(aclrtFree(held), 0);
  allocate(600'000);
}

TEST_F(CannEmulator, InjectsFailures) {
  restart_with("CANN_EMULATOR_FAULT", "aclnnExp");
  ASSERT_EQ(LAUNCH(aclnnExp, blank({4}), blank({4})), 0);
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "aclnnExp"));
  restart_with("CANN_EMULATOR_NO_KERNELS", "1");
  EXPECT_TRUE(refused(LAUNCH(aclnnExp, blank({4}), blank({4})), 561003, "no kernel"));
  restart_with("CANN_EMULATOR_WRONG", "aclnnInplaceCopy");
  EXPECT_NE(values_of(tensor({1}, {0}), {1}), Floats{0});
  TearDown();
  setenv("CANN_EMULATOR_NO_DRIVER", "1", 1);
  EXPECT_TRUE(refused(aclInit(nullptr), 507899, "driver"));
  unsetenv("CANN_EMULATOR_NO_DRIVER");
  SetUp();
}

TEST_F(CannEmulator, ADryRunChecksButHoldsNothing) {
  restart_with("CANN_EMULATOR_DRY_RUN", "1");
  const Sizes huge{1 << 16, 1 << 16};
  EXPECT_EQ(LAUNCH(aclnnMm, blank(huge), blank(huge), blank(huge), 0), 0);
  EXPECT_EQ(LAUNCH(aclnnExp, blank({4}), blank({5})), invalid);
  EXPECT_EQ(values_of(tensor({1}, {5}), {1}), Floats{0});
}

}  // namespace

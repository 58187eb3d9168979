#include "support/device_test.h"
#include "support/files.h"
#include "upslope/core/cancellation.h"
#include "upslope/core/copy.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/platform.h"
#include "upslope/core/profiler.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear.h"

namespace upslope::test {
namespace {

TEST(Dispatch, TheProfileTellsKernelsFromComposedForms) {
  const Tensor x = zeros({{3, 8}, DType::f32}, open_device("cpu"));
  struct SoftmaxComposer final : Observer {
    bool wants_composed(const Call& call) const override { return call.name == op::Softmax::name; }
  } const composer;
  const Profiler profiler;
  linear(x, x, {});
  linear(x, x, {});
  softmax(x, 1, DType::f32);
  std::map<std::string, Profiler::Row> rows;
  for (const Profiler::Row& row : profiler.rows()) rows[row.op] = row;
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows["linear"].calls, 2);
  EXPECT_EQ(rows["linear"].flops, 2 * (2 * 3 * 8 * 3));
  EXPECT_FALSE(rows["linear"].composed);
  EXPECT_TRUE(rows["softmax"].composed);
}

TEST(Dispatch, AnInterruptStopsTheNextOpOnly) {
  const Tensor x = zeros({{3}, DType::f32}, open_device("cpu"));
  request_interrupt();
  EXPECT_THROW(exp(x), Interrupted);
  EXPECT_EQ(values_of(exp(x)), Exact(3, 1));
}

TEST(Dispatch, AnInterruptStopsAttentionOnTheHostPartOfTheWay) {
  const Tensor x = zeros({{1, 65536, 1, 16}, DType::f32}, open_device("cpu"));
  int polls = 0;
  const CancellationScope scope([&] {
    if (++polls == 2) request_interrupt();
  });
  EXPECT_THROW(attention(x, x, x), Interrupted);
  EXPECT_EQ(polls, 2);
}

TEST(Dispatch, AnAbsentDeviceNeverFallsBack) {
  for (const std::string name : {"cpu:1", "cpu:-1", "cpu:x", "cpu:", "tpu", ""}) {
    EXPECT_TRUE(throws<InputError>([&] { open_device(name); }, {"--device " + name, "upslope devices"}));
  }
}

using Streams = DeviceTest;
UPSLOPE_ON_EVERY_DEVICE(Streams, false);

TEST_P(Streams, AnEventJoinsTwo) {
  Tensor x = zeros({{1 << 20}, dtype()}, device());
  for (int i = 0; i < 100; ++i) x = x + 1;
  const auto ready = device().stream().record();
  const StreamScope copying(device(), device().copy_stream());
  ASSERT_EQ(&device().stream(), &device().copy_stream());
  device().stream().wait_for(*ready);
  x.used_on(device().stream());
  x = x + 1;
  EXPECT_EQ(values_of(x), Exact(1 << 20, 101));
}

}  // namespace
}  // namespace upslope::test

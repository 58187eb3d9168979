#include "upslope/engine/job.h"

#include "support/stored_jobs.h"

namespace upslope::test {
namespace {

using SlowWholeJob = WholeJob;
MARK_SUITE(SlowWholeJob, heavy_tier);
UPSLOPE_ON_EVERY_DEVICE(SlowWholeJob, false);

TEST_P(SlowWholeJob, EqualsDiffusersOnWanShapes) { expect_stored_results("wan-shapes", 4); }

using DemoJob = WholeJob;
MARK_SUITE(DemoJob, unsanitized);
INSTANTIATE_TEST_SUITE_P(, DemoJob, testing::Values(Target{"cpu", DType::f32, false}),
                         testing::PrintToStringParamName());

TEST_P(DemoJob, EqualsDiffusersOnWanShapes) { expect_stored_results("wan-shapes", 4); }

TEST_P(WholeJob, EachPromptGetsItsOwnSeedWhateverComesBefore) {
  const auto model = stored_model("wan-odd");
  Settings settings{.prompt = {"a long first prompt", "second"},
                    .seed = 5,
                    .height = 16,
                    .width = 32,
                    .num_frames = 5,
                    .num_inference_steps = 2};
  const Weight both = result_of(model, {.settings = settings});
  settings.prompt = {"second"};
  settings.seed = 6;
  EXPECT_EQ(values_in(both.rows(1, 1)), values_in(result_of(model, {.settings = settings})));
}

MARK(needs_memory_cache);
TEST_P(WholeJob, NoStepAsksTheDriverForMemory) {
  struct Counter final : Listener {
    void progress(Stage stage, double done, int64_t /*total*/) override {
      if (stage == Stage::denoise && done > 0) counts.push_back(device->pool().statistics().source_allocations);
    }
    Device* device = nullptr;
    std::vector<int64_t> counts;
  } counter;
  counter.device = &device();
  device().pool().trim();
  const auto model = stored_model("wan-odd");
  const Settings settings{.prompt = {""}, .height = 128, .width = 192, .num_frames = 17, .num_inference_steps = 3};
  Pipeline pipeline(model, placement(), counter, plan_for_one_prompt(model, placement(), settings));
  const HostConditioning text = pipeline.encode_prompts(settings.prompt, {}, settings)[0];
  pipeline.denoise(settings, {text, text});
  ASSERT_GE(counter.counts.size(), 3);
  EXPECT_EQ(counter.counts.front(), counter.counts.back());
}

TEST(Model, RoundsSizesAsDiffusersDoes) {
  struct Warnings final : Listener {
    void warn(const Message& message) override { text += message.text(); }
    std::string text;
  };
  const auto model = stored_model("wan-odd");
  for (const auto& [asked, made] : {std::pair{2, 1}, {4, 5}, {80, 81}, {83, 81}}) {
    Warnings warnings;
    const Settings fitted = model->fit({.prompt = {""}, .height = 495, .width = 854, .num_frames = asked}, warnings);
    EXPECT_EQ((Shape{fitted.num_frames, fitted.height, fitted.width}), (Shape{made, 480, 848}));
    EXPECT_TRUE(contains_all(warnings.text, {"--height 495", "--width 854", fmt::format("--num_frames {}", asked)}));
  }
}

}  // namespace
}  // namespace upslope::test

#include "upslope/pipelines/job.h"

#include "support/stored.h"
#include "upslope/core/environment.h"
#include "upslope/io/json.h"
#include "upslope/pipelines/wan_pipeline.h"

namespace upslope::test {
namespace {

class WholeJob : public DeviceTest {
 protected:
  /// The job's latents or, from those if they are given, its video.
  Weight result_of(const WanModel& model, const Settings& settings, bool latents,
                   const std::optional<Weight>& saved = {}) {
    const Scratch scratch;
    const fs::path file = scratch / "out.safetensors";
    Job(model, placement(), {.settings = settings, .output = file, .outputs_latents = latents, .saved_latents = saved})
        .run(nobody_);
    return Safetensors(file).weight(latents ? "latents" : "video");
  }

  static Exact values_in(const Weight& stored) { return values_of(stored.upload(open_device("cpu"), DType::f32)); }

  /// The stored video holds one value in every `step` along each of its axes.
  void expect_stored_results(const std::string& name, int64_t step) {
    const WanModel model = WanModel::open(model_folder(name));
    const Stored stored(name);
    const Json jobs = Json::parse(stored.metadata().at("jobs"));
    ASSERT_FALSE(jobs.empty());
    for (const auto& [job, flags] : jobs.items()) {
      Settings settings = model.defaults();
      flags.get_to(settings);
      const Weight latents = result_of(model, settings, true);
      const Exact pixels = values_in(result_of(model, settings, false, latents));
      Exact sampled;
      for (int64_t i = 0; i < std::ssize(pixels); ++i) {
        const int64_t row = i / 3 / settings.width;
        if (i / 3 % step == 0 && row % step == 0 && row / settings.height % step == 0) sampled.push_back(pixels[i]);
      }
      EXPECT_TRUE(stored.matches(job + ".video", sampled, dtype(), 1e-3));
      EXPECT_TRUE(stored.matches(job + ".latents", values_in(latents), dtype(), 1e-3));
    }
  }

  Listener nobody_;
};
UPSLOPE_ON_EVERY_DEVICE(WholeJob, false);

TEST_P(WholeJob, EqualsDiffusersAtOddSizes) { expect_stored_results("wan-odd", 1); }

using SlowWholeJob = WholeJob;
UPSLOPE_ON_EVERY_DEVICE(SlowWholeJob, false);

TEST_P(SlowWholeJob, EqualsDiffusersOnWanShapes) { expect_stored_results("wan-shapes", 4); }

using DemoJob = WholeJob;
INSTANTIATE_TEST_SUITE_P(, DemoJob, testing::Values(Target{"cpu", DType::f32, false}),
                         testing::PrintToStringParamName());

TEST_P(DemoJob, EqualsDiffusersOnWanShapes) { expect_stored_results("wan-shapes", 4); }

TEST_P(WholeJob, EachPromptGetsItsOwnSeedWhateverComesBefore) {
  const WanModel model = WanModel::open(model_folder("wan-odd"));
  Settings settings{.prompt = {"a long first prompt", "second"},
                    .seed = 5,
                    .height = 16,
                    .width = 32,
                    .num_frames = 5,
                    .num_inference_steps = 2};
  const Weight both = result_of(model, settings, false);
  settings.prompt = {"second"};
  settings.seed = 6;
  EXPECT_EQ(values_in(both.rows(1, 1)), values_in(result_of(model, settings, false)));
}

TEST_P(WholeJob, NoStepAsksTheDriverForMemory) {
  if (switched_on("UPSLOPE_NO_MEMORY_CACHE")) GTEST_SKIP() << "the memory cache is off";
  struct Counter final : Listener {
    void progress(Stage stage, double done, int64_t /*total*/) override {
      if (stage == Stage::denoise && done > 0) counts.push_back(device->pool().statistics().source_allocations);
    }
    Device* device = nullptr;
    std::vector<int64_t> counts;
  } counter;
  counter.device = &device();
  device().pool().trim();
  const WanModel model = WanModel::open(model_folder("wan-odd"));
  const Settings settings{.prompt = {""}, .height = 128, .width = 192, .num_frames = 17, .num_inference_steps = 3};
  WanPipeline pipeline(model, placement(), counter);
  pipeline.rehearse(settings, true, false);
  const Tensor text = pipeline.encode(std::array{Tokens{1}})[0];
  pipeline.denoise(settings, text, text);
  ASSERT_GE(counter.counts.size(), 3);
  EXPECT_EQ(counter.counts.front(), counter.counts.back());
}

TEST(WanModel, RoundsSizesAsDiffusersDoes) {
  struct Warnings final : Listener {
    void warn(std::string_view message) override { text += message; }
    std::string text;
  };
  const WanModel model = WanModel::open(model_folder("wan-odd"));
  for (const auto& [asked, made] : {std::pair{2, 1}, {4, 5}, {80, 81}, {83, 81}}) {
    Warnings warnings;
    const Settings fitted = model.fit({.prompt = {""}, .height = 495, .width = 854, .num_frames = asked}, warnings);
    EXPECT_EQ((Shape{fitted.num_frames, fitted.height, fitted.width}), (Shape{made, 480, 848}));
    EXPECT_TRUE(contains_all(warnings.text, {"--height 495", "--width 854", fmt::format("--num_frames {}", asked)}));
  }
}

}  // namespace
}  // namespace upslope::test

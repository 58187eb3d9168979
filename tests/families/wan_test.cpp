#include "support/stored_jobs.h"

namespace upslope::test {
namespace {

TEST_P(WholeJob, WanEqualsDiffusers) { expect_stored_results("wan-odd"); }
MARK(long_tier.on("npu"));
TEST_P(WholeJob, WanFromAnImageEqualsDiffusers) { expect_stored_results("wan-i2v-odd"); }
TEST_P(WholeJob, WanWithTwoTransformersEqualsDiffusers) { expect_stored_results("wan-a14b-odd"); }
TEST_P(WholeJob, WanFromTextOrAnImageEqualsDiffusers) { expect_stored_results("wan-ti2v-odd"); }
MARK(long_tier);
TEST_P(WholeJob, WanFromAClipEqualsDiffusers) { expect_stored_results("wan-odd-editing"); }

MARK(long_tier);
TEST_P(WholeJob, WanStartsFromAClipInLittleMemory) { expect_the_same_in_little_memory("wan-odd-editing", "unipc"); }
TEST_P(JobOnRanks, WanStartsFromAClip) { expect_the_same_in_every_mode("wan-odd-editing", {"unipc"}); }

// diffusers has no such pipeline, but at full strength nothing is left of the clip.
MARK(long_tier);
TEST(WanFromAClipAndAnImage, IsImageToVideoAtFullStrengthOnly) {
  const auto latents_with = [](const std::string& changes) {
    const StoredJob job = StoredJob::named("wan-ti2v-odd", "image", changes);
    return run_job(job.model, {&open_device("cpu"), DType::f32}, job.plan).values;
  };
  const Exact plain = latents_with("{}");
  EXPECT_LE(relative_error(latents_with(R"({"video": "inputs/clip.webp", "strength": 1})"), plain), 1e-4);
  EXPECT_GT(relative_error(latents_with(R"({"video": "inputs/clip.webp", "strength": 0.5})"), plain), 1e-2);
}

}  // namespace
}  // namespace upslope::test

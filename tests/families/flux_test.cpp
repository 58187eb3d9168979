#include "support/stored_jobs.h"

namespace upslope::test {
namespace {

TEST_P(WholeJob, FluxDevEqualsDiffusers) { expect_stored_results("flux-odd"); }
TEST_P(WholeJob, FluxSchnellEqualsDiffusers) { expect_stored_results("flux-schnell-odd"); }
MARK(long_tier.on("npu"), long_tier.on("fp16"));
TEST_P(WholeJob, FluxFromAPictureEqualsDiffusers) { expect_stored_results("flux-odd-editing"); }

MARK(long_tier);
TEST_P(WholeJob, FluxInpaintsInLittleMemory) { expect_the_same_in_little_memory("flux-odd-editing", "inpainting"); }
TEST_P(JobOnRanks, FluxInpaints) { expect_the_same_in_every_mode("flux-odd-editing", {"inpainting"}); }

}  // namespace
}  // namespace upslope::test

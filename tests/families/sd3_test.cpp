#include "support/stored_jobs.h"

namespace upslope::test {
namespace {

TEST_P(WholeJob, Sd3EqualsDiffusers) { expect_stored_results("sd3-odd"); }
TEST_P(WholeJob, Sd35EqualsDiffusers) { expect_stored_results("sd35-odd"); }
MARK(long_tier);
TEST_P(WholeJob, Sd3FromAPictureEqualsDiffusers) { expect_stored_results("sd35-odd-editing"); }

}  // namespace
}  // namespace upslope::test

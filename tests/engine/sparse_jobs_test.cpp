// Sparse attention's safeguards, in whole jobs.

#include <set>

#include "support/stored_jobs.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/elementwise.h"
#include "upslope/sampling/pipeline.h"

namespace upslope::test {
namespace {

Placement on_the_cpu() { return {&open_device("cpu"), DType::f32}; }

TEST(TileOrder, MakesBlocksCompactAndCanBeUndone) {
  const LatentSpec spec{"video", {1, 1, 21, 30, 52}, 1, 0};
  const Tensor indices = arange(0, 32760, open_device("cpu")).reshape({1, 32760, 1});
  const Exact order = values_of(spec.in_token_order(indices));
  EXPECT_EQ(values_of(spec.in_row_major_order(spec.in_token_order(indices))), values_of(indices));
  for (size_t first = 0; first + 128 <= order.size(); first += 128) {
    std::array<std::set<int>, 3> covered;
    for (const double index : std::span(order).subspan(first, 128)) {
      const auto token = static_cast<int>(index);
      covered[0].insert(token / (30 * 52));
      covered[1].insert(token / 52 % 30);
      covered[2].insert(token % 52);
    }
    for (const std::set<int>& axis : covered) ASSERT_LT(*axis.rbegin() - *axis.begin(), 12) << first;
  }
}

TEST(TileOrder, ChangesNoDenseResult) {
  for (const auto& [results, name] : std::vector<std::array<std::string, 2>>{{"wan-i2v-odd", "frames_5"},
                                                                             {"wan-ti2v-odd", "image"},
                                                                             {"wan-vace-odd", "everything"},
                                                                             {"wan-vace-odd", "short_clip"}}) {
    StoredJob job = StoredJob::named(results, name);
    job.plan.settings.shortcuts = {.attention_share = 0.3, .dense_ratio = 1};
    ASSERT_TRUE(job.model->latents(job.plan.settings)[0].first_tiled_frame);
    EXPECT_TRUE(Stored(results).matches(name + ".latents", run_job(job.model, on_the_cpu(), job.plan).values,
                                        DType::f32, 1e-3));
  }
}

/// Draws each of self-attention's calls on the CPU as d for dense, or s for sparse.
struct SelfAttentionCalls final : Observer {
  void begin(const Call& call, Device& device) override {
    if (&device != on_the_cpu().device) return;
    if (call.name == op::SparseAttention::name) drawn += 's';
    if (call.name == op::Attention::name && call.inputs[0].size(1) == 96 && call.inputs[1].size(1) == 96) drawn += 'd';
  }
  std::string drawn;
};

TEST(SparseJobs, KeepTheFirstFifthAndTheFirstBlockDense) {
  const auto model = stored_model("wan-shapes");
  const SelfAttentionCalls calls;
  run_job(model, on_the_cpu(), small_plan(*model, R"({"height": 64, "width": 128, "num_frames": 9, "guidance_scale": 1,
      "num_inference_steps": 6, "attention_share": 0.5})"));
  EXPECT_EQ(calls.drawn, "dddddddddsssdsssdsssdsss");
}

}  // namespace
}  // namespace upslope::test

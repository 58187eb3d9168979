// Every kind of parallelism must give a single rank's result. Each test is one launch, whose first ranks run many
// meshes.

#include "support/jobs.h"
#include "support/ranks.h"
#include "upslope/core/shape_device.h"
#include "upslope/planning/cost_model.h"

namespace upslope::test {
namespace {

MARK_FILE(distributed);

constexpr double exact_bound = 1e-4;

struct Case {
  std::string model;
  ParallelConfig parallel;
  std::string settings = "{}";
  bool decodes = false;
  ParallelConfig like{};  // The configuration whose result this one must match.
};

/// Returns the outcome on rank 0, and nothing on the other ranks.
std::optional<Outcome> outcome_under(const ParallelConfig& parallel, const Case& job, Communicator& world,
                                     Placement placement) {
  const bool takes_part = world.rank() < parallel.ranks();
  const auto group = world.split(takes_part ? 0 : 1);
  if (!takes_part) return std::nullopt;
  const auto model = small_model(job.model);
  Job::Plan plan = small_plan(*model, job.settings);
  plan.outputs_latents = !job.decodes;
  Outcome outcome = run_job(model, placement, plan, Mesh(parallel, *group));
  return world.rank() == 0 ? std::optional(std::move(outcome)) : std::nullopt;
}

class ParallelModes : public testing::TestWithParam<std::string> {
 protected:
  using Check = std::function<void(const Case&, const Outcome& shared, const Outcome& like)>;

  static void expect_equal_results(const std::vector<Case>& cases, const Check& check = nullptr,
                                   double bound = exact_bound) {
    int ranks = 1;
    for (const Case& job : cases) ranks = std::max(ranks, job.parallel.ranks());
    on_ranks({.ranks = ranks, .platform = GetParam()}, [&](Communicator& world, Device& device) {
      for (const Case& job : cases) {
        SCOPED_TRACE(fmt::format("{} {} {}", job.model, job.parallel.flags(), job.settings));
        const auto shared = outcome_under(job.parallel, job, world, {&device, DType::f32});
        const auto like = outcome_under(job.like, job, world, {&device, DType::f32});
        if (!shared || !like) continue;
        EXPECT_LE(relative_error(shared->values, like->values), bound);
        if (check) check(job, *shared, *like);
      }
    });
  }

  static void expect_predicted_bytes(const Case& job, const Outcome& shared, const Outcome& /*like*/) {
    const auto model = small_model(job.model);
    const Job::Plan plan = small_plan(*model, job.settings);
    const Workload work = Workload::of(model, plan.settings, plan.inputs, DType::f32);
    ParallelConfig whole = job.parallel;
    whole.pipeline_patches = 1;
    const auto bytes_under = [&](const ParallelConfig& parallel) {
      return Cost::of(work, Hardware::named("cpu"), parallel).step_bytes_sent;
    };
    const int64_t warmups = job.parallel.warmup_steps;
    const double bytes = (static_cast<double>(warmups) * bytes_under(whole)) +
                         (static_cast<double>(work.steps - warmups) * bytes_under(job.parallel));
    EXPECT_NEAR(shared.report.step_bytes_sent, bytes * static_cast<double>(work.prompts), 0.5);
  }
};
MARK_SUITE(ParallelModes, unsanitized.on("npu"));
INSTANTIATE_TEST_SUITE_P(, ParallelModes, testing::ValuesIn(platform_names()),
                         [](const auto& test) { return test.param; });

MARK(long_tier.on("npu"), unsanitized);
TEST_P(ParallelModes, EachModeOfEachModel) {
  std::vector<Case> cases;
  for (const char* model : {"wan-i2v-odd", "flux-odd", "sd35-odd"}) {
    for (const ParallelConfig& parallel :
         {ParallelConfig{.tensor = 2}, {.ulysses = 2}, {.ring = 3}, {.pipeline = 2}, {.cfg = 2}}) {
      cases.push_back({model, parallel, R"({"num_inference_steps": 2})"});
    }
  }
  expect_equal_results(cases, expect_predicted_bytes);
}

MARK(long_tier.on("npu"), unsanitized);
TEST_P(ParallelModes, Products) {
  expect_equal_results(
      {{"wan-odd", {.tensor = 2, .ulysses = 2, .cfg = 2}, R"({"num_frames": 5})"},
       {"wan-ti2v-odd", {.ulysses = 2, .ring = 2, .pipeline = 2}, R"({"num_frames": 9, "height": 64})"},
       {"flux-odd", {.tensor = 2, .ring = 2, .pipeline = 2}},
       {"sd35-odd", {.ulysses = 2, .ring = 3}},
       {"sd3-odd", {.tensor = 2, .cfg = 2, .data = 2}, R"({"prompt": ["a", "b", "c"]})"}},
      expect_predicted_bytes);
}

MARK(long_tier, unsanitized);
TEST_P(ParallelModes, NothingHasToDivide) {
  const std::string one_token = R"({"height": 16, "width": 16, "num_inference_steps": 2})";
  const std::string nine_tokens = R"({"height": 48, "width": 48, "num_inference_steps": 1, "guidance_scale": 1})";
  expect_equal_results({{"twelve-heads", {.ulysses = 8}, nine_tokens},
                        {"twelve-heads", {.ulysses = 5}, nine_tokens},
                        {"twelve-heads", {.tensor = 8}, nine_tokens},
                        {"twelve-heads", {.tensor = 5}, nine_tokens},
                        {"wan-odd", {.ulysses = 2}, nine_tokens},
                        {"wan-odd", {.ring = 2}, nine_tokens},
                        {"wan-odd", {.ulysses = 4}, one_token},
                        {"wan-odd", {.ring = 4}, one_token},
                        {"wan-odd", {.tensor = 4}, one_token},
                        {"flux-odd", {.tensor = 4}, one_token},
                        {"sd3-odd", {.pipeline = 4}, one_token},
                        {"wan-odd", {.data = 4}, R"({"prompt": ["a", "b", "c", "d", "e"], "num_inference_steps": 1})"},
                        {"wan-odd", {.data = 2}, one_token}},
                       expect_predicted_bytes);
}

MARK(slow_tier.on("npu"));
TEST_P(ParallelModes, AllRanksShareTheDecoding) {
  const std::string tall =
      R"({"height": 320, "width": 16, "num_inference_steps": 1, "guidance_scale": 1, "num_frames": 5})";
  expect_equal_results(
      {{"wan-odd", {.ulysses = 3}, tall, true},
       {"wan-ti2v-odd", {.data = 2}, R"({"height": 576, "width": 32, "num_inference_steps": 1})", true},
       {"sd3-odd", {.data = 3}, R"({"height": 16, "prompt": ["a", "b"], "num_inference_steps": 1})", true},
       {"flux-odd", {.data = 3}, R"({"height": 320, "width": 16, "num_inference_steps": 1})", true},
       {"wan-odd", {.data = 3}, R"({"height": 16, "width": 16, "num_inference_steps": 1})", true}});
}

// plain_loop_test.cpp checks the single-rank schedule of pipeline patches against a plain reference loop.
MARK(long_tier.on("npu"));
TEST_P(ParallelModes, PipeFusion) {
  expect_equal_results(
      {{"flux-odd", {.pipeline = 3, .pipeline_patches = 3, .warmup_steps = 3}},
       {"flux-odd", {.pipeline = 3, .pipeline_patches = 3}, "{}", false, {.pipeline_patches = 3}},
       {"sd35-odd",
        {.pipeline = 2, .cfg = 2, .pipeline_patches = 5, .warmup_steps = 2},
        "{}",
        false,
        {.pipeline_patches = 5, .warmup_steps = 2}},
       {"wan-odd", {.tensor = 2, .pipeline = 2, .pipeline_patches = 2}, "{}", false, {.pipeline_patches = 2}},
       {"wan-odd",
        {.ring = 2, .pipeline = 2, .pipeline_patches = 2},
        "{}",
        false,
        {.ulysses = 2, .pipeline_patches = 2}}},
      expect_predicted_bytes);
}

TEST_P(ParallelModes, SparseAttentionSeesTheSameTiles) {
  const std::string settings = R"({"num_frames": 9, "height": 64, "num_inference_steps": 2, "attention_share": 0.6})";
  expect_equal_results({{"wan-odd", {.ulysses = 2}, settings}});
}

MARK(long_tier);
TEST_P(ParallelModes, TwoTransformersAndFreshNoise) {
  const std::string settings = R"({"num_inference_steps": 5, "sampler": "lcm"})";
  expect_equal_results(
      {{"wan-a14b-odd", {.ulysses = 2, .cfg = 2}, settings},
       {"wan-a14b-odd", {.pipeline = 2, .pipeline_patches = 2}, settings, false, {.pipeline_patches = 2}}});
}

TEST(ParallelModesAtRealSize, EachOfFourRanksHoldsItsShareOfTheWeights) {
  ShapeDevice shapes(false);
  Listener nobody;
  for (const char* name : {"wan-1.3b", "flux-dev", "sd3-medium"}) {
    const auto bytes_on = [&](const Mesh& mesh) {
      Pipeline pipeline(open_random_model(name, {.is_blank = true}), {&shapes, DType::bf16}, nobody, {}, mesh);
      pipeline.transformer(0);
      return shapes.pool().statistics().in_use;
    };
    const size_t all = bytes_on(Mesh());
    const size_t beside_the_blocks = bytes_on(Mesh({.pipeline = 100}, 98));
    for (const ParallelConfig& parallel : {ParallelConfig{.tensor = 4}, {.pipeline = 4}}) {
      for (int rank = 0; rank < 4; ++rank) {
        EXPECT_LE(100 * (bytes_on(Mesh(parallel, rank)) - beside_the_blocks), 35 * (all - beside_the_blocks))
            << name << " " << parallel.flags() << " on rank " << rank;
      }
    }
  }
}

// Ranks round differently, so the bound is the error of 8 bits against the exact result. small-flux has one head, which
// leaves a rank with none.
MARK(needs_int8.on("npu"));
TEST_P(ParallelModes, StayCloseInEightBits) {
  const bool has_fp8 = GetParam() == "cuda";
  const std::string settings = fmt::format(
      R"({{"quantize": "{}", "attention_bits": 16, "num_inference_steps": 2, "guidance_scale": 1, "true_cfg_scale": 1}})",
      has_fp8 ? "fp8" : "int8");
  std::vector<Case> cases;
  for (const char* model : {"small-wan", "small-flux"}) {
    for (const ParallelConfig& parallel :
         {ParallelConfig{.tensor = 2}, {.ulysses = 2}, {.ring = 2, .pipeline_patches = 2}}) {
      cases.push_back({model, parallel, settings, false, {.pipeline_patches = parallel.pipeline_patches}});
    }
  }
  expect_equal_results(cases, nullptr, has_fp8 ? 0.06 : 0.02);
}

MARK(long_tier, slow_tier.on("npu"));
TEST_P(ParallelModes, AllRanksSkipTheSameSteps) {
  std::vector<Case> cases;
  for (const char* cache :
       {R"("use_fbcache": true, "cache_threshold": 0.5)", R"("use_teacache": true, "cache_threshold": 1.5)",
        R"("computed_share": 0.5, "cache_order": 1, "negative_every": 2)",
        R"("use_magcache": true, "mag_ratios": [1, 1], "negative_mag_ratios": [1, 1.1])"}) {
    const std::string settings = fmt::format(R"({{"num_inference_steps": 6, {}}})", cache);
    for (const ParallelConfig& parallel :
         {ParallelConfig{.tensor = 2, .ulysses = 2}, {.ring = 2, .cfg = 2}, {.pipeline = 2, .data = 2}}) {
      cases.push_back({"flux-schnell-odd", parallel, settings});
    }
    cases.push_back(
        {"wan-odd", {.pipeline = 2, .cfg = 2, .pipeline_patches = 2}, settings, false, {.pipeline_patches = 2}});
  }
  expect_equal_results(cases, [](const Case& job, const Outcome& /*shared*/, const Outcome& alone) {
    EXPECT_LT(alone.report.passes, 2 * (1 + (5 * job.like.pipeline_patches))) << "nothing was skipped";
  });
}

}  // namespace
}  // namespace upslope::test

#include "support/jobs.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/ops/offers.h"
#include "upslope/ops/quantized.h"
#include "upslope/planning/presets.h"
#include "upslope/planning/workload.h"
#include "upslope/sampling/magcache.h"
#include "upslope/sampling/step_cache.h"

namespace upslope::test {
namespace {

/// Expects a preset to skip no step of the first fifth, no more than `most` in a row, and none of a few.
void expect_cautious_skips(const Model& model, const Settings& settings, int64_t most) {
  const Shortcuts& s = settings.shortcuts;
  const int64_t steps = settings.num_inference_steps;
  const std::vector<bool> magcache = magcache_schedule(model, settings, conditional);
  int64_t in_a_row = 0;
  for (int64_t step = 0; step < steps; ++step) {
    const bool computes =
        s.use_magcache ? magcache[step] : is_scheduled(step, steps, s.computed_share, s.retention_ratio.value_or(0));
    in_a_row = computes ? 0 : in_a_row + 1;
    EXPECT_LE(in_a_row, step < steps / 5 ? 0 : most) << model.name() << ", step " << step << " of " << steps;
  }
  EXPECT_GE(computed_steps(model, settings), std::min<int64_t>(steps, 8));
}

/// Counts the separate ops that only quantise activations, on one device or on any.
struct QuantizingPasses final : Observer {
  explicit QuantizingPasses(const Device* on) : watched(on) {}
  void begin(const Call& call, Device& device) override {
    if (watched != nullptr && watched != &device) return;
    if (call.name == op::Quantize::name && call.inputs[0].rank() > 2) ++plain;
    if (call.name == op::QuantizeAbove::name) ++after_attention;
  }
  const Device* watched;
  int plain = 0;
  int after_attention = 0;
};

using Lossy = DeviceTest;
UPSLOPE_ON_EVERY_DEVICE(Lossy, false);

TEST_P(Lossy, PresetsKeepToTheirBudgets) {
  // Only the first has a MagCache table.
  for (const auto& [name, fast_skips, fastest_skips] :
       {std::tuple("wan-1.3b", 2, 4), std::tuple("wan-vace-14b", 1, 2)}) {
    const auto model = open_random_model(name, {.is_blank = true});
    Settings settings = model->defaults();
    Shortcuts& s = settings.shortcuts;
    for (int64_t& steps = settings.num_inference_steps = 1; steps <= 120; ++steps) {
      s = shortcuts_of(Preset::fast, *model, settings, placement(), {});
      expect_cautious_skips(*model, settings, fast_skips);
      EXPECT_EQ(s.attention_share, 1);
      EXPECT_TRUE(s.attention_bits == 16 || s.exact_attention_steps > 0);
      s = shortcuts_of(Preset::fastest, *model, settings, placement(), {});
      expect_cautious_skips(*model, settings, fastest_skips);
      EXPECT_GE(s.attention_share, 0.3);
      EXPECT_EQ(shortcuts_of(Preset::exact, *model, settings, placement(), {}), Shortcuts());
    }
  }
}

MARK(needs_int8);
TEST_P(Lossy, EightBitProductsStayCloseAndHalveTheWeights) {
  const auto model = small_model("twelve-heads");
  Job::Plan plan = small_plan(*model);
  const Outcome exact = run_job(model, placement(), plan);
  for (const DType type : {DType::i8, DType::fp8}) {
    if (!can_quantize(placement(), type)) continue;
    plan.settings.shortcuts.quantize = type;
    const Outcome rough = run_job(model, placement(), plan);
    const double error = relative_error(rough.values, exact.values);
    EXPECT_GT(error, 1e-5);
    // The bound is a few times the rounding error of one product's factors.
    EXPECT_LT(error, type == DType::i8 ? 0.02 : 0.06);
    EXPECT_LT(10 * rough.report.parameter_bytes, 7 * exact.report.parameter_bytes);
  }
}

MARK(needs_int8);
TEST_P(Lossy, EveryFamilyStaysCloseInEightBits) {
  for (const DType type : {DType::i8, DType::fp8}) {
    if (!can_quantize(placement(), type)) continue;
    for (const char* name : {"small-wan", "small-flux", "small-sd3"}) {
      const auto model = open_random_model(name);
      Job::Plan plan = small_plan(*model, R"({"guidance_scale": 1, "true_cfg_scale": 1, "num_inference_steps": 1})");
      const Outcome exact = run_job(model, placement(), plan);
      plan.settings.shortcuts.quantize = type;
      const double error = relative_error(run_job(model, placement(), plan).values, exact.values);
      EXPECT_GT(error, 1e-5) << name;
      EXPECT_LT(error, type == DType::i8 ? 0.02 : 0.06) << name;
    }
  }
}

MARK(needs_8_bit_attention);
TEST_P(Lossy, ACardWithItsOwnAttentionQuantisesAsItGoes) {
  std::vector names{"small-flux", "small-sd3"};
  // Wan's cross-attention stays in 16 bits, which most cards leave to a library.
  if (offers(device(), op::OffersLossyAttention{dtype(), 128, false, 1, {}})) names.push_back("small-wan");
  for (const char* name : names) {
    const auto model = open_random_model(name);
    const Job::Plan plan = small_plan(*model, R"({"quantize": "fp8", "attention_bits": 8})");
    QuantizingPasses passes(&device());
    run_job(model, placement(), plan);
    EXPECT_EQ(passes.after_attention, 0) << name;
  }
}

TEST(Fp8, NeedsNoPassAfterAnActivation) {
  for (const char* name : {"wan-1.3b", "flux-schnell", "sd3-medium"}) {
    const auto model = open_random_model(name, {.layers = 2, .is_blank = true});
    Settings settings = model->defaults();
    for (const DType type : {DType::i8, DType::fp8}) {
      settings.shortcuts.quantize = type;
      QuantizingPasses passes(nullptr);
      Workload::of(model, settings, {}, DType::bf16);
      EXPECT_EQ(passes.plain > 0, type == DType::i8) << name;
    }
  }
}

TEST(Guidance, IsReusedBetweenTheNegativePasses) {
  const auto model = small_model("wan-odd");
  const auto outcome_of = [&](const char* changes) {
    return run_job(model, {&open_device("cpu"), DType::f32}, small_plan(*model, changes));
  };
  const Outcome exact = outcome_of(R"({"num_inference_steps": 9})");
  const Outcome reused = outcome_of(R"({"num_inference_steps": 9, "negative_every": 3})");
  const Outcome unguided = outcome_of(R"({"num_inference_steps": 9, "guidance_scale": 1})");
  EXPECT_EQ(exact.report.passes, 18);
  EXPECT_EQ(reused.report.passes, 12);
  EXPECT_LT(4 * relative_error(reused.values, exact.values), relative_error(unguided.values, exact.values));
}

}  // namespace
}  // namespace upslope::test

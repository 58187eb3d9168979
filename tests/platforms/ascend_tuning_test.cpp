// These tests check the emulator's kernel counts, and how `upslope tune` changes them. The weights are random.

#include <fstream>

#include "platforms/emulated_ascend.h"

namespace upslope::test {
namespace {

MARK_FILE(emulated);

class AscendCounts : public EmulatedAscend {
 protected:
  /// Returns the counts at the model's real size, with one layer unless the flags say otherwise.
  Json counts_of(const std::string& model, const std::string& stage, const Words& flags = {},
                 const Words& variables = {}) const {
    const Words bench{"bench", "--model",   model, "--stages",  stage, "--layers",
                      "1",     "--warmups", "0",   "--repeats", "1"};
    return json_of(bench + flags, variables + Words{"CANN_EMULATOR_DRY_RUN=1"})["stages"][stage]["emulated"];
  }

  static int64_t launches(const Json& counts, const char* kernel) {
    return counts["kernels"].value(kernel, Json::object()).value("launches", 0);
  }
};
MARK_SUITE(AscendCounts, unsanitized);

MARK(long_tier);
TEST_F(AscendCounts, AWanBlockIs27KernelsAndCopiesNothing) {
  const Json two = counts_of("wan-1.3b", "denoise", {"--layers", "2"});
  const Json one = counts_of("wan-1.3b", "denoise");
  EXPECT_EQ(two["launches"].get<int64_t>() - one["launches"].get<int64_t>(), 27);  // as docs/ascend.md says
  for (const char* kernel : {"AsStrided", "Slice", "Transpose", "BroadcastTo", "TensorMove"}) {
    EXPECT_EQ(launches(two, kernel), launches(one, kernel)) << kernel;
  }
}

MARK(long_tier);
TEST_F(AscendCounts, ConvRotAddsNoKernelToABlockOnCann91) {
  const auto counts_from = [&](const char* format, const char* layers, const Words& variables = {}) {
    return counts_of("z-image-turbo", "denoise", {"--quantize", "int8", "--weight_format", format, "--layers", layers},
                     Words{home("cann_emulator_9_1")} + variables);
  };
  const auto of_a_block = [&](const char* format) {
    return counts_from(format, "2")["launches"].get<int64_t>() - counts_from(format, "1")["launches"].get<int64_t>();
  };
  EXPECT_EQ(of_a_block("int8_convrot"), of_a_block("bf16"));
  EXPECT_EQ(launches(counts_from("int8_convrot", "1"), "DynamicQuant"), 0);
  EXPECT_EQ(launches(counts_from("int8_convrot", "1", {as_950}), "RotateQuant"), 0);
}

TEST_F(AscendCounts, AreNotShownAsTimes) {
  const auto outcome = run({"bench", "--device", "npu", "--model", "small-wan", "--stages", "denoise", "--width", "32",
                            "--height", "32", "--num_frames", "1"},
                           emulated());
  EXPECT_TRUE(contains_all(outcome.output, {"kernels, which move", "no times", "FlashAttentionScore"}));
  EXPECT_EQ(outcome.output.find("TFLOP"), std::string::npos);
}

TEST_F(AscendCounts, SparseAttentionGathersOnlyMeans) {
  const Json sparse = counts_of("wan-1.3b", "denoise", {"--attention_share", "0.3", "--dense_blocks", "0"});
  EXPECT_EQ(launches(sparse, "BlockSparseAttention"), 1);
  EXPECT_EQ(launches(sparse, "ViewCopy (AI CPU)"), 0);
  // Each of 128 blocks of queries gets 4 mean keys and values for each of 179 skipped blocks, which are read and
  // written.
  constexpr int64_t bytes_of_means = int64_t{128} * 179 * 4 * 1536 * 2 * 2 * 2;
  EXPECT_LT(sparse["kernels"]["Embedding"]["bytes"].get<int64_t>(), bytes_of_means * 11 / 10);
}

MARK(long_tier);
TEST_F(AscendCounts, ThePresetsAndAFlagChooseLaserAttentionButExactDoesNot) {
  const Words two_frames{"--num_frames", "9"};
  const auto lasers = [&](const Words& flags, const Words& variables) {
    return launches(counts_of("wan-1.3b", "denoise", two_frames + flags, variables), "LaserAttention");
  };
  const Words fast{"--preset", "fast", "--exact_attention_steps", "0", "--computed_share", "1"};
  EXPECT_EQ(lasers({}, {with_mindiesd()}), 0);
  EXPECT_EQ(lasers({"--attention_dtype", "fp16"}, {with_mindiesd()}), 1);
  EXPECT_EQ(lasers(fast, {with_mindiesd()}), 1);
  EXPECT_EQ(lasers(fast + Words{"--attention_dtype", "auto"}, {with_mindiesd()}), 0);
  EXPECT_EQ(lasers(fast, {with_mindiesd(), as_950}), 0);
  EXPECT_EQ(lasers(fast, {}), 0);
}

TEST_F(AscendCounts, AnImageDecodeTransposesNothingBetweenConvolutionsAndNorms) {
  const Json kernels = counts_of("flux-dev", "decode")["kernels"];
  // The remaining transposes surround the linear layers: the attention block and the two 1x1 shortcuts.
  EXPECT_EQ(kernels["Transpose"]["launches"], 17);
  EXPECT_LT(kernels["Transpose"]["bytes"].get<double>(), 3e9);
}

// The baseline, with one frame per convolution, plain group norms and no tuning, moves 1,930 GB and 123 GB.
MARK(long_tier);
TEST_F(AscendCounts, TunedDecodesMoveAThirdLess) {
  json_of({"tune", "--model", "small-wan", "small-flux"});
  EXPECT_LT(counts_of("wan-1.3b", "decode")["bytes"].get<double>(), 0.65 * 1930e9);
  EXPECT_LT(counts_of("flux-dev", "decode")["bytes"].get<double>(), 0.65 * 123e9);
}

class AscendTuning : public AscendCounts {
 protected:
  fs::path file() const { return cache_ / "upslope/tuning/Ascend910B3-cann-9.0.0-emulated.txt"; }

  void keep(const std::string& text) const {
    fs::create_directories(file().parent_path());
    std::ofstream(file()) << text;
  }
};

MARK(long_tier);
TEST_F(AscendTuning, AnUndocumentedPathIsTakenOnlyOnceItHasPassedOnItsKindOfKernel) {
  const Words small{"--width", "32", "--height", "32", "--num_frames", "5"};
  const auto transposes = [&](const Words& variables = {}) {
    return launches(counts_of("small-wan", "decode", small, variables), "Transpose");
  };
  const int64_t untuned = transposes();
  const Words older{home("cann_emulator_8")};
  const int64_t on_older = transposes(older);
  EXPECT_FALSE(json_of({"tune", "--model", "small-flux"})["paths"].contains("ndhwc_3d_convolution bf16"));
  keep("upslope-tuning 1\nndhwc_2d_convolution bf16 on\n");
  const int64_t for_pictures = transposes();
  EXPECT_EQ(json_of({"tune", "--model", "small-wan"})["paths"]["ndhwc_3d_convolution bf16"]["choice"], "on");
  EXPECT_LT(transposes(), for_pictures);
  EXPECT_LT(for_pictures, untuned);
  EXPECT_EQ(transposes(older), on_older);
}

TEST_F(AscendTuning, AWrongPathIsDroppedForGoodThoughItIsQuicker) {
  const Json paths = json_of({"tune", "--model", "small-flux"}, {"CANN_EMULATOR_WRONG=aclnnGroupNormSiluV2"})["paths"];
  EXPECT_EQ(paths["fused_group_norm bf16"]["choice"], "wrong");
  EXPECT_EQ(paths["nz_weights bf16"]["choice"], "off");  // This path is correct, but no faster.
  EXPECT_EQ(paths["fused_gelu int8"]["choice"], "on");
  json_of({"tune", "--model", "small-flux"});
  const Json counts = counts_of("small-flux", "decode", {"--width", "32", "--height", "32"});
  EXPECT_EQ(launches(counts, "GroupNormSiluV2"), 0);
  EXPECT_GT(launches(counts, "GroupNorm"), 0);
}

TEST_F(AscendTuning, APathThatIsDeclinedOrMisreadIsNotTaken) {
  const Json paths =
      json_of({"tune", "--model", "small-wan"}, {as_950, "CANN_EMULATOR_DECLINE=aclnnAddmmWeightNz"})["paths"];
  EXPECT_EQ(paths["nz_weights bf16"]["choice"], "wrong");
  EXPECT_EQ(paths["fused_bias fp8"]["choice"], "wrong");
  EXPECT_FALSE(paths.contains("ndhwc_3d_convolution bf16"));
}

MARK(long_tier, unsanitized);
TEST_F(AscendTuning, EveryPathAtOnceGivesTheSameModels) {
  keep(
      "upslope-tuning 1\nnz_weights bf16 on\nnz_weights int8 on\nndhwc_2d_convolution bf16 on\nndhwc_3d_convolution "
      "bf16 on\n");
  expect_to_pass("ModelComponents.*/npu_bf16:Lossy.E*/npu_bf16", {});
  EXPECT_EQ(json_of({"selftest", "--quick", "--model", "small-wan"})["passed"], true);
  const Words size{"--num_frames", "1"};
  EXPECT_GT(launches(counts_of("wan-1.3b", "denoise", size), "AddmmWeightNz"), 0);
  const Json counts = counts_of("wan-1.3b", "denoise", size + Words{"--quantize", "int8"});
  EXPECT_EQ(launches(counts, "QuantMatmulWeightNz"), 7);
  EXPECT_EQ(launches(counts, "FusedQuantMatmulWeightNz"), 1);
}

TEST_F(AscendTuning, RefusesWhatItCannotUse) {
  for (const char* text : {"", "upslope-tuning 2\n", "upslope-tuning 1\nnz_weights bf16 maybe\n"}) {
    keep(text);
    expect_refusal({}, {file().string(), "upslope tune"});
  }
  EXPECT_TRUE(contains_all(run({"tune", "--device", "cpu"}).errors, {"no paths"}));
  EXPECT_TRUE(contains_all(run({"tune", "--model", "wan"}).errors, {"--model wan is unknown"}));
}

}  // namespace
}  // namespace upslope::test

// Tests of behaviour specific to the npu platform, on the emulator. The op and model suites cover it separately.

#include <fmt/ranges.h>

#include <set>

#include "platforms/emulated_ascend.h"
#include "support/emulator_counts.h"
#include "support/models.h"
#include "upslope/core/environment.h"
#include "upslope/ops/elementwise.h"

namespace upslope::test {
namespace {

MARK_FILE(emulated);

TEST_F(EmulatedAscend, WhatIsMissingIsNamedWithItsRemedy) {
  expect_refusal({"ASCEND_HOME_PATH="}, {"--device npu", "set_env.sh"});
  expect_refusal({"ASCEND_HOME_PATH=" + here_.path().string()}, {"libascendcl.so", "set_env.sh"});
  expect_refusal({"CANN_EMULATOR_NO_DRIVER=1"}, {"failed with", "npu-smi info"});
  expect_refusal({"CANN_EMULATOR_NO_KERNELS=1"}, {"561003", "kernel (ops) package"});
}

TEST_F(EmulatedAscend, OnlyThe910B910CAnd950AreServed) {
  for (const std::string chip : {"Ascend310P3", "Ascend910A", "Ascend910B"}) {
    expect_refusal({"CANN_EMULATOR_SOC=" + chip}, {chip + " is not served"});
  }
  for (const std::string chip : {"Ascend910B4-1", "Ascend910_9391", "Ascend950PR_9599"}) {
    EXPECT_TRUE(contains_all(run({"devices"}, {home(), "CANN_EMULATOR_SOC=" + chip}).output, {"npu:15", chip}));
  }
}

TEST_F(EmulatedAscend, AFullCardSaysSoInCannsWords) {
  const auto outcome = run(quick({"--prompt", "x", "--device", "npu", "--output", "a.png"}),
                           {home(), "CANN_EMULATOR_MEMORY_MB=2", "UPSLOPE_NO_MEMORY_CACHE=0"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"out of device memory (aclrtMalloc: ", "stop other programs"}));
}

TEST_F(EmulatedAscend, AnOlderCannComposesWhatItLacks) {
  EXPECT_EQ(run({"devices"}, {home()}).output.find("composed"), std::string::npos);
  EXPECT_TRUE(contains_all(run({"devices"}, {home("cann_emulator_8")}).output, {"composed", "qk_norm_rotate"}));
  for (const char* device : {"npu:3", "cpu"}) {
    const Words flags{"--prompt", "x",    "--device", device,
                      "--dtype",  "fp32", "--output", std::string(device) + ".safetensors"};
    const auto outcome = run(quick(flags), {home("cann_emulator_8")});
    ASSERT_EQ(outcome.status, 0) << outcome.errors;
  }
  EXPECT_LT(relative_error(tensor_in("npu:3.safetensors", "video"), tensor_in("cpu.safetensors", "video")), 1e-4);
}

TEST_F(EmulatedAscend, CannIsShutDownHoweverTheProgramEnds) {
  const Words job = quick({"--prompt", "x", "--device", "npu", "--output", "a.png"});
  for (const Words& arguments :
       {Words{"devices"}, job, job + Words{"--height", "3"}, job + Words{"--ulysses_degree", "2"}}) {
    const auto outcome = run(arguments, emulated());
    EXPECT_EQ(outcome.status, arguments.back() == "3" ? 2 : 0) << outcome.errors;
    EXPECT_EQ(outcome.errors.find("aclFinalize"), std::string::npos) << arguments.back();
  }
}

TEST_F(EmulatedAscend, AnOperatorThatDeclinesIsDoneWithoutAndNamed) {
  const auto generate = [&](const std::string& name, const std::string& declining) {
    const auto outcome = run(quick({"--prompt", "x", "--device", "npu", "--dtype", "fp32", "--output", name}),
                             emulated({"CANN_EMULATOR_DECLINE=" + declining}));
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    return outcome.errors;
  };
  EXPECT_EQ(generate("fused.safetensors", "").find("plainer"), std::string::npos);
  EXPECT_TRUE(contains_all(
      generate("plain.safetensors", "aclnnFlashAttentionScore,aclnnRotaryPositionEmbedding,aclnnAddmm"),
      {"warning: plainer kernels", "aclnnFlashAttentionScoreGet", "aclnnRotaryPositionEmbeddingGet", "aclnnAddmmGet"}));
  EXPECT_LT(relative_error(tensor_in("plain.safetensors", "video"), tensor_in("fused.safetensors", "video")), 1e-4);
}

MARK(long_tier);
TEST_F(EmulatedAscend, AttentionFallsBackToTheInferenceOperator) {
  const std::string declining = "CANN_EMULATOR_DECLINE=aclnnFlashAttentionScore";
  expect_to_pass("Attention.*/npu_bf16", {declining});
  const Json counts =
      json_of({"bench", "--model", "wan-1.3b", "--layers", "1", "--num_frames", "1", "--stages", "denoise"},
              {declining, "CANN_EMULATOR_DRY_RUN=1"});
  EXPECT_EQ(counts["stages"]["denoise"]["emulated"]["kernels"]["FusedInferAttentionScoreV2"]["launches"], 2);
}

// The first builds of CANN 9.0 have the operator, but not for the 950.
TEST_F(EmulatedAscend, SparseAttentionGathersItsBlocksWhereTheOperatorDeclines) {
  expect_to_pass("LossyAttention.IsExactOverTheKeptBlocksAndTheMeans/npu_bf16",
                 {as_950, "CANN_EMULATOR_DECLINE=aclnnBlockSparseAttention"});
}

MARK(long_tier);
TEST_F(EmulatedAscend, MindiesdGivesAttentionInFp16) {
  expect_to_pass("LossyAttention.InFp16StaysClose/npu_bf16", {with_mindiesd()});
}

MARK(long_tier);
TEST_F(EmulatedAscend, The950HasProductsInFp8) {
  expect_to_pass(
      "Quantize.*/npu_bf16:Lossy.E*/npu_bf16:LossyAttention.InFp8KeepsZeros/npu_bf16:LoraSwaps.Fp8*/npu_bf16",
      {as_950});
}

TEST_F(EmulatedAscend, Cann91RotatesAsItQuantisesOrDoesWithout) {
  const std::string tests = "Quantize.*Rotation/npu_bf16";
  expect_to_pass(tests, {home("cann_emulator_9_1")});
  expect_to_pass(tests, {home("cann_emulator_9_1"), "CANN_EMULATOR_DECLINE=aclnnRotateQuant"});
}

TEST_F(EmulatedAscend, ThePlannerKnowsBothKindsOf950) {
  const auto seconds_on = [&](const std::string& hardware) {
    const auto outcome = run({"plan", "--model", "wan-1.3b", "--num_devices", "1", "--hardware", hardware, "--json"});
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    return Json::parse(outcome.output)["splits"][0]["seconds"].get<double>();
  };
  EXPECT_LT(seconds_on("950dt"), seconds_on("950pr"));  // they differ in their memory alone
}

class EmulatedAscendRanks : public EmulatedAscend {
 protected:
  Subprocess::Outcome denoise(const Words& flags, const Words& variables) const {
    const Words job{"generate", "--model", model_folder("wan-shapes"), "--prompt", "a red ball", "--device", "npu"};
    const Words size{"--width", "32", "--height", "32", "--num_frames", "1", "--num_inference_steps", "2"};
    const Words output{"--output_type", "latent", "--output", "a.safetensors", "--json"};
    return run(job + size + output + flags, emulated(variables));
  }

  const Words two_ranks_{"--tensor_parallel_degree", "2"};
  static constexpr const char* switched_off = "UPSLOPE_ASCEND_NO_FUSED_ALL_REDUCE=1";
};

MARK_SUITE(EmulatedAscendRanks, long_tier);

TEST_F(EmulatedAscendRanks, FusesTheAllReduceOnlyWhereTheOperatorIsSupported) {
  const std::string faulting = "CANN_EMULATOR_FAULT=aclnnMatmulAllReduce";
  EXPECT_TRUE(contains_all(denoise(two_ranks_, {faulting}).errors, {"aclnnMatmulAllReduce", "507015"}));
  for (const std::string& unsupported :
       Words{switched_off, home("cann_emulator_8"), "CANN_EMULATOR_MESH_SIZE=1", "CANN_EMULATOR_SOC=Ascend910_9391"}) {
    const auto outcome = denoise(two_ranks_, {faulting, unsupported});
    EXPECT_EQ(outcome.status, 0) << unsupported << outcome.errors;
    EXPECT_EQ(outcome.errors.find("plainer"), std::string::npos) << unsupported;
  }
}

TEST_F(EmulatedAscendRanks, IsAsExactFusedAndWhereAnyRankDeclines) {
  const auto latents = [&](const Words& flags, const Words& variables) {
    const auto outcome = denoise(flags, variables);
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    EXPECT_EQ(outcome.errors.find("aclFinalize"), std::string::npos) << outcome.errors;
    return std::pair(tensor_in("a.safetensors", "latents"), Json::parse(outcome.output)["denoising_bytes_sent"]);
  };
  const Exact exact = latents({"--dtype", "fp32"}, {}).first;
  const auto [plain, plain_bytes] = latents(two_ranks_, {switched_off});
  for (const std::string declining : {"", "aclnnMatmulAllReduce", "aclnnMatmulAllReduce@1"}) {
    const auto [found, bytes] = latents(two_ranks_, {"CANN_EMULATOR_DECLINE=" + declining});
    EXPECT_LT(relative_error(found, exact), 1.5 * relative_error(plain, exact)) << declining;
    EXPECT_EQ(bytes, plain_bytes);
  }
}

TEST_F(EmulatedAscend, AReportHoldsWhatAMaintainerNeedsAndNoPath) {
  json_of({"tune", "--model", "small-wan"});
  const auto outcome =
      run({"selftest", "--device", "npu", "--quick", "--model", "small-sd3", "--report", "report.json"},
          emulated({"CANN_EMULATOR_DECLINE=aclnnGroupNormSiluV2"}));
  ASSERT_EQ(outcome.status, 0) << outcome.errors;
  const Json report = read_json_object(here_ / "report.json");
  EXPECT_EQ(report["format"], 1);
  EXPECT_EQ(report["hardware"], "Ascend910B3");
  EXPECT_EQ(report["versions"]["cann"], "9.0.0-emulated");
  EXPECT_EQ(report["emulated"], true);
  EXPECT_EQ(report["tuned"]["ndhwc_2d_convolution bf16"], "on");
  ASSERT_EQ(report["declined"].size(), 1);
  EXPECT_TRUE(contains_all(report["declined"][0].dump(), {"aclnnGroupNormSiluV2"}));
  EXPECT_GT(report["calls"].at(0)["seconds"], 0);
  EXPECT_EQ(report.dump().find('/'), std::string::npos);
  EXPECT_EQ(run({"selftest", "--device", "npu", "--report", "no/folder.json"}, emulated()).status, 2);
}

struct System {
  std::string chip;
  std::string layout;
};

class EverySystem : public EmulatedAscend, public testing::WithParamInterface<System> {};
MARK_SUITE(EverySystem, long_tier, unsanitized);

// The references are diffusers' results, as for the CPU.
TEST_P(EverySystem, RunsEveryModel) {
  expect_to_pass(
      "ModelComponents.*/npu_bf16:WholeJob.*EqualsDiffusers/npu_bf16:Quantize.*/npu_bf16:LossyAttention.IsExact*/"
      "npu_bf16",
      {home(GetParam().layout), "CANN_EMULATOR_SOC=" + GetParam().chip});
}

TEST_P(EverySystem, PassesTheSelftestWithNothingDeclined) {
  const Json report =
      json_of({"selftest", "--quick"}, {home(GetParam().layout), "CANN_EMULATOR_SOC=" + GetParam().chip});
  EXPECT_EQ(report["declined"], Json::array());
}

INSTANTIATE_TEST_SUITE_P(
    , EverySystem,
    testing::Values(System{"Ascend910B3", "cann_emulator_8"}, System{"Ascend910_9391", "cann_emulator_8"},
                    System{"Ascend950PR_9599", "cann_emulator_8"}, System{"Ascend910B3", "cann_emulator"},
                    System{"Ascend910_9391", "cann_emulator"}, System{"Ascend950PR_9599", "cann_emulator"}),
    [](const auto& system) { return system.param.chip + (system.param.layout.ends_with('8') ? "_cann8" : "_cann9"); });

TEST_F(EmulatedAscend, AFaultIsTracedToItsOp) {
  const auto outcome = run(quick({"--prompt", "x", "--device", "npu", "--output", "a.png"}),
                           {home(), "CANN_EMULATOR_FAULT=aclnnLayerNorm", "UPSLOPE_SYNCHRONIZE=1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"error: norm_modulate: ", "507015"}));
}

MARK(long_tier, unsanitized);
TEST_F(EmulatedAscend, SelftestChecksEveryOp) {
  const auto outcome = run({"selftest", "--device", "npu", "--quick", "--json"}, {home()});
  ASSERT_EQ(outcome.status, 0) << outcome.errors;
  const Json report = Json::parse(outcome.output);
  std::set<std::string> ops;
  for (const Json& call : report["calls"]) ops.insert(call["op"].get<std::string>());
  EXPECT_EQ(
      fmt::format("{}", fmt::join(ops, " ")),
      "activate activate_backward adam_step add_product add_rms_norm attention attention_backward binary column_sum "
      "convolution copy dispatch_ffn_combine fill gated_add gather group_norm keep_blocks kept_attention layer_norm "
      "linear masked_attention masked_softmax matmul norm_backward norm_modulate pool_tokens qk_norm_rotate quantize "
      "quantized_linear reduce rms_modulate rms_norm rotate rotate_quantize skipped_blocks softmax_backward "
      "unary");
}

MARK(slow_tier, unsanitized);
TEST_F(EmulatedAscend, SelftestNamesABadKernelAndItsSwitch) {
  const Words selftest{"selftest", "--device", "npu", "--quick", "--model", "small-wan"};
  const Words broken{home(), "CANN_EMULATOR_WRONG=aclnnRotaryPositionEmbedding", "CANN_EMULATOR_EXACT_CONVOLUTION=1"};
  const auto outcome = run(selftest, broken);
  EXPECT_EQ(outcome.status, 1);
  const std::string remedy = "UPSLOPE_COMPOSE=qk_norm_rotate,rotate";
  EXPECT_TRUE(contains_all(outcome.errors, {remedy + " switches"}));
  EXPECT_EQ(run(selftest, broken + Words{remedy}).status, 0);
}

class EmulatedAscendRealShapes : public EmulatedAscend {
 protected:
  // One layer has every shape of a model, and random weights for all 40 would take 28 GB.
  void expect_to_pass_the_argument_rules(const std::string& model) const {
    const auto outcome = run(
        {"bench", "--device", "npu", "--model", model, "--layers", "1", "--warmups", "0", "--repeats", "1", "--width",
         "1280", "--height", model == "wan-ti2v-5b" ? "704" : "720", "--stages", "denoise", "decode", "--json"},
        {home(), "CANN_EMULATOR_DRY_RUN=1"});
    ASSERT_EQ(outcome.status, 0) << outcome.errors;
    const Json stages = Json::parse(outcome.output)["stages"];
    for (const auto& [stage, report] : stages.items()) {
      for (const Json& op : report["ops"]) {
        const bool has_too_wide_a_head = model == "wan-ti2v-5b" && stage == "decode" && op["op"] == "attention";
        EXPECT_EQ(op["composed"], has_too_wide_a_head) << model << " " << op["op"];
      }
    }
  }
};

MARK(long_tier, unsanitized);
TEST_F(EmulatedAscendRealShapes, OfWanPassTheArgumentRules) {
  for (const char* model : {"wan-1.3b", "wan-14b"}) expect_to_pass_the_argument_rules(model);
}

using SlowRealShapes = EmulatedAscendRealShapes;
MARK_SUITE(SlowRealShapes, heavy_tier);

TEST_F(SlowRealShapes, OfTheOtherModelsPassOnTheEmulator) {
  for (const char* model : {"wan-ti2v-5b", "flux-dev", "sd3-medium"}) expect_to_pass_the_argument_rules(model);
}

using AscendSteps = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, AscendSteps, testing::Values(Target{"npu", DType::bf16, false}),
                         testing::PrintToStringParamName());

// Like torch_npu, this test switches the thread's device directly and expects it to stay switched.
TEST_P(AscendSteps, LeaveTheThreadsDeviceAsTheyFoundIt) {
  if (count_devices("npu") < 2) GTEST_SKIP() << "this needs two devices";
  const Tensor x = random({8});
  const Exact before = values_of(x);
  for (const int32_t theirs : {1, 0, 1}) {
    ASSERT_EQ(from_cann<int(int32_t)>("aclrtSetDevice")(theirs), 0);
    EXPECT_EQ(values_of(x + x - x), before);
    int32_t current = -1;
    ASSERT_EQ(from_cann<int(int32_t*)>("aclrtGetDevice")(&current), 0);
    EXPECT_EQ(current, theirs);
  }
}

MARK(needs_memory_cache);
TEST_P(AscendSteps, NeitherAllocateNorWaitNorLeak) {
  const auto count = from_cann<int64_t(const char*)>("cann_emulator_count");
  if (count == nullptr) GTEST_SKIP() << "this needs the emulator";

  // Reads the counters as each block begins.
  struct Watcher final : Observer {
    void begin(const Call& call, Device& /*device*/) override {
      if (call.name != op::QkNormRotate::name) return;
      for (const char* what : {"mallocs", "synchronous_copies", "waits", "launches"})
        readings[what].push_back(count(what));
    }
    int64_t (*count)(const char*) = nullptr;
    std::map<std::string, std::vector<int64_t>> readings;
  };

  Listener nobody;
  const Settings settings{.prompt = {""}, .height = 32, .width = 48, .num_frames = 5, .num_inference_steps = 3};
  const auto model = stored_model("wan-shapes");
  Pipeline pipeline(model, placement(), nobody, plan_for_one_prompt(model, placement(), settings));
  const HostConditioning text = pipeline.encode_prompts(settings.prompt, {}, settings)[0];
  Watcher watcher;
  watcher.count = count;
  pipeline.denoise(settings, {text, text});

  constexpr size_t blocks_in_a_step = 8;
  const std::vector<int64_t>& waits = watcher.readings["waits"];
  ASSERT_EQ(waits.size(), 3 * blocks_in_a_step);
  // The host waits once per step.
  for (size_t i = 0; i < waits.size(); ++i) EXPECT_EQ(waits[i] - waits[0], i / blocks_in_a_step);
  EXPECT_EQ(watcher.readings["mallocs"].front(), count("mallocs"));
  EXPECT_EQ(count("synchronous_copies"), 0);
  EXPECT_EQ(watcher.readings["launches"][1] - watcher.readings["launches"][0], 27);  // as docs/ascend.md says
  EXPECT_EQ(count("live_descriptors"), 0);
}

}  // namespace
}  // namespace upslope::test

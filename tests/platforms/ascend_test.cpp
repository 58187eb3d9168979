// What is particular to the npu platform, on the emulator. The op and model suites run on it as on any other.

#include <dlfcn.h>
#include <fmt/ranges.h>

#include <set>

#include "cli/program.h"
#include "support/models.h"
#include "upslope/core/environment.h"
#include "upslope/io/json.h"

namespace upslope::test {
namespace {

class EmulatedAscend : public Program {
 protected:
  static std::string home(const std::string& layout = "cann_emulator") {
    return "ASCEND_HOME_PATH=" + (install_root() / layout).string();
  }

  void expect_refusal(const Words& variables, const Words& message) const {
    const auto outcome =
        run(quick({"--prompt", "x", "--device", "npu", "--output", "a.png"}), Words{home()} + variables);
    EXPECT_EQ(outcome.status, 2) << outcome.errors;
    EXPECT_TRUE(contains_all(outcome.errors, message));
    EXPECT_EQ(here_.names(), Words());
  }
};

TEST_F(EmulatedAscend, WhatIsMissingIsNamedWithItsRemedy) {
  expect_refusal({"ASCEND_HOME_PATH="}, {"--device npu", "set_env.sh"});
  expect_refusal({"ASCEND_HOME_PATH=" + here_.path().string()}, {"libascendcl.so", "set_env.sh"});
  expect_refusal({"CANN_EMULATOR_NO_DRIVER=1"}, {"failed with", "npu-smi info"});
  expect_refusal({"CANN_EMULATOR_NO_KERNELS=1"}, {"561003", "kernel (ops) package"});
}

TEST_F(EmulatedAscend, OnlyThe910BAnd910CAreServed) {
  for (const std::string chip : {"Ascend310P3", "Ascend910A", "Ascend910B"}) {
    expect_refusal({"CANN_EMULATOR_SOC=" + chip}, {chip + " is not served"});
  }
  for (const std::string chip : {"Ascend910B4-1", "Ascend910_9391"}) {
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

TEST_F(EmulatedAscend, AFaultIsTracedToItsOp) {
  const auto outcome = run(quick({"--prompt", "x", "--device", "npu", "--output", "a.png"}),
                           {home(), "CANN_EMULATOR_FAULT=aclnnLayerNorm", "UPSLOPE_SYNCHRONIZE=1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"error: norm_modulate: ", "507015"}));
}

TEST_F(EmulatedAscend, SelftestChecksEveryOp) {
  const auto outcome = run({"selftest", "--device", "npu", "--quick", "--json"}, {home()});
  ASSERT_EQ(outcome.status, 0) << outcome.errors;
  const Json report = Json::parse(outcome.output);
  std::set<std::string> ops;
  for (const Json& call : report["calls"]) ops.insert(call["op"].get<std::string>());
  EXPECT_EQ(
      fmt::format("{}", fmt::join(ops, " ")),
      "activate activate_backward adam_step add_product add_rms_norm attention attention_backward binary column_sum "
      "convolution copy dispatch_ffn_combine fill gated_add gather group_norm keep_blocks layer_norm linear "
      "masked_attention masked_softmax matmul norm_backward norm_modulate qk_norm_rotate quantize quantized_linear "
      "reduce rms_modulate rms_norm rotate softmax_backward unary");
}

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

TEST_F(EmulatedAscendRealShapes, OfWanPassTheArgumentRules) {
  for (const char* model : {"wan-1.3b", "wan-14b"}) expect_to_pass_the_argument_rules(model);
}

using SlowRealShapes = EmulatedAscendRealShapes;

TEST_F(SlowRealShapes, OfTheOtherModelsPassOnTheEmulator) {
  for (const char* model : {"wan-ti2v-5b", "flux-dev", "sd3-medium"}) expect_to_pass_the_argument_rules(model);
}

using AscendSteps = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, AscendSteps, testing::Values(Target{"npu", DType::bf16, false}),
                         testing::PrintToStringParamName());

TEST_P(AscendSteps, NeitherAllocateNorWaitNorLeak) {
  void* runtime = dlopen((fs::path(environment("ASCEND_HOME_PATH")) / "lib64/libascendcl.so").c_str(), RTLD_LAZY);
  const auto count = reinterpret_cast<int64_t (*)(const char*)>(dlsym(runtime, "cann_emulator_count"));
  if (count == nullptr || switched_on("UPSLOPE_NO_MEMORY_CACHE"))
    GTEST_SKIP() << "this needs the emulator and the memory cache";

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
  Pipeline pipeline(model, placement(), nobody, MemoryPlan::make(model, placement(), {&settings, 1}));
  const Parked text = pipeline.encode(settings.prompt, settings)[0];
  Watcher watcher;
  watcher.count = count;
  pipeline.denoise(settings, {text, text});

  constexpr size_t blocks_in_a_step = 8;
  const std::vector<int64_t>& waits = watcher.readings["waits"];
  ASSERT_EQ(waits.size(), 3 * blocks_in_a_step);
  for (size_t i = 0; i < waits.size(); ++i) EXPECT_EQ(waits[i] - waits[0], i / blocks_in_a_step);  // one between steps
  EXPECT_EQ(watcher.readings["mallocs"].front(), count("mallocs"));
  EXPECT_EQ(count("synchronous_copies"), 0);
  EXPECT_EQ(watcher.readings["launches"][1] - watcher.readings["launches"][0], 33);  // as docs/ascend.md says
  EXPECT_EQ(count("live_descriptors"), 0);
}

}  // namespace
}  // namespace upslope::test

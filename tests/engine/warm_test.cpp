// What an engine keeps from job to job saves work, and changes no result.

#include <fmt/ranges.h>

#include <random>
#include <set>

#include "support/emulator_counts.h"
#include "support/jobs.h"
#include "support/ranks.h"
#include "upslope/core/dispatch.h"
#include "upslope/engine/engine.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope::test {
namespace {

/// An engine, with whether its last job ran an encoder, and the warnings that it gave.
class WarmEngine final : public Listener {
 public:
  explicit WarmEngine(Placement placement, Engine::Options options = {}) : engine_(placement, Mesh(), options) {}

  Exact run(const std::shared_ptr<const Model>& model, const JobPlan& plan, const JobPlan* next = nullptr) {
    has_encoded = false;
    warnings.clear();
    Exact values;
    const auto keep = [&](std::span<const float> more) { values.insert(values.end(), more.begin(), more.end()); };
    engine_.run(model, plan, *this, {.on_values = keep, .next_job = [&] { return next; }});
    return values;
  }
  MemoryPlan plan_of(const std::shared_ptr<const Model>& model, const JobPlan& plan) {
    return engine_.dry_run(model, plan);
  }

  void progress(Stage stage, double done, int64_t total) override {
    has_encoded |= stage == Stage::encode && done > 0 && done < static_cast<double>(total);
  }
  void warn(const Message& message) override { warnings.insert(message.text()); }

  bool has_encoded = false;
  std::multiset<std::string> warnings;

 private:
  Engine engine_;
};

JobPlan plan_with_prompt(const Model& model, const std::string& prompt, const std::string& changes = "{}") {
  JobPlan plan = small_plan(model, changes);
  plan.settings.prompt = {prompt};
  return plan;
}

std::shared_ptr<const Model> flux_with_lora(const std::string& name) {
  ModelRequest request{model_folder("flux-odd")};
  request.loras.push_back({data("loras/" + name + ".safetensors"), 1});
  return open_model(*open_model_files(request));
}

Placement warm_cpu() { return {&open_device("cpu"), DType::f32}; }

TEST(Png, KeepsEveryByteAcrossItsStrips) {
  std::mt19937 random(0);
  for (const auto& [height, width] : {std::pair<int64_t, int64_t>{1, 1}, {7, 5}, {150, 701}, {3, 40000}}) {
    Picture picture{height, width, std::vector<uint8_t>(height * width * 3)};
    // The later rows are flat, and the earlier ones cannot be compressed.
    std::generate_n(picture.pixels.begin(), picture.pixels.size() * 2 / 3,
                    [&] { return static_cast<uint8_t>(random()); });
    EXPECT_EQ(load_picture(encode_png(picture), "it", max_pixels_in_a_file).picture.pixels, picture.pixels) << width;
  }
}

TEST(LruCache, DropsTheLeastRecentlyUsedToStayWithinItsLimit) {
  LruCache<int> cache(5);
  cache.add("a", 1, 2);
  cache.add("b", 2, 2);
  EXPECT_EQ(cache.find("a"), 1);
  cache.add("c", 3, 2);
  EXPECT_EQ(cache.find("b"), std::nullopt);
  cache.add("too large", 4, 6);
  cache.add("c", 5, 3);
  EXPECT_EQ(cache.find("too large"), std::nullopt);
  EXPECT_EQ(cache.find("a"), 1);
  EXPECT_EQ(cache.find("c"), 5);
}

TEST(CachedConditioning, ServesEachPromptWithItsOwnWarnings) {
  const auto model = stored_model("wan-odd");
  const std::string cut = "a red ball moving left over the sea in the snow";
  WarmEngine warm(warm_cpu());
  JobPlan plan = small_plan(*model, R"({"num_inference_steps": 1, "negative_prompt": "a"})");
  plan.settings.prompt = {cut, "b", "a red ball"};
  warm.run(model, plan);
  for (const std::string& prompt : {cut, std::string("b"), std::string("a")}) {
    plan.settings.prompt = {prompt};
    WarmEngine cold(warm_cpu());
    EXPECT_EQ(warm.run(model, plan), cold.run(model, plan)) << prompt;
    EXPECT_FALSE(warm.has_encoded) << prompt;
    EXPECT_EQ(warm.warnings, cold.warnings);
    EXPECT_EQ(warm.warnings.size(), prompt == cut ? 1 : 0);
  }

  WarmEngine small(warm_cpu(), {.cached_bytes = 1});
  small.run(model, plan);
  small.run(model, plan);
  EXPECT_TRUE(small.has_encoded);
}

TEST(CachedConditioning, OutlastsOnlyALoraThatLeavesTheEncodersAlone) {
  const auto base = stored_model("flux-odd");
  const JobPlan plan = small_plan(*base, R"({"num_inference_steps": 1})");
  WarmEngine warm(warm_cpu());
  for (const auto& [model, encodes] :
       {std::pair{base, true}, {flux_with_lora("xlabs"), false}, {flux_with_lora("kohya"), true}, {base, false}}) {
    EXPECT_EQ(warm.run(model, plan), run_job(model, warm_cpu(), plan).values);
    EXPECT_EQ(warm.has_encoded, encodes);
  }
}

TEST(CachedConditioning, ServesOnlyTheSamePictureAtTheSameSize) {
  const auto model = stored_model("wan-i2v-odd");
  WarmEngine warm(warm_cpu());
  JobPlan plan = small_plan(*model, R"({"num_inference_steps": 1})");
  const auto encodes = [&] {
    EXPECT_EQ(warm.run(model, plan), run_job(model, warm_cpu(), plan).values);
    return warm.has_encoded;
  };
  EXPECT_TRUE(encodes());
  ++plan.settings.seed;
  EXPECT_FALSE(encodes());
  plan.settings.num_inference_steps = 2;
  plan.settings.guidance_scale = 4;
  EXPECT_FALSE(encodes());
  plan.inputs["image"][0].pixels[0] ^= 0x80U;
  EXPECT_TRUE(encodes());
  plan.settings.width = 32;
  EXPECT_TRUE(encodes());
}

TEST(RememberedPlans, SpareTheDryRunOfEarlierSizes) {
  struct OpCounter final : Observer {
    void begin(const Call& /*call*/, Device& /*device*/) override { ++ops; }
    int64_t ops = 0;
  };
  const auto model = stored_model("wan-odd");
  WarmEngine warm(warm_cpu());
  const auto is_planned_anew = [&](const std::string& changes) {
    OpCounter counter;
    warm.plan_of(model, small_plan(*model, changes));
    return counter.ops > 0;
  };
  EXPECT_TRUE(is_planned_anew("{}"));
  EXPECT_TRUE(is_planned_anew(R"({"width": 32})"));
  EXPECT_FALSE(is_planned_anew(R"({"prompt": "a star", "seed": 1, "guidance_scale": 4})"));
  EXPECT_TRUE(is_planned_anew(R"({"guidance_scale": 1})"));
}

MARK(long_tier, distributed, unsanitized);
TEST(BackgroundFiles, AFailedOneLosesNoLatentsOfTheNextPrompt) {
  /// Puts a folder in the way of the first file, and stops before the second decoding as the first rank will.
  struct Obstacle final : Listener {
    void progress(Stage stage, double done, int64_t /*total*/) override {
      if (stage != Stage::decode || done > 0) return;
      if (!fs::create_directory(folder)) throw Cancelled();
    }
    fs::path folder;
  };
  on_ranks({.ranks = 2}, [](Communicator& world, Device& device) {
    const Scratch scratch;
    const auto model = stored_model("wan-odd");
    JobPlan plan = small_plan(*model, R"({"num_inference_steps": 1})");
    plan.settings.prompt = {"a", "b"};
    plan.outputs_latents = false;
    plan.has_metadata = false;
    plan.output = scratch / "out.png";
    Obstacle obstacle;
    obstacle.folder = scratch / "out_0.png";
    Job job(model, {&device, DType::f32}, plan, Mesh({.data = 2}, world));
    EXPECT_THROW(job.run(obstacle), Error);
    EXPECT_EQ(job.rescue().value_or(Job::Rescue()).prompts, world.rank() == 0 ? 2 : 0);
  });
}

class WarmCard : public DeviceTest {
 protected:
  size_t in_use() { return device().pool().statistics().in_use; }
};
MARK_SUITE(WarmCard, long_tier, unsanitized, needs_memory_cache, emulated);
INSTANTIATE_TEST_SUITE_P(, WarmCard, testing::Values(Target{"npu", DType::bf16, false}),
                         testing::PrintToStringParamName());

TEST_P(WarmCard, CapturesNoGraphAndAllocatesNothingForANewPrompt) {
  if (emulator_count("mallocs") < 0) GTEST_SKIP() << "this needs the emulator";
  // Z-Image pads a longer prompt to the same sequence. Wan's blocks read the keys and values of the prompt.
  for (const auto& [name, last] : {std::pair{"flux-schnell-odd", "c"},
                                   {"z-image-odd", "c b a d"},
                                   {"klein-distilled-odd", "c"},
                                   {"wan-odd", "c b a"}}) {
    SCOPED_TRACE(name);
    const auto model = stored_model(name);
    const auto job = [&](const std::string& prompt) {
      JobPlan plan =
          plan_with_prompt(*model, prompt, R"({"num_inference_steps": 5, "width": 32, "max_sequence_length": 40})");
      plan.outputs_latents = false;
      return plan;
    };
    const auto counted = [](const char* what, const std::function<void()>& work) {
      const int64_t before = emulator_count(what);
      work();
      return emulator_count(what) - before;
    };
    WarmEngine warm(placement());
    EXPECT_GT(counted("captures", [&] { warm.run(model, job("a b c")); }), 0);
    warm.run(model, job("b a c"));
    const int64_t mallocs = emulator_count("mallocs");
    Exact result;
    const JobPlan plan = job(last);
    EXPECT_EQ(counted("captures", [&] { result = warm.run(model, plan); }), 0);
    EXPECT_TRUE(warm.has_encoded);
    EXPECT_EQ(emulator_count("mallocs"), mallocs);
    EXPECT_EQ(result, run_job(model, placement(), job(last)).values);
  }
}

TEST_P(WarmCard, EncodesTheNextJobsPromptBehindAStep) {
  const auto model = small_model("flux-odd");
  const JobPlan first = plan_with_prompt(*model, "a cube", R"({"num_inference_steps": 6})");
  const JobPlan next =
      plan_with_prompt(*model, fmt::format("{}", fmt::join(std::vector<std::string>(200, "a ball"), ", ")));
  WarmEngine alone(placement());
  const Exact wanted_first = alone.run(model, first);
  const auto first_warnings = alone.warnings;
  const Exact wanted_next = alone.run(model, next);
  ASSERT_NE(alone.warnings, first_warnings);

  WarmEngine engine(placement());
  EXPECT_EQ(engine.run(model, first, &next), wanted_first);
  EXPECT_EQ(engine.warnings, first_warnings);
  EXPECT_EQ(engine.run(model, next), wanted_next);
  EXPECT_FALSE(engine.has_encoded);
  EXPECT_EQ(engine.warnings, alone.warnings);

  JobPlan too_large = plan_with_prompt(*model, "a ring");
  too_large.max_device_memory = 1;
  EXPECT_EQ(engine.run(model, first, &too_large), wanted_first);
}

// Between them, these models have every kind of encoder.
TEST_P(WarmCard, KeepsTheEncodersUntilAJobHasNoRoomForThem) {
  if (emulator_count("uploaded_bytes") < 0) GTEST_SKIP() << "this needs the emulator";
  for (const char* name : {"sd3-odd", "wan-i2v-odd", "qwen-image21-odd"}) {
    SCOPED_TRACE(name);
    const auto model = stored_model(name);
    const JobPlan roomy = small_plan(*model, R"({"num_inference_steps": 1, "width": 32, "output_resolution": 128})");
    const size_t at_start = in_use();
    WarmEngine warm(placement(), {.cached_bytes = 0});
    JobPlan tight = roomy;
    const MemoryPlan::Bytes bytes = warm.plan_of(model, roomy).bytes;
    tight.max_device_memory = AvailableMemory::of(device(), 1).free - bytes.spare;

    const Exact alone = run_job(model, placement(), roomy).values;
    // Returns the bytes that a job uploads, and those that it leaves on the device.
    const auto costs_of = [&](const JobPlan& plan) {
      const int64_t before = emulator_count("uploaded_bytes");
      EXPECT_EQ(warm.run(model, plan), alone);
      return std::pair(emulator_count("uploaded_bytes") - before, in_use() - at_start);
    };
    const size_t kept = costs_of(roomy).second;
    const auto resident = costs_of(roomy);
    const auto streamed = costs_of(tight);
    EXPECT_EQ(resident.second, kept);
    EXPECT_LT(streamed.second, kept);
    EXPECT_LT(resident.first, streamed.first);
  }
}

bool is_card_in_bf16(Placement placement) {
  return !placement.device->traits().maps_weights && placement.dtype == DType::bf16;
}

using KeptGraph = DeviceTest;
MARK_SUITE(KeptGraph, slow_tier.on("npu"), unsanitized, needs_memory_cache, needs("a card in bf16", is_card_in_bf16));
UPSLOPE_ON_EVERY_DEVICE(KeptGraph, false);

TEST_P(KeptGraph, GivesEveryFamilysResultWhateverRanBefore) {
  for (const char* name : {"flux-odd", "sd35-odd", "wan-vace-odd", "qwen-image-odd", "qwen-image21-odd", "krea2-odd"}) {
    const auto model = stored_model(name);
    WarmEngine warm(placement());
    for (const char* prompt : {"a b c", "c b a", "b"}) {
      const JobPlan plan =
          plan_with_prompt(*model, prompt, R"({"num_inference_steps": 5, "width": 32, "output_resolution": 128})");
      EXPECT_EQ(warm.run(model, plan), run_job(model, placement(), plan).values) << name << ": " << prompt;
    }
  }
}

}  // namespace
}  // namespace upslope::test

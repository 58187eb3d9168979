#include "support/stored_jobs.h"

namespace upslope::test {
namespace {

// "guided" pads between the prompt and the closing tokens in diffusers, and has a guidance scale between 0 and 1, which
// is on. "cut" keeps the closing tokens of a prompt that is too long, and rounds its size up. Both have grouped key
// heads, the attention's gate, norm weights that are stored minus 1, the text at position 0 and a dynamic shift.
MARK(long_tier.on("npu"), long_tier.on("fp16"), long_tier.on("bf16"));
TEST_P(WholeJob, Krea2RawEqualsDiffusers) { expect_stored_results("krea2-odd"); }

// The shift is fixed. The checkpoint also has another patch size, RoPE base, epsilon and range of timesteps.
MARK(long_tier);
TEST_P(WholeJob, Krea2TurboEqualsDiffusers) { expect_stored_results("krea2-turbo-odd"); }

MARK(long_tier);
TEST_P(WholeJob, Krea2RunsInLittleMemory) { expect_the_same_in_little_memory("krea2-odd", "guided"); }
// Two tensor-parallel ranks share three groups of heads unevenly, and one group leaves a rank with none.
TEST_P(JobOnRanks, Krea2Raw) { expect_the_same_in_every_mode("krea2-odd", {"guided"}); }
TEST_P(JobOnRanks, Krea2Turbo) { expect_the_same_in_every_mode("krea2-turbo-odd", {"unguided"}); }

TEST(Krea2, HasTurbosDefaultsOnlyAtThePublishedWidth) {
  const auto defaults_of = [](const std::shared_ptr<const Model>& model) {
    return std::pair(model->defaults().num_inference_steps, model->defaults().guidance_scale);
  };
  EXPECT_EQ(defaults_of(open_random_model("krea2-turbo")), std::pair(int64_t{8}, 0.0));
  EXPECT_EQ(defaults_of(open_random_model("krea2-raw")), std::pair(int64_t{28}, 4.5));
  EXPECT_EQ(defaults_of(stored_model("krea2-turbo-odd")), std::pair(int64_t{28}, 4.5));
}

MARK(needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST(Krea2, TakesThePublishedConfigs) {
  const fs::path root = outside_folder("UPSLOPE_TEST_REAL_CONFIGS");
  const auto read = [&](const char* file) { return Json::parse(read_file(root / file)); };
  const Json configs{{"index", read("Krea-2-Raw/model_index.json")},
                     {"scheduler", read("Krea-2-Raw/scheduler/scheduler_config.json")},
                     {"text_encoder", read("Krea-2-Raw/text_encoder/config.json")},
                     {"transformer", read("Krea-2-Raw/transformer/config.json")},
                     {"vae", read("Qwen-Image-Edit-2509/vae/config.json")}};
  const auto model = open_model(*random_model("published", configs.dump(), {.is_blank = true}));
  EXPECT_EQ(model->prompt_layers(), 35);
  EXPECT_EQ(model->latent_tokens(model->defaults()), 4096);
  EXPECT_NEAR(std::log(model->default_shift(model->defaults())), 0.5 + (0.65 * (4096 - 256) / (6400 - 256)), 1e-9);
}

// diffusers cannot start Krea 2 from a picture, so the remaining tests state what that must do.

TEST(Krea2, KeepsAPicturesShape) {
  const auto model = open_random_model("krea2-raw");
  Settings settings = model->defaults();
  settings.strength = 0.5;
  const auto size_for = [&](ImageSize picture, const GivenSize& given = {}) {
    return model->size_for(given, {{"image", {{picture.height, picture.width, {}}}}}, settings);
  };
  EXPECT_EQ(size_for({3000, 4000}), (ImageSize{880, 1168}));
  EXPECT_EQ(size_for({512, 512}), (ImageSize{1024, 1024}));
  EXPECT_EQ(size_for({1216, 832}), (ImageSize{1216, 832}));
  EXPECT_EQ(size_for({768, 1024}), (ImageSize{768, 1024}));
  EXPECT_EQ(size_for({768, 1024}, {.width = 640}), (ImageSize{480, 640}));
  EXPECT_EQ(size_for({512, 512}, {.width = 100}), (ImageSize{112, 112}));
}

class Krea2FromAPicture : public testing::Test {
 protected:
  static StoredJob job_with(const std::string& flags) {
    return StoredJob::named("krea2-odd", "guided", R"({"image": "photo.png", )" + flags + "}");
  }
  Exact latents_of(const StoredJob& job) const { return run_job(job.model, cpu_, job.plan).values; }

  Placement cpu_{&open_device("cpu"), DType::f32};
};

MARK(long_tier);
TEST_F(Krea2FromAPicture, DependsOnItOnlyBelowFullStrength) {
  const auto change_at = [&](const std::string& strength) {
    StoredJob job = job_with(R"("strength": )" + strength);
    const Exact first = latents_of(job);
    job.plan.inputs["image"] = {read_picture(data("inputs/other.png"))};
    return relative_error(latents_of(job), first);
  };
  EXPECT_EQ(change_at("1"), 0);
  EXPECT_GT(change_at("0.5"), 5e-3);
}

MARK(long_tier);
TEST_F(Krea2FromAPicture, RepaintsOnlyTheMasksWhite) {
  StoredJob job = job_with(R"("mask": "inputs/mask.png")");
  const Exact partly = latents_of(job);
  std::vector<uint8_t>& mask = job.plan.inputs.at("mask")[0].pixels;
  std::ranges::fill(mask, 255);
  EXPECT_LE(relative_error(latents_of(job), latents_of(job_with(R"("strength": 0.6)"))), 1e-6);

  // A black mask gives the picture's latents, whatever the prompt.
  std::ranges::fill(mask, 0);
  const Exact kept = latents_of(job);
  job.plan.settings.prompt = {"the other"};
  EXPECT_EQ(latents_of(job), kept);
  size_t same = 0;
  for (size_t i = 0; i < kept.size(); ++i) same += partly[i] == kept[i] ? 1 : 0;
  EXPECT_GT(same, kept.size() / 10);
  EXPECT_LT(same, kept.size() * 9 / 10);
}

}  // namespace
}  // namespace upslope::test

#include <cmath>

#include "support/stored_jobs.h"
#include "upslope/core/shape_device.h"
#include "upslope/engine/earlier_job.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/job_record.h"
#include "upslope/io/random_weights.h"
#include "upslope/models/flux2/references.h"
#include "upslope/models/flux2/transformer.h"

namespace upslope::test {
namespace {

// The traps: the transformer attends to the text's padding, the template ends in an empty think block, the shift
// depends on the steps, the noise is drawn folded, and the stored latents have the VAE's batch norm undone.
MARK(long_tier.on("npu"), long_tier.on("fp16"));
TEST_P(WholeJob, KleinEqualsDiffusers) { expect_stored_results("klein-odd"); }

// The traps: guidance is ignored, and so are the guidance embedder and the empirical shift of a fixed scheduler.
MARK(long_tier);
TEST_P(WholeJob, DistilledKleinEqualsDiffusers) { expect_stored_results("klein-distilled-odd"); }

// The traps: references are cropped and have the indices 10 and 20, and the inpainted picture is a reference too.
MARK(long_tier);
TEST_P(WholeJob, KleinWithPicturesEqualsDiffusers) { expect_stored_results("klein-odd-editing"); }

MARK(long_tier);
TEST_P(WholeJob, KleinEditsInLittleMemory) { expect_the_same_in_little_memory("klein-odd-editing", "references"); }
TEST_P(JobOnRanks, KleinEdits) { expect_the_same_in_every_mode("klein-odd-editing", {"references", "inpainting"}); }

MARK(long_tier);
TEST_P(WholeJob, KleinAtWholeStrengthForgetsItsStartButNotItsReferences) {
  const auto latents_with = [&](const std::string& changes) {
    const auto [model, plan] = StoredJob::named("klein-odd", "padded", changes);
    return values_in(result_of(model, plan));
  };
  const Exact from_noise = latents_with(R"({"image": "inputs/other.png"})");
  EXPECT_EQ(latents_with(R"({"image": ["photo.png", "inputs/other.png"], "strength": 1})"), from_noise);
  EXPECT_GT(
      relative_error(latents_with(R"({"image": ["photo.png", "inputs/other.png"], "strength": 0.5})"), from_noise),
      0.1);
}

struct KleinWarnings final : Listener {
  void warn(const Message& message) override { all += message.text(); }
  std::string all;
};

TEST(Klein, OnlyAPublishedDistilledModelTakesFourSteps) {
  const auto steps_of = [](const std::string& name) {
    return open_random_model(name, {.is_blank = true})->defaults().num_inference_steps;
  };
  EXPECT_EQ(steps_of("klein-4b"), 4);
  EXPECT_EQ(steps_of("klein-9b"), 4);
  EXPECT_EQ(steps_of("klein-base-4b"), 50);
  EXPECT_EQ(stored_model("klein-distilled-odd")->defaults().num_inference_steps, 50);
}

TEST(Klein, WarnsOfWhatHasNoEffect) {
  const auto warnings_of = [](const char* flags) {
    KleinWarnings warnings;
    Json all = Json::parse(flags);
    all["prompt"] = "a ball";
    StoredJob::of(all, warnings);
    return warnings.all;
  };
  EXPECT_EQ(warnings_of(R"({"model": "klein-distilled-odd"})"), "");
  EXPECT_TRUE(
      contains_all(warnings_of(R"({"model": "klein-distilled-odd", "guidance_scale": 4, "negative_prompt": "a"})"),
                   {"guidance_scale has no effect", "negative_prompt has no effect"}));
  EXPECT_TRUE(contains_all(
      warnings_of(R"({"model": "klein-odd", "image": "photo.png", "mask": "inputs/mask.png", "width": 96})"),
      {"48x16"}));
}

// The values are those of diffusers' compute_empirical_mu.
TEST(Klein, SettingsFromAnEarlierJobGetTheShiftOfTheirOwnStepsAndSize) {
  const StoredJob first = StoredJob::named("klein-odd", "padded");
  const Arguments named({{"model", {model_folder("klein-odd")}}});
  const Scratch scratch;
  write_file(scratch / "job.json",
             job_record(model_record(*first.model, named), *first.model, first.plan, DType::f32, {}).dump());
  const auto mu_with = [&](Arguments::Values values) {
    values["settings_from"] = {scratch / "job.json"};
    Listener nobody;
    const Job::Plan plan = read_plan(EarlierJob(Arguments(values)).arguments(), *first.model, nobody);
    return std::log(plan.settings.flow_shift.value_or(1));
  };
  EXPECT_NEAR(mu_with({}), 1.9527128, 1e-6);
  EXPECT_NEAR(mu_with({{"num_inference_steps", {"50"}}}), 1.5963939, 1e-6);
  EXPECT_NEAR(mu_with({{"height", {"1024"}}, {"width", {"1024"}}}), 2.2970023, 1e-6);
  EXPECT_NEAR(mu_with({{"height", {"1024"}}, {"width", {"1088"}}}), 1.1933297, 1e-6);
}

// The size is the one that diffusers' Flux2ImageProcessor gives.
TEST(Klein, ScalesALargeReferenceDownAndCropsIt) {
  const Picture large{1001, 1300, std::vector<uint8_t>(size_t{1001} * 1300 * 3)};
  EXPECT_EQ(flux2::within_megapixel(large), (ImageSize{898, 1166}));
  EXPECT_EQ(ImageSize::of(flux2::as_reference(large, 16)), (ImageSize{896, 1152}));
}

TEST(Klein, RefusesTheReferencesThatDiffusersRefuses) {
  EXPECT_TRUE(throws<OptionError>([] { StoredJob::named("klein-odd", "padded", R"({"image": "photo.png"})"); },
                                  {"53x27", "at least 64"}));
  EXPECT_TRUE(throws<OptionError>([] { flux2::require_usable_reference({64, 513}, 16); }, {"513x64", "8 to 1"}));
  EXPECT_NO_THROW(flux2::require_usable_reference({64, 512}, 16));
}

TEST(Klein, RefusesFlux2DevByName) {
  const Scratch scratch;
  write_file(scratch / "model_index.json", R"({"_class_name": "Flux2Pipeline"})");
  const std::vector<std::string> words{"FLUX.2-dev", "Mistral", "klein"};
  EXPECT_TRUE(throws<InputError>([&] { open_model_files({.folder = scratch / ""}); }, words));
  EXPECT_TRUE(throws<InputError>([&] { require_known_model(Config(scratch / "model_index.json")); }, words));
}

// The counts are those of diffusers' transformer with these configs.
MARK(needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST(Klein, ThePublishedConfigsBuild) {
  const auto parameters_of = [](const fs::path& name) {
    const Config config(outside_folder("UPSLOPE_TEST_REAL_CONFIGS") / name / "transformer/config.json");
    RandomWeights weights(/*is_blank=*/true);
    ShapeDevice shapes(false);
    nn::BlockOffloader offloader({});
    const nn::Parameters parameters(weights, {&shapes, DType::f32});
    flux2::load_transformer(flux2::TransformerConfig::read(config), parameters, offloader);
    return parameters.kept_bytes() / sizeof(float);
  };
  EXPECT_EQ(parameters_of("FLUX.2-klein-4B"), 3'875'544'576U);
  EXPECT_EQ(parameters_of("FLUX.2-klein-9B"), 9'078'581'248U);
}

}  // namespace
}  // namespace upslope::test

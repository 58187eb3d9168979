// The stored jobs cover these traps:
// - "guided": time runs as 1 - sigma and the output is negated; patches have their channels last; the picture and the
//   text are padded with learned tokens; the text counts from 1, and the picture follows its padding; the text is the
//   last state but one, with no think block; a guidance scale of 1 still guides.
// - "unpadded": neither is padded at a multiple of 32, and the prompt is cut with its template.

#include "support/stored_jobs.h"
#include "upslope/core/copy.h"
#include "upslope/core/shape_device.h"
#include "upslope/models/forward.h"
#include "upslope/models/z_image/config.h"
#include "upslope/ops/reduce.h"

namespace upslope::test {
namespace {

MARK(long_tier.on("npu"), long_tier.on("fp16"));
TEST_P(WholeJob, ZImageEqualsDiffusers) { expect_stored_results("z-image-odd"); }
MARK(long_tier);
TEST_P(WholeJob, ZImageWithPicturesAndOptionsEqualsDiffusers) { expect_stored_results("z-image-odd-more"); }

MARK(long_tier);
TEST_P(WholeJob, ZImageInpaintsInLittleMemory) { expect_the_same_in_little_memory("z-image-odd-more", "inpainting"); }
TEST_P(JobOnRanks, ZImageInpaints) { expect_the_same_in_every_mode("z-image-odd-more", {"inpainting", "truncated"}); }

/// Multiplies the outputs of Z-Image's attention and feed-forward by the square of `gain`.
struct AmplifiedWeights final : WeightSource {
  AmplifiedWeights(WeightSource& weights, float factor) : stored(&weights), gain(factor) {}

  bool has(const std::string& name) const override { return stored->has(name); }
  Weight take(const std::string& name, const Shape& shape) override {
    Weight weight = stored->take(name, shape);
    const std::array layers{"to_v.weight", "to_out.0.weight", "w3.weight", "w2.weight"};
    if (std::ranges::none_of(layers, [&](const char* layer) { return name.ends_with(layer); })) return weight;
    std::vector<float> values = weight.upload(open_device("cpu"), DType::f32).to_host();
    for (float& value : values) value *= gain;
    return {shape, values};
  }
  void require_all_taken(std::span<const std::string_view> /*unneeded*/) const override {}
  void require_finite() const override {}

  WeightSource* stored;
  float gain;
};

MARK(long_tier);
TEST_P(WholeJob, ZImageSurvivesOutputsBeyondFp16) {
  const StoredJob job = StoredJob::named("z-image-odd", "guided");
  const LatentSpecs specs = job.model->latents(job.plan.settings);
  const auto velocity = [&](DType type, float gain) {
    AmplifiedWeights weights(job.model->weights("transformer"), gain);
    nn::BlockOffloader offloader({});
    const auto transformer = job.model->load(0, {weights, {&device(), type}}, offloader);
    const auto drawn = [&](const Shape& shape) {
      return Tensor::from_host(Noise(1).draw(shape.count()), shape, device());
    };
    const auto denoiser = transformer->bind({{"text_embedding", drawn({1, 9, 24})}}, specs, job.plan.settings);
    return forward(*denoiser, specs, {{"image", drawn(specs[0].shape)}}, 600).at("image");
  };
  const auto error_at = [&](float gain) {
    return relative_error(values_of(velocity(dtype(), gain)), values_of(velocity(DType::f32, gain)));
  };
  // At a gain of 256, any output that was above 1 is beyond fp16. The norms cancel the gain, so 16 is as accurate.
  EXPECT_LE(error_at(256), 2 * error_at(16));
  // An overflow that remains must reach the latents, where a job stops at it.
  EXPECT_EQ(all_finite(velocity(dtype(), 8192)), dtype() != DType::f16);
}

MARK(long_tier, needs_int8);
TEST_P(WholeJob, ZImageStaysCloseInEightBits) {
  const auto model = open_random_model("small-z-image");
  Job::Plan plan = small_plan(*model, R"({"guidance_scale": 0, "num_inference_steps": 1})");
  const Exact exact = run_job(model, placement(), plan).values;
  for (const DType type : {DType::i8, DType::fp8}) {
    if (!can_quantize(placement(), type)) continue;
    plan.settings.shortcuts.quantize = type;
    const double error = relative_error(run_job(model, placement(), plan).values, exact);
    EXPECT_GT(error, 1e-5);
    EXPECT_LT(error, type == DType::i8 ? 0.02 : 0.06);
  }
}

MARK(long_tier);
TEST(ZImage, MakesAMegapixelWithinEightGibibytes) {
  constexpr size_t budget = size_t{8} << 30U;
  const auto model = open_random_model("z-image", {.is_blank = true});
  Settings settings = model->defaults();
  settings.prompt = {""};
  const Inputs none;
  ShapeDevice card(false);
  const MemoryPlan plan =
      plan_memory(model, {&card, DType::bf16}, {&settings, &none, 2, true, budget}, AvailableMemory::of(card, 1));
  EXPECT_GT(plan.resident_share, 0.3);
  EXPECT_LE(plan.bytes.weights + plan.bytes.steps + plan.bytes.on_copy_stream, budget);
  EXPECT_LE(std::max(plan.bytes.encoding, plan.bytes.decoding), budget);
}

MARK(needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST(ZImage, ReadsThePublishedConfigs) {
  for (const char* name : {"Z-Image", "Z-Image-Turbo"}) {
    const fs::path file = outside_folder("UPSLOPE_TEST_REAL_CONFIGS") / name / "transformer/config.json";
    const auto config = z_image::TransformerConfig::read(Config(file));
    EXPECT_EQ(config.depth(), 32);
    EXPECT_EQ(config.ffn_dim, 10240);
  }
}

TEST(ZImage, HasTurbosDefaultsOnlyAtItsSizeAndShift) {
  const auto defaults_of = [](const std::string& name) {
    const Settings settings = open_random_model(name, {.is_blank = true})->defaults();
    return std::pair(settings.num_inference_steps, settings.guidance_scale);
  };
  EXPECT_EQ(defaults_of("z-image-turbo"), std::pair(int64_t{8}, 0.0));
  EXPECT_EQ(defaults_of("z-image"), std::pair(int64_t{50}, 5.0));
  EXPECT_EQ(defaults_of("small-z-image"), std::pair(int64_t{50}, 5.0));
}

// Nine steps of diffusers 0.36 ended at a sigma of 0, and so took these eight.
TEST(ZImage, TurboTakesEightEvenStepsShiftedByThree) {
  const auto model = open_random_model("z-image-turbo", {.is_blank = true});
  const std::vector<float> sigmas = model->schedule(model->defaults()).sigmas;
  const Exact expected{1, 21.0 / 22, 0.9, 5.0 / 6, 0.75, 9.0 / 14, 0.5, 0.3, 0};
  EXPECT_LT(relative_error(Exact(sigmas.begin(), sigmas.end()), expected), 1e-6);
}

TEST(ZImage, KeepsThePicturesSizeIfOneOfItsSidesIsGiven) {
  const Settings settings = StoredJob::named("z-image-odd-more", "inpainting", R"({"height": 16})").plan.settings;
  EXPECT_EQ(settings.width, 48);
}

TEST(ZImage, RefusesToNormaliseAPartOfThePicture) {
  const StoredJob job = StoredJob::named("z-image-odd-more", "normalised");
  const Tensor part = zeros({{1, 7, 64}, DType::f32}, open_device("cpu"));
  EXPECT_TRUE(throws<OptionError>([&] { job.model->guidance(job.plan.settings, 1000).rescale(part, part); },
                                  {"cfg_normalization", "whole picture"}));
}

}  // namespace
}  // namespace upslope::test

// Offloading, VAE strips and graph replay must not change a job's result.

#include "support/layouts.h"
#include "support/models.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/engine/engine.h"
#include "upslope/planning/memory_planner.h"

namespace upslope::test {
namespace {

class Fitting : public DeviceTest {
 protected:
  Exact latents_with(const std::string& name, const MemoryPlan& plan) { return latents_with(stored_model(name), plan); }

  Exact latents_with(const std::shared_ptr<const Model>& model, const MemoryPlan& plan) {
    Settings settings = model->defaults();
    settings.prompt = {"a red ball"};
    settings.height = settings.width = 32;
    settings.num_frames = 1;
    settings.num_inference_steps = 5;
    settings.max_sequence_length = 9;
    Pipeline pipeline(model, placement(), nobody_, plan);
    const std::vector<HostConditioning> texts =
        pipeline.encode_prompts(std::array<std::string, 2>{"a red ball", "grass"}, {}, settings);
    return values_in(pipeline.denoise(settings, {texts[0], texts[1]}));
  }

  /// The pictures must agree to a PSNR of 100 dB in fp32, and 50 dB in the 16-bit types.
  testing::AssertionResult is_the_same_picture(const Exact& found, const Exact& exact) const {
    if (found.size() != exact.size()) return testing::AssertionFailure() << found.size() << " values";
    double squares = 0;
    for (size_t i = 0; i < exact.size(); ++i) squares += (found[i] - exact[i]) * (found[i] - exact[i]);
    const double psnr = -10 * std::log10(squares / static_cast<double>(exact.size()));
    if (psnr >= (placement().dtype == DType::f32 ? 100 : 50)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << psnr << " dB";
  }

  Listener nobody_;
};
MARK_SUITE(Fitting, unsanitized.on("npu"));
UPSLOPE_ON_EVERY_DEVICE(Fitting, false);

MARK(long_tier.on("npu"), long_tier.on("fp16"));
TEST_P(Fitting, StreamedBlocksAndReplayedGraphsChangeNothing) {
  for (const char* name : {"wan-odd", "wan-a14b-odd", "flux-odd", "sd35-odd"}) {
    SCOPED_TRACE(name);
    const Exact resident = latents_with(name, {});
    EXPECT_EQ(latents_with(name, {.resident_share = 0}), resident);
    EXPECT_EQ(latents_with(name, {.resident_share = 0.5}), resident);
    EXPECT_EQ(latents_with(name, {.uses_graph = true}), resident);
    EXPECT_EQ(latents_with(name, {.uses_graph = true, .overlaps_cfg_passes = true}), resident);
  }
}

MARK(long_tier, unsanitized);
TEST_P(Fitting, UnpackingOnceChangesNothing) {
  const Scratch folder;
  const std::string file =
      write_safetensors(folder / "flux", in_layout("flux", arrays_of("flux-odd", "transformer")), Packing::fp8);
  const auto model = open_model(
      *open_model_files({model_folder("flux-odd"), {{"transformer", file}}, {{data("loras/xlabs.safetensors")}}}));
  const Exact packed = latents_with(model, {});
  EXPECT_EQ(latents_with(model, {.unpacked_share = 0.5}), packed);
  EXPECT_EQ(latents_with(model, {.unpacked_share = 1}), packed);
}

// The latents are tall enough that a strip's halo ends well inside the picture.
TEST_P(Fitting, ADecodeInStripsIsTheWholeDecode) {
  for (const char* name : {"wan-odd", "wan-ti2v-odd", "sd3-odd"}) {
    const auto model = stored_model(name);
    const Geometry geometry = model->geometry();
    const int64_t cell = geometry.spatial_scale;
    const Settings settings{.height = 34 * cell, .width = 2 * cell, .num_frames = geometry.temporal_scale + 1};
    const Tensor latents = random_f32(model->latent_shape(settings));
    const auto decoded_in = [&](int64_t strips) {
      Pipeline pipeline(model, placement(), nobody_, {.decoder_strips = strips});
      return decoded(pipeline, Weight(latents.shape(), latents.to_host()), settings);
    };
    const Exact whole = decoded_in(1);
    EXPECT_TRUE(is_the_same_picture(decoded_in(3), whole)) << name;
    if (geometry.temporal_scale == 0) {
      EXPECT_TRUE(is_the_same_picture(decoded_in(9), whole)) << "with every level in strips";
    }
  }
}

TEST_P(Fitting, AnEncodeInStripsIsTheWholeEncode) {
  const Picture photo = read_picture(data("photo.png"));
  for (const char* name : {"wan-i2v-odd", "wan-ti2v-odd"}) {
    const auto model = stored_model(name);
    const int64_t cell = model->geometry().spatial_scale;
    const Settings settings{.height = 20 * cell, .width = 2 * cell, .num_frames = 5};
    const auto encoded_in = [&](int64_t strips) {
      Pipeline pipeline(model, placement(), nobody_, {.encoder_strips = strips});
      return values_in(pipeline.encode_inputs({{"image", {photo}}}, settings).at("first_frame_latent"));
    };
    EXPECT_LE(relative_error(encoded_in(3), encoded_in(1)), placement().dtype == DType::f32 ? 1e-5 : 1e-2) << name;
  }
}

// The editing models cut no prompt, and an engine reuses the plan of a job that has the same sizes.
MARK(long_tier, unsanitized);
TEST(MemoryPlan, CoversAnyPromptAndSeveralPictures) {
  const auto blank = [](int64_t height, int64_t width) {
    return Picture{height, width, std::vector<uint8_t>(height * width * 3)};
  };
  std::string many_words;
  for (int i = 0; i < 12000; ++i) many_words += "b ";
  for (const char* name : {"z-image", "klein-4b", "qwen-image", "qwen-image-edit", "qwen-image-2.1", "krea2-raw"}) {
    SCOPED_TRACE(name);
    const auto model = open_random_model(name, {.layers = 2, .is_blank = true});
    Listener nobody;
    ShapeDevice card(/*maps_weights=*/false);
    const Placement placement{&card, DType::bf16};
    JobPlan job{.settings = model->defaults()};
    job.outputs_latents = true;
    job.settings.height = job.settings.width = 256;
    job.settings.num_inference_steps = 2;
    job.settings.prompt = {"a"};
    job.settings = model->fit(job.settings, nobody);
    if (!model->own_inputs().empty()) job.inputs["image"] = {blank(64, 96), blank(200, 64)};
    Engine engine(placement, Mesh(), Engine::Options());
    engine.dry_run(model, job);
    job.settings.prompt = {many_words};
    const auto planned = engine.dry_run(model, job).bytes;

    Pipeline pipeline(model, placement, nobody, {.is_dry_run = true});
    const auto texts = pipeline.encode_prompts(std::array<std::string, 2>{many_words, ""}, job.inputs, job.settings);
    const Pipeline::Encoded encoded{texts[0], texts[1], pipeline.encode_inputs(job.inputs, job.settings)};
    EXPECT_LE(card.pool().statistics().peak_in_use, planned.encoding);
    card.pool().reset_peak();
    pipeline.denoise(job.settings, encoded);
    EXPECT_LE(card.pool().statistics().peak_in_use, planned.weights + planned.steps);
  }
}

TEST(PackedWeights, AreUnpackedOnACardAsFarAsSpareMemoryGoes) {
  const auto plan_for = [&](Encoding encoding, bool maps_weights, size_t budget) {
    const auto model = open_random_model("wan-1.3b", {.layers = 4, .is_blank = true, .encoding = encoding});
    Settings settings = model->defaults();
    settings.prompt = {""};
    ShapeDevice device(maps_weights);
    const Inputs none;
    return plan_memory(model, {&device, DType::bf16}, {&settings, &none, 2, false, budget},
                       AvailableMemory::of(device, 1));
  };
  EXPECT_EQ(plan_for(Encoding::plain, false, SIZE_MAX).unpacked_share, 0);
  EXPECT_EQ(plan_for(Encoding::q4_0, true, SIZE_MAX).unpacked_share, 0);
  const MemoryPlan roomy = plan_for(Encoding::q4_0, false, SIZE_MAX);
  EXPECT_EQ(roomy.unpacked_share, 1);

  const size_t budget =
      (roomy.bytes.weights * 3 / 4) + std::max(roomy.bytes.steps + roomy.bytes.on_copy_stream, roomy.bytes.encoding);
  const MemoryPlan tight = plan_for(Encoding::q4_0, false, budget);
  EXPECT_EQ(tight.unpacked_share, 0.5);
  EXPECT_EQ(tight.resident_share, 1);
  EXPECT_TRUE(tight.stays_loaded);
  EXPECT_LE(tight.bytes.weights + tight.bytes.steps + tight.bytes.on_copy_stream, budget);
}

class RealSizePlan : public testing::Test {
 protected:
  MemoryPlan plan_for(const std::string& name, double gibibytes) {
    const auto model = open_random_model(name, {.is_blank = true});
    Settings settings = model->defaults();
    settings.prompt = {""};
    const Inputs inputs = model->blank_inputs(settings);
    return plan_memory(model, {&card_, DType::bf16},
                       {&settings, &inputs, 2, true, static_cast<size_t>(gibibytes * 0x1p30)},
                       AvailableMemory::of(card_, 1));
  }

  ShapeDevice card_{false};
};

TEST_F(RealSizePlan, StreamsAndCutsStripsOnlyWhereItMust) {
  const MemoryPlan roomy = plan_for("wan-1.3b", 80);
  EXPECT_EQ(roomy.resident_share, 1);
  EXPECT_EQ(roomy.decoder_strips, 1);

  const MemoryPlan tight = plan_for("wan-14b", 16);
  EXPECT_GT(tight.resident_share, 0.2);
  EXPECT_LE(tight.bytes.weights + tight.bytes.steps + tight.bytes.on_copy_stream, size_t{16} << 30);

  for (const auto& [name, gibibytes] : {std::pair{"flux-schnell", 2}, {"wan-1.3b", 3}}) {
    const MemoryPlan in_strips = plan_for(name, gibibytes);
    EXPECT_GT(in_strips.decoder_strips, 1) << name;
    EXPECT_LE(in_strips.bytes.decoding, static_cast<size_t>(gibibytes) << 30U) << name;
  }
}

TEST_F(RealSizePlan, ARefusalNamesABudgetThatWillDo) {
  try {
    plan_for("wan-1.3b", 0.5);
    FAIL() << "it was not refused";
  } catch (const InputError& error) {
    const std::string message = error.what();
    EXPECT_TRUE(contains_all(message, {"--max_device_memory is 0.50GiB", "needs "}));
    const double needed = std::stod(message.substr(message.find("needs ") + 6));
    EXPECT_NO_THROW(plan_for("wan-1.3b", needed));
    EXPECT_THROW(plan_for("wan-1.3b", needed - 0.02), InputError);
  }
}

}  // namespace
}  // namespace upslope::test

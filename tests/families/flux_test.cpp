#include "support/layouts.h"
#include "support/stored_jobs.h"
#include "upslope/io/layouts/single_file.h"
#include "upslope/sampling/noise.h"

namespace upslope::test {
namespace {

TEST_P(WholeJob, FluxDevEqualsDiffusers) { expect_stored_results("flux-odd"); }
TEST_P(WholeJob, FluxSchnellEqualsDiffusers) { expect_stored_results("flux-schnell-odd"); }
MARK(long_tier.on("npu"), long_tier.on("fp16"));
TEST_P(WholeJob, FluxFromAPictureEqualsDiffusers) { expect_stored_results("flux-odd-editing"); }

MARK(long_tier);
TEST_P(WholeJob, FluxInpaintsInLittleMemory) { expect_the_same_in_little_memory("flux-odd-editing", "inpainting"); }
TEST_P(JobOnRanks, FluxInpaints) { expect_the_same_in_every_mode("flux-odd-editing", {"inpainting"}); }

// Kontext's jobs fail unless the reference is at 1 on RoPE's first axis, is the posterior's mode, and has the preferred
// resolution of the picture's size in whole tokens.
MARK(long_tier);
TEST_P(WholeJob, KontextEqualsDiffusers) { expect_stored_results("flux-kontext-odd"); }
MARK(long_tier);
TEST_P(WholeJob, KontextInpaintingEqualsDiffusers) { expect_stored_results("flux-kontext-odd-inpainting"); }
MARK(long_tier);
TEST_P(WholeJob, KontextEditsInLittleMemory) { expect_the_same_in_little_memory("flux-kontext-odd", "true_cfg"); }
TEST_P(JobOnRanks, KontextEdits) { expect_the_same_in_every_mode("flux-kontext-odd", {"true_cfg"}); }

// Fill's jobs fail unless the channels are the noise, the masked picture and the mask, and the draws are in order.
MARK(long_tier.on("npu"), long_tier.on("fp16"), long_tier.on("bf16"));
TEST_P(WholeJob, FillEqualsDiffusers) { expect_stored_results("flux-fill-odd"); }
MARK(long_tier);
TEST_P(WholeJob, FillInLittleMemory) { expect_the_same_in_little_memory("flux-fill-odd", "whole"); }
TEST_P(JobOnRanks, Fills) { expect_the_same_in_every_mode("flux-fill-odd", {"whole"}); }

class FluxVariants : public testing::Test, public Listener {
 public:
  void warn(const Message& message) override { warnings_ += message.text() + "\n"; }

 protected:
  StoredJob job_of(const fs::path& model, const Json& flags) {
    Json all{{"model", model.string()}, {"prompt", "a"}};
    all.update(flags);
    return StoredJob::of(all, *this);
  }

  ImageSize kontext_size(const Json& flags) {
    const Settings settings = job_of("flux-kontext-odd", flags).plan.settings;
    return {settings.height, settings.width};
  }

  static Exact latents_of(const StoredJob& job) {
    return run_job(job.model, {&open_device("cpu"), DType::f32}, job.plan).values;
  }

  /// Returns dev's transformer in Black Forest Labs' layout, with zero weights for any further input channels.
  static Arrays dev_with_inputs(int64_t channels) {
    Arrays arrays = in_layout("flux", arrays_of("flux-odd", "transformer"));
    const Array own = arrays.at("img_in.weight");
    Array& wide = arrays["img_in.weight"] = {{30, channels}, std::vector<float>(30 * channels)};
    for (int64_t row = 0; row < 30; ++row) std::copy_n(&own.values[row * 64], 64, &wide.values[row * channels]);
    return arrays;
  }

  static std::string pipeline_of(const std::string& model, const fs::path& transformer) {
    return open_model_files({.folder = model_folder(model), .components = {{"transformer", transformer}}})
        ->index()
        .text("_class_name", "");
  }

  Scratch scratch_;
  std::string warnings_;
};

TEST_F(FluxVariants, HaveTheirPipelinesDefaults) {
  const auto defaults = [&](const char* model, const Json& flags) {
    const Settings settings = job_of(model, flags).plan.settings;
    return std::tuple(settings.strength.value_or(0), settings.num_inference_steps, settings.guidance_scale,
                      settings.max_sequence_length, settings.width);
  };
  const Json masked{{"image", "inputs/wide.png"}, {"mask", "inputs/wide-mask.png"}};
  EXPECT_EQ(defaults("flux-kontext-odd", {{"image", "inputs/wide.png"}}), std::tuple(0.0, 28, 3.5, 512, 1024));
  EXPECT_EQ(defaults("flux-kontext-odd", masked), std::tuple(1.0, 28, 3.5, 512, 1440));
  EXPECT_EQ(defaults("flux-fill-odd", masked), std::tuple(1.0, 50, 30.0, 512, 1024));
}

TEST_F(FluxVariants, KontextKeepsTheSizeOfItsRecord) {
  EXPECT_EQ(kontext_size({{"height", 1080}, {"width", 1920}}), (ImageSize{768, 1344}));
  const Json flags{{"height", 50}, {"width", 90}, {"max_area", 16000}};
  const Json record = job_of("flux-kontext-odd", flags).plan.settings;
  EXPECT_EQ(kontext_size(flags), (ImageSize{64, 160}));
  EXPECT_EQ(kontext_size({{"height", 64}, {"width", 160}, {"max_area", 16000}}), (ImageSize{64, 192}));
  EXPECT_EQ(kontext_size({{"height", 64}, {"width", 160}, {"max_area", record["max_area"]}}), (ImageSize{64, 160}));
}

TEST_F(FluxVariants, SayWhatTheyCannotUse) {
  EXPECT_TRUE(throws<InputError>([&] { job_of("flux-fill-odd", {{"image", "photo.png"}}); }, {"--mask is missing"}));
  EXPECT_TRUE(throws<InputError>([&] { job_of("flux-odd", {{"max_area", 4096}}); }, {"--max_area is for", "Kontext"}));
  EXPECT_TRUE(throws<InputError>([&] { kontext_size({{"image", {"photo.png", "photo.png"}}}); }, {"at most 1"}));
  kontext_size({{"image", "photo.png"}, {"mask", "inputs/mask.png"}, {"max_area", 4096}});
  EXPECT_TRUE(contains_all(warnings_, {"--max_area has no effect with a --mask"}));
  const fs::path canny = write_safetensors(scratch_ / "canny", dev_with_inputs(128));
  EXPECT_TRUE(throws<InputError>([&] { job_of("flux-odd", {{"transformer", canny.string()}}); }, {"128", "Canny"}));
}

MARK(long_tier);
TEST_F(FluxVariants, KontextAtWholeStrengthEditsFromNoise) {
  const StoredJob started = StoredJob::named("flux-kontext-odd", "true_cfg", R"({"strength": 1})");
  EXPECT_LE(relative_error(latents_of(started), latents_of(StoredJob::named("flux-kontext-odd", "true_cfg"))), 1e-6);
}

TEST_F(FluxVariants, AKontextFileIsKnownByItsNameOrItsFolder) {
  const fs::path named = write_safetensors(scratch_ / "flux1-dev-Kontext_fp8", dev_with_inputs(64), Packing::fp8);
  const fs::path unnamed = write_safetensors(scratch_ / "edit", dev_with_inputs(64));
  const Variant variant = SingleFile({.folder = named}, known_families()).variant;
  EXPECT_EQ(variant.repository, "black-forest-labs/FLUX.1-Kontext-dev");
  EXPECT_EQ(open_model_files({.folder = named, .published = model_folder("flux-odd")})->index().json()["_class_name"],
            "FluxKontextPipeline");
  EXPECT_EQ(pipeline_of("flux-odd", named), "FluxKontextPipeline");
  EXPECT_EQ(pipeline_of("flux-kontext-odd", unnamed), "FluxKontextPipeline");
  EXPECT_EQ(pipeline_of("flux-fill-odd", unnamed), "FluxPipeline");

  const auto alone = open_model(*open_model_files({.folder = unnamed, .published = model_folder("flux-odd")}));
  const std::vector<std::string> advice{"--image needs a --strength", "FLUX.1-Kontext-dev --transformer FILE"};
  EXPECT_TRUE(throws<InputError>([&] { alone->defaults({{"image", {Picture()}}}, Arguments({})); }, advice));
  const Json flags{{"transformer", unnamed.string()}, {"image", "photo.png"}};
  EXPECT_TRUE(throws<InputError>([&] { job_of("flux-odd", flags); }, advice));
}

// A Fill with no weights for the masked picture and the mask computes what dev does from the same picture.
TEST_F(FluxVariants, AFillFileIsKnownByItsChannelsAndTakesDevsLoras) {
  Arrays lora{{"transformer.x_embedder.lora_A.weight", {{2, 64}, Noise(1).draw(128)}},
              {"transformer.x_embedder.lora_B.weight", {{30, 2}, Noise(2).draw(60)}}};
  Json flags{
      {"image", "photo.png"},     {"strength", 1},           {"height", 32}, {"width", 48}, {"guidance_scale", 3},
      {"num_inference_steps", 2}, {"max_sequence_length", 8}};
  const Exact plain = latents_of(job_of("flux-odd", flags));
  flags["lora"] = write_safetensors(scratch_ / "lora", lora).string();
  const Exact adapted = latents_of(job_of("flux-odd", flags));
  EXPECT_GT(relative_error(adapted, plain), 0.05);

  flags["mask"] = "inputs/mask.png";
  const Arrays fill = dev_with_inputs(384);
  for (const fs::path& file : {write_safetensors(scratch_ / "a", fill), write_gguf(scratch_ / "b.gguf", fill)}) {
    flags["transformer"] = file.string();
    EXPECT_LE(relative_error(latents_of(job_of("flux-odd", flags)), adapted), 1e-5) << file;
    EXPECT_EQ(SingleFile({.folder = file}, known_families()).variant.repository, "black-forest-labs/FLUX.1-Fill-dev");
    const auto alone = open_model(*open_model_files({.folder = file, .published = model_folder("flux-odd")}));
    EXPECT_EQ(alone->defaults().guidance_scale, 30);
  }

  // The LoRAs of Canny and Depth have 128 input channels, which mean something else to Fill.
  lora["transformer.x_embedder.lora_A.weight"] = {{2, 128}, Noise(1).draw(256)};
  flags["lora"] = write_safetensors(scratch_ / "canny", lora).string();
  EXPECT_TRUE(throws<InputError>([&] { job_of("flux-odd", flags); }, {"x_embedder", "128"}));
}

TEST_F(FluxVariants, AFolderMayNameAPipelineThatStartsFromAPicture) {
  for (const auto& [model, stem] :
       {std::pair<std::string, std::string>{"flux-odd", "Flux"}, {"sd3-odd", "StableDiffusion3"}}) {
    for (const std::string kind : {"Img2Img", "Inpaint"}) {
      const fs::path folder = scratch_ / (stem + kind);
      fs::copy(model_folder(model), folder, fs::copy_options::recursive);
      edit_file(folder / "model_index.json", stem + "Pipeline", stem + kind + "Pipeline");
      Json flags{{"image", "photo.png"}, {"height", 32}, {"width", 48}};
      if (kind == "Inpaint") flags["mask"] = "inputs/mask.png";
      const Settings settings = job_of(folder, flags).plan.settings;
      EXPECT_EQ(std::tuple(settings.strength, settings.guidance_scale), std::tuple(0.6, 7.0)) << folder;
    }
  }
}

TEST(Flux, RefusesAFolderWhoseTokenizerIsOfAnotherKind) {
  const Scratch scratch;
  std::filesystem::copy(model_folder("flux-schnell-odd"), scratch / "model", std::filesystem::copy_options::recursive);
  std::filesystem::remove_all(scratch / "model/tokenizer");
  std::filesystem::copy(model_folder("z-image-odd") / "tokenizer", scratch / "model/tokenizer");
  const auto model = open_model(*open_model_files({.folder = scratch / "model"}));
  Listener nobody;
  Pipeline pipeline(model, {&open_device("cpu"), DType::f32}, nobody);
  EXPECT_TRUE(throws<InputError>([&] { pipeline.encode_prompts(std::array<std::string, 1>{}, {}, model->defaults()); },
                                 {"tokenizer.json", "byte-level", "CLIP"}));
}

}  // namespace
}  // namespace upslope::test

// Wan's first-and-last-frame models, and VACE.
//
// The stored jobs hold the points that are easily missed. FLF2V has a position table, and only the last of the last
// latent frame's four mask channels is set. In VACE, "text" is conditioned on a blank clip, and "short_clip" pads the
// control after embedding it. The masks' greys and colours are thresholded for the video but not for the mask's
// channels, and the clip's tenth frame moves the frames that those sample. "everything" has references in reverse
// order, letterboxed both ways, and cut before decoding.

#include "support/layouts.h"
#include "support/stored_jobs.h"
#include "upslope/io/layouts/single_file.h"

namespace upslope::test {
namespace {

Exact cpu_latents(const StoredJob& job) {
  return run_job(job.model, {&open_device("cpu"), DType::f32}, job.plan).values;
}

StoredJob vace_job(const std::string& changes = "{}") {
  return StoredJob::named("wan-vace-odd", "everything", changes);
}

TEST(WanVace, EqualsDiffusersWithEveryInput) {
  EXPECT_TRUE(Stored("wan-vace-odd").matches("everything.latents", cpu_latents(vace_job()), DType::f32, 1e-3));
}

MARK(long_tier);
TEST_P(WholeJob, WanVaceEqualsDiffusers) { expect_stored_results("wan-vace-odd"); }
MARK(long_tier);
TEST_P(WholeJob, WanBetweenTwoFramesEqualsDiffusers) {
  expect_stored_results("wan-flf2v-odd");
  expect_stored_results("wan-i2v-a14b-odd");
}

MARK(long_tier);
TEST_P(WholeJob, WanVariantsRunInLittleMemory) {
  expect_the_same_in_little_memory("wan-vace-odd", "everything");
  expect_the_same_in_little_memory("wan-flf2v-odd", "both_ends");
}
TEST_P(JobOnRanks, WanVace) { expect_the_same_in_every_mode("wan-vace-odd", {"everything", "short_clip"}); }
TEST_P(JobOnRanks, WanBetweenTwoFrames) { expect_the_same_in_every_mode("wan-flf2v-odd", {"both_ends"}); }

MARK(long_tier);
TEST(WanVace, StepCachesKeepTheControl) {
  const StoredJob job = vace_job(R"({"num_inference_steps": 12})");
  const Exact exact = cpu_latents(job);
  const double without_control =
      relative_error(cpu_latents(vace_job(R"({"num_inference_steps": 12, "conditioning_scale": 0})")), exact);
  for (const Shortcuts& shortcuts :
       {Shortcuts{.computed_share = 0.6}, Shortcuts{.use_teacache = true, .cache_threshold = 1.5},
        Shortcuts{.use_fbcache = true, .cache_threshold = 0.5}}) {
    StoredJob cached = job;
    cached.plan.settings.shortcuts = shortcuts;
    const double error = relative_error(cpu_latents(cached), exact);
    EXPECT_GT(error, 1e-5) << flags_for(shortcuts);
    EXPECT_LT(error, without_control / 2) << flags_for(shortcuts);
  }
}

TEST(WanVace, TakesItsShapeFromTheClipAlone) {
  const auto sizes = [](const std::string& inputs) {
    const Settings settings =
        vace_job(R"({"height": null, "width": null, "num_frames": null, "num_inference_steps": null)" + inputs + "}")
            .plan.settings;
    return std::tuple(settings.height, settings.width, settings.num_frames, settings.num_inference_steps);
  };
  EXPECT_EQ(sizes(""), std::tuple(352, 1088, 9, 50));
  EXPECT_EQ(sizes(R"(, "video": null, "mask": null)"), std::tuple(480, 832, 81, 50));
}

TEST(WanVariants, RefuseWhatTheyCannotUse) {
  for (const std::vector<std::string>& bad : std::vector<std::vector<std::string>>{
           {"wan-flf2v-odd", "both_ends", R"({"last_image": null})", "--last_image is missing"},
           {"wan-i2v-a14b-odd", "both_ends", R"({"num_frames": 1})", "a clip of one frame"},
           {"wan-i2v-odd", "frames_5", R"({"last_image": "photo.png"})", "has no such input"},
           {"wan-ti2v-odd", "image", R"({"last_image": "photo.png"})", "has no such input"},
           {"wan-ti2v-odd", "text", R"({"conditioning_scale": 1})", "is not a VACE model"},
           {"wan-vace-odd", "text", R"({"conditioning_scale": [1, 1, 1]})", "has 2 VACE blocks"},
           {"wan-vace-odd", "text", R"({"image": "photo.png"})", "has no such input"},
           {"wan-vace-odd", "one_mask", R"({"video": null})", "--mask has nothing to repaint"},
           {"wan-vace-odd", "one_mask", R"({"strength": 0.5})", "always starts from noise"}}) {
    EXPECT_TRUE(throws<InputError>([&] { StoredJob::named(bad[0], bad[1], bad[2]); }, {bad[3]})) << bad[2];
  }
}

class WanVariantFiles : public testing::Test {
 protected:
  static void expect_transformer_of(const std::string& model, const ModelFiles& files) {
    const Arrays exact = arrays_of(model, "transformer");
    EXPECT_TRUE(are_alike(taken_like(files, "transformer", exact), exact));
    const Json own = read_json_object(model_folder(model) / "transformer/config.json");
    const Config config = files.config("transformer");
    for (const char* key : {"_class_name", "vace_layers", "vace_in_channels", "pos_embed_seq_len"}) {
      EXPECT_EQ(config.json().value(key, Json()), own.value(key, Json())) << key;
    }
    EXPECT_EQ(files.index().text("_class_name", ""),
              Config(model_folder(model) / "model_index.json").text("_class_name", ""));
    EXPECT_NO_THROW(open_model(files));
  }

  static Arrays original(const std::string& model, const std::string& component = "transformer") {
    return in_layout("wan_transformer", arrays_of(model, component));
  }

  Scratch scratch_;
};

TEST_F(WanVariantFiles, OriginalFoldersAreKnownByTheirWeights) {
  write_wan_folder(scratch_ / "flf2v", "wan-flf2v-odd");
  const auto flf2v = open_model_files({scratch_ / "flf2v"});
  expect_transformer_of("wan-flf2v-odd", *flf2v);
  EXPECT_EQ(flf2v->config("scheduler").number("flow_shift", 0), 16);

  const fs::path vace = scratch_ / "vace";
  write_wan_folder(vace, "wan-vace-odd");
  for (const char* folder : {"high_noise_model", "low_noise_model"}) fs::remove_all(vace / folder);
  write_safetensors(vace / "diffusion_pytorch_model.safetensors", original("wan-vace-odd"));
  write_file(vace / "config.json",
             R"({"_class_name": "VaceWanModel", "dim": 18, "num_heads": 3, "vace_layers": [0, 2]})");
  expect_transformer_of("wan-vace-odd", *open_model_files({vace}));
}

TEST_F(WanVariantFiles, ComfyUisFilesAndGguf) {
  for (const std::string model : {"wan-flf2v-odd", "wan-vace-odd"}) {
    Arrays arrays = original(model);
    const fs::path comfyui = write_safetensors(scratch_ / model, prefixed("model.diffusion_model.", arrays));
    for (auto& [name, array] : arrays) {
      const Shape shape = array.shape;
      if (shape.rank() == 5) array.shape = {shape[0] * shape[1], shape[2], shape[3], shape[4]};
    }
    for (const fs::path& file : {comfyui, write_gguf(scratch_ / (model + ".gguf"), arrays)}) {
      expect_transformer_of(model, *open_model_files({model_folder(model), {{"transformer", file}}}));
    }
  }
}

TEST_F(WanVariantFiles, OneFileNamesTheRepositoryOfItsOtherParts) {
  for (const auto& [model, repository] : {std::pair{"wan-flf2v-odd", "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers"},
                                          {"wan-vace-odd", "Wan-AI/Wan2.1-VACE-14B-diffusers"}}) {
    const fs::path file = write_safetensors(scratch_ / model, original(model));
    EXPECT_EQ(SingleFile({file}, known_families()).variant.repository, repository);
    const fs::path own = model_folder(model) / "transformer/diffusion_pytorch_model.safetensors";
    expect_transformer_of(model, *open_model_files({.folder = own, .published = model_folder(model)}));
  }
}

TEST_F(WanVariantFiles, ATransformerMakesAPlainFolderVaceAndBack) {
  const fs::path plain = scratch_ / "plain";
  fs::copy(model_folder("wan-vace-odd"), plain, fs::copy_options::recursive);
  Arrays arrays = original("wan-vace-odd", "transformer_2");
  const fs::path vace = write_safetensors(scratch_ / "vace", arrays);
  std::erase_if(arrays, [](const auto& entry) { return entry.first.starts_with("vace_"); });
  const auto without =
      open_model_files({plain, {{"transformer", write_safetensors(scratch_ / "t2v", arrays)}, {"transformer_2", ""}}});
  EXPECT_EQ(without->index().text("_class_name", ""), "WanPipeline");
  EXPECT_TRUE(open_model(*without)->own_inputs().empty());

  write_file(plain / "model_index.json", without->index().json().dump());
  write_file(plain / "transformer/config.json", without->config("transformer").json().dump());
  const auto with = open_model_files({plain, {{"transformer", vace}}});
  EXPECT_EQ(with->index().text("_class_name", ""), "WanVACEPipeline");
  EXPECT_EQ(with->config("transformer").indices("vace_layers"), (std::vector<int64_t>{0, 1}));
}

TEST_F(WanVariantFiles, APlainLoraLeavesVacesBlocksAlone) {
  Arrays expected = arrays_of("wan-vace-odd", "transformer");
  for (float& value : expected.at("blocks.1.attn1.to_q.weight").values) value += 1;
  const Arrays lora{{"lora_unet_blocks_1_self_attn_q.lora_down.weight", {{1, 18}, std::vector<float>(18, 1)}},
                    {"lora_unet_blocks_1_self_attn_q.lora_up.weight", {{18, 1}, std::vector<float>(18, 1)}}};
  const auto files =
      open_model_files({model_folder("wan-vace-odd"), {}, {{write_safetensors(scratch_ / "lora", lora)}}});
  EXPECT_TRUE(are_alike(taken_like(*files, "transformer", expected), expected, 1e-6));
}

TEST(WanVariants, DownloadClipOnlyIfTheyTakePictures) {
  const auto components = [](const char* config) {
    return names_in(known_families()[0].tables.original.value().downloads(
        {[](const std::string& file) { return file == "config.json"; },
         [&](const std::string& file) { return Config(Json::parse(config), file); }}));
  };
  EXPECT_EQ(components(R"({"_class_name": "VaceWanModel", "in_dim": 16})"),
            (Names{"text_encoder", "transformer", "vae"}));
  EXPECT_EQ(components(R"({"_class_name": "WanModel", "in_dim": 36})"),
            (Names{"image_encoder", "text_encoder", "transformer", "vae"}));
}

}  // namespace
}  // namespace upslope::test

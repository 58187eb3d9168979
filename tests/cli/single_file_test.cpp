#include "upslope/io/layouts/single_file.h"

#include "cli/program.h"
#include "support/layouts.h"
#include "support/marks.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component_files.h"

namespace upslope::test {
namespace {

class OneFile : public Program {
 protected:
  /// Runs `generate` with no network, and with caches of its own.
  Subprocess::Outcome generate(const fs::path& model, const Words& flags) const {
    return run(
        Words{"generate", "--model", model, "--device", "cpu", "--prompt", "a red ball!", "--width", "48", "--height",
              "32", "--num_inference_steps", "3", "--max_sequence_length", "16", "--output", "made.safetensors"} +
            flags,
        {"HF_HUB_OFFLINE=1", "HF_HUB_CACHE=" + (here_ / "cache").string(),
         "MODELSCOPE_CACHE=" + (here_ / "other").string()});
  }

  Exact made(const fs::path& model, const Words& flags) const {
    fs::remove(here_ / "made.safetensors");
    const auto outcome = generate(model, flags);
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    return tensor_in("made.safetensors", "video");
  }

  testing::AssertionResult refused(const fs::path& model, const Words& flags, const Words& message) const {
    const auto outcome = generate(model, flags);
    if (outcome.status != 2) return testing::AssertionFailure() << "exit " << outcome.status << ": " << outcome.errors;
    return contains_all(outcome.errors, message);
  }

  std::string file(const Arrays& arrays) { return write_safetensors(here_ / std::to_string(++files_), arrays); }

  /// Flags that name these components and tokenizers in a tiny model's folder.
  static Words from(const std::string& model, const Words& components) {
    Words flags;
    for (const std::string& component : components)
      flags = flags + Words{"--" + component, model_folder(model) / component};
    return flags;
  }

  /// Returns a tiny model's transformer file in place. It needs its config beside it, since its heads are not the
  /// published size.
  static fs::path transformer_of(const std::string& model) {
    const fs::path single = model_folder(model) / "transformer/diffusion_pytorch_model.safetensors";
    return fs::exists(single) ? single : fs::path(single.string() + ".index.json");
  }

  fs::path copy_of(const std::string& model, const std::string& name) const {
    fs::create_directories((here_ / name).parent_path());
    fs::copy(model_folder(model), here_ / name, fs::copy_options::recursive);
    return here_ / name;
  }

  /// Puts a tiny model in Hugging Face's cache as `repository`, which is ORG--NAME.
  fs::path cache(const std::string& model, const std::string& repository) const {
    const std::string commit(40, 'a');
    const std::string root = "cache/models--" + repository;
    fs::create_directories(here_ / root / "refs");
    write_file(here_ / root / "refs/main", commit);
    return copy_of(model, root + "/snapshots/" + commit);
  }

  const Words clip_{"--num_frames", "5"};
  int files_ = 0;
};

TEST_F(OneFile, EachVariantRunsFromFlagsWithItsPublishedSchedule) {
  struct Case {
    std::string model;
    Words components;
    Words flags;
    Words schedule;  // These flags give the tiny folder the published schedule.
  };
  const Words image = clip_ + Words{"--image", data("photo.png")};
  const Words two_encoders{"text_encoder_2", "tokenizer_2"};
  for (const Case& each : std::vector<Case>{{"wan-odd", {}, clip_, {"--flow_shift", "3"}},
                                            {"wan-i2v-odd", {"image_encoder"}, image, {}},
                                            {"wan-ti2v-odd", {}, image, {"--flow_shift", "5"}},
                                            {"wan-a14b-odd", {"transformer_2"}, clip_, {"--flow_shift", "12"}},
                                            {"flux-odd", two_encoders, {}, {}},
                                            {"flux-schnell-odd", two_encoders, {}, {}},
                                            {"sd3-odd", {"text_encoder_2", "text_encoder_3", "tokenizer_3"}, {}, {}}}) {
    const Words components = from(each.model, each.components + Words{"vae", "text_encoder", "tokenizer"});
    EXPECT_EQ(made(transformer_of(each.model), components + each.flags),
              made(model_folder(each.model), each.flags + each.schedule))
        << each.model;
  }
}

TEST_F(OneFile, TheBundledModelIsKnownByItsSizes) {
  const std::string gguf =
      write_gguf(here_ / "wan.gguf", in_layout("wan_transformer", arrays_of("wan-shapes", "transformer")));
  EXPECT_LE(relative_error(made(gguf, clip_), made(model_folder("wan-shapes"), clip_)), 1e-5);
}

TEST_F(OneFile, OnlyTheComponentsThatAFileLacksComeFromTheHub) {
  const std::string model = "flux-odd";
  Arrays all = prefixed("model.diffusion_model.", in_layout("flux", arrays_of(model, "transformer")));
  all.merge(prefixed("vae.", in_layout("image_vae", arrays_of(model, "vae"))));
  all.merge(prefixed("text_encoders.clip_l.transformer.", arrays_of(model, "text_encoder")));
  const std::string path = file(all);
  EXPECT_TRUE(refused(path, {},
                      {"FLUX.1-dev", "--text_encoder_2 FILE --tokenizer FILE --tokenizer_2 FILE,", "HF_HUB_OFFLINE"}));

  const fs::path cached = cache(model, "black-forest-labs--FLUX.1-dev");
  for (const char* name :
       {"transformer/diffusion_pytorch_model", "vae/diffusion_pytorch_model", "text_encoder/model"}) {
    EXPECT_TRUE(fs::remove(cached / (std::string(name) + ".safetensors")));
  }
  EXPECT_LE(relative_error(made(path, {}), made(model_folder(model), {})), 1e-5);

  const auto files =
      open_model_files({.folder = path, .tokenizers = {{"tokenizer", cached / "tokenizer"}}, .published = cached});
  EXPECT_EQ(files->sources().size(), 2);
  EXPECT_EQ(
      files->files(),
      (std::vector<fs::path>{path, cached / "text_encoder_2/config.json", cached / "text_encoder_2/model.safetensors",
                             cached / "tokenizer_2/tokenizer.json", cached / "tokenizer_2/tokenizer_config.json"}));
}

// The file has its authors' names. The tiny model stands in the cache for the published one, and has its schedule.
MARK(long_tier);
TEST_F(OneFile, EachModelWithAQwenEncoderRunsAsItsFolderDoes) {
  struct Case {
    std::string model;
    std::string layout;
    std::string name;
    std::string repository;
    Words flags{};
  };
  const Words picture{"--image", data("photo.png")};
  for (const Case& each : std::vector<Case>{
           {"z-image-odd", "z_image", "z_image_turbo_bf16", "Tongyi-MAI--Z-Image-Turbo"},
           {"klein-odd", "flux2", "flux-2-klein-base-4b", "black-forest-labs--FLUX.2-klein-base-4B"},
           {"qwen-edit-2511-odd", "qwen_image", "qwen_image_edit_2511", "Qwen--Qwen-Image-Edit-2511", picture},
           {"qwen-image21-odd", "qwen_image21", "qwen_image_2.1", "Qwen--Qwen-Image-2.1", {"--width", "64"}},
           {"krea2-odd", "krea2", "raw", "krea--Krea-2-Raw"}}) {
    SCOPED_TRACE(each.model);
    const fs::path path =
        write_gguf(here_ / (each.name + ".gguf"), in_layout(each.layout, arrays_of(each.model, "transformer")));
    const fs::path cached = cache(each.model, each.repository);
    write_file(cached / "scheduler/scheduler_config.json",
               SingleFile({path}, known_families()).variant.scheduler.dump());
    const Exact exact = made(cached, each.flags);
    fs::remove(cached / "transformer/diffusion_pytorch_model.safetensors");
    EXPECT_LE(relative_error(made(path, each.flags), exact), 1e-5);

    Words files{"--tokenizer", cached / (fs::exists(cached / "processor") ? "processor" : "tokenizer")};
    for (const std::string component : {"vae", "text_encoder"}) {
      files = files + Words{"--" + component, here_ / component};
      fs::rename(cached / component / (weights_file_stem(component) + ".safetensors"), here_ / component);
    }
    EXPECT_LE(relative_error(made(cached, files + each.flags + Words{"--transformer", path}), exact), 1e-5);
  }
}

TEST_F(OneFile, AModelWithAQwenEncoderRunsFromFlagsAlone) {
  const std::string model = "z-image-odd";
  EXPECT_EQ(made(transformer_of(model), from(model, {"vae", "text_encoder", "tokenizer"})),
            made(model_folder(model), {"--flow_shift", "6"}));
}

TEST_F(OneFile, EachSd3NamesItsOwnRepository) {
  for (const auto& [model, repository] : {std::pair{"sd3-odd", "stabilityai/stable-diffusion-3-medium-diffusers"},
                                          {"sd35-odd", "stabilityai/stable-diffusion-3.5-medium"}}) {
    const SingleFile single(
        {.folder = file(in_layout("sd3", arrays_of(model, "transformer"))), .components = {{"text_encoder_3", ""}}},
        known_families());
    EXPECT_EQ(single.variant.repository, repository);
    EXPECT_EQ(single.missing,
              (std::set<std::string>{"text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "vae"}));
  }
}

TEST_F(OneFile, WhatCannotRunIsNamedBeforeAnythingIsFetched) {
  EXPECT_TRUE(refused(file(arrays_of("flux-odd", "vae")), {}, {"an image VAE", "no transformer"}));
  EXPECT_TRUE(refused(data("loras/musubi.safetensors"), {}, {"a LoRA", "--lora"}));
  EXPECT_TRUE(refused("models/absent.gguf", {}, {"is no file"}));
  EXPECT_TRUE(refused(transformer_of("flux-odd"), from("wan-odd", {"vae"}), {"a Wan VAE", "--vae"}));

  Arrays canny = arrays_of("flux-odd", "transformer");
  canny["x_embedder.weight"] = {{30, 128}, std::vector<float>(size_t{30} * 128)};
  EXPECT_TRUE(refused(file(canny), {}, {"128 channels", "control"}));
  Arrays sparse = arrays_of("wan-odd", "transformer");
  sparse["blocks.0.to_gate_compress.bias"] = sparse.at("patch_embedding.bias");
  EXPECT_TRUE(refused(file(sparse), {}, {"to_gate_compress", "sparse attention"}));
}

TEST_F(OneFile, ATokenizerMustBeItsEncoders) {
  const fs::path flux = model_folder("flux-odd");
  EXPECT_TRUE(refused(flux, {"--tokenizer", flux / "tokenizer_2"}, {"a T5 tokenizer", "is a CLIP", "--tokenizer"}));
  EXPECT_TRUE(refused(flux, {"--tokenizer_3", flux / "tokenizer_2"}, {"--tokenizer_3 cannot be used"}));
  EXPECT_TRUE(refused(flux, {"--tokenizer_2", transformer_of("flux-odd")}, {"holds no tokenizer"}));
}

TEST_F(OneFile, AFilesVariantWinsOverTheFolders) {
  for (const auto& [model, other] : {std::pair{"flux-odd", "flux-schnell-odd"}, {"flux-schnell-odd", "flux-odd"}}) {
    const Words flags = from(model, {"transformer", "vae", "text_encoder", "text_encoder_2"});
    EXPECT_EQ(made(model_folder(other), flags), made(model_folder(model), {})) << model;
  }
  const auto shift = [](const std::string& folder, const std::string& model, const Words& components) {
    ModelRequest request{model_folder(folder)};
    for (const std::string& component : components) request.components[component] = model_folder(model) / component;
    return open_model_files(request)->config("scheduler").number("flow_shift", 0);
  };
  EXPECT_EQ(shift("wan-odd", "wan-a14b-odd", {"transformer", "transformer_2"}), 12);
  EXPECT_EQ(shift("wan-i2v-odd", "wan-ti2v-odd", {"transformer", "vae"}), 5);
  EXPECT_EQ(shift("wan-a14b-odd", "wan-a14b-odd", {"transformer", "transformer_2"}), 3);
}

TEST_F(OneFile, EitherOfWansTransformersRunsAlone) {
  const fs::path folder = copy_of("wan-a14b-odd", "model");
  const auto set = [&](const char* key, const Json& value) {
    Json index = read_json_object(folder / "model_index.json");
    index[key] = value;
    write_file(folder / "model_index.json", index.dump());
  };
  const Json absent = Json::array({nullptr, nullptr});
  const Words second = clip_ + Words{"--guidance_scale_2", "6"};
  set("boundary_ratio", 1.0);
  const Exact low = made(folder, clip_);
  const Exact guided = made(folder, second);
  EXPECT_EQ(made(model_folder("wan-a14b-odd"), clip_ + Words{"--transformer", "none"}), low);
  set("boundary_ratio", 0.001);
  const Exact high = made(folder, clip_);

  const Json present = read_json_object(folder / "model_index.json")["transformer_2"];
  set("transformer_2", absent);
  EXPECT_TRUE(refused(folder, clip_, {"--transformer_2 none"}));
  set("boundary_ratio", 0);
  EXPECT_EQ(made(folder, clip_), high);

  set("transformer_2", present);
  set("transformer", absent);
  set("boundary_ratio", 1.0);
  fs::remove_all(folder / "transformer");
  EXPECT_EQ(made(folder, clip_), low);
  EXPECT_EQ(made(folder, second), guided);

  write_wan_folder(here_ / "own", "wan-a14b-odd");
  fs::remove_all(here_ / "own/high_noise_model");
  EXPECT_LE(relative_error(made(here_ / "own", clip_ + Words{"--flow_shift", "3"}), low), 1e-5);
}

// Attention is causal, so positions past a prompt's end change nothing.
TEST_F(OneFile, LongClipGivesWhatItsFirstPositionsDo) {
  for (const std::string model : {"sd3-odd", "flux-odd"}) {
    Arrays clip = arrays_of(model, "text_encoder");
    const Exact exact = made(model_folder(model), {"--text_encoder", file(clip)});
    Array& positions = clip.at("text_model.embeddings.position_embedding.weight");
    positions.shape = {248, positions.shape[1]};
    positions.values.resize(static_cast<size_t>(positions.shape.count()), 0.5);
    EXPECT_LE(relative_error(made(model_folder(model), {"--text_encoder", file(clip)}), exact), 1e-5) << model;
  }
}

}  // namespace
}  // namespace upslope::test

#include "support/layouts.h"

#include "upslope/core/error.h"
#include "upslope/io/json.h"

namespace upslope::test {
namespace {

/// Checks that `config` has `keys`, and that each of its values equals the one in the tiny model's `file`.
testing::AssertionResult agrees(const Config& config, const fs::path& file, const std::vector<std::string>& keys = {}) {
  const Json exact = read_json_object(file);
  for (const std::string& key : keys) {
    if (!config.has(key)) return testing::AssertionFailure() << config.origin() << " lacks " << key;
  }
  for (const auto& [key, value] : config.json().items()) {
    const Json wanted = exact.value(key, Json());
    const bool both_absent = value == Json::array({nullptr, nullptr}) && wanted.is_null();
    if (value != wanted && !both_absent) {
      return testing::AssertionFailure() << file << ": " << key << " is " << value;
    }
  }
  return testing::AssertionSuccess();
}

void expect_same_component(const ModelFiles& files, const std::string& model, const std::string& component) {
  SCOPED_TRACE(model + " " + component);
  const Arrays exact = arrays_of(model, component);
  EXPECT_TRUE(files.has(component));
  EXPECT_TRUE(are_alike(taken_like(files, component, exact), exact));
  EXPECT_TRUE(agrees(files.config(component), model_folder(model) / component / "config.json"));
}

class Layouts : public testing::Test {
 protected:
  fs::path file(const Arrays& arrays) { return write_safetensors(scratch_ / std::to_string(++files_), arrays); }
  fs::path file(const std::string& layout, const std::string& model, const std::string& component) {
    return file(in_layout(layout, arrays_of(model, component)));
  }

  static std::shared_ptr<const ModelFiles> open(const std::string& model, const std::string& component,
                                                const fs::path& path) {
    return open_model_files({model_folder(model), {{component, path}}});
  }

  static testing::AssertionResult refuses(const std::string& model, const std::string& component, const fs::path& path,
                                          const std::vector<std::string>& message) {
    return throws<InputError>([&] { open(model, component, path); }, message);
  }

  Scratch scratch_;
  int files_ = 0;
};

TEST_F(Layouts, SingleFilesGiveDiffusersWeightsAndConfigs) {
  for (const auto& [layout, model, component] :
       std::vector<std::array<std::string, 3>>{{"flux", "flux-odd", "transformer"},
                                               {"z_image", "z-image-odd", "transformer"},
                                               {"flux2", "klein-odd", "transformer"},
                                               {"flux2", "klein-distilled-odd", "transformer"},
                                               {"qwen_image", "qwen-edit-2511-odd", "transformer"},
                                               {"qwen_image21", "qwen-image21-odd", "transformer"},
                                               {"krea2", "krea2-odd", "transformer"},
                                               {"krea2", "krea2-turbo-odd", "transformer"},
                                               {"image_vae", "flux-odd", "vae"},
                                               {"gguf_t5", "flux-odd", "text_encoder_2"},
                                               {"sd3", "sd3-odd", "transformer"},
                                               {"sd3", "sd35-odd", "transformer"},
                                               {"wan_transformer", "wan-i2v-odd", "transformer"},
                                               {"wan_transformer", "wan-a14b-odd", "transformer_2"},
                                               {"wan_vae", "wan-i2v-odd", "vae"},
                                               {"wan2_2_vae", "wan-ti2v-odd", "vae"},
                                               {"wan_t5", "wan-odd", "text_encoder"},
                                               {"gguf_t5", "wan-odd", "text_encoder"},
                                               {"wan_clip", "wan-i2v-odd", "image_encoder"}}) {
    const Arrays own = arrays_of(model, component);
    const Arrays other = in_layout(layout, own);
    for (const fs::path& path :
         {file(own), file(other), write_gguf(scratch_ / "gguf.safetensors", other), model_folder(model) / component}) {
      expect_same_component(*open(model, component, path), model, component);
    }
  }
}

TEST_F(Layouts, AnIndexNamesShards) {
  const fs::path index = model_folder("wan-odd") / "vae/diffusion_pytorch_model.safetensors.index.json";
  expect_same_component(*open("wan-ti2v-odd", "vae", index), "wan-odd", "vae");
}

TEST_F(Layouts, OneFileServesEveryComponentOfAFolderWithNoWeights) {
  const std::string model = "sd3-odd";
  const Arrays all = as_stability_file(model);
  ModelRequest request{scratch_ / "model"};
  fs::copy(model_folder(model), request.folder, fs::copy_options::recursive);
  const fs::path path = file(all);
  for (const std::string component : {"transformer", "vae", "text_encoder", "text_encoder_2", "text_encoder_3"}) {
    request.components[component] = path;
    fs::remove_all(request.folder / component);
    fs::create_directory(request.folder / component);
    fs::copy(model_folder(model) / component / "config.json", request.folder / component);
  }
  const auto files = open_model_files(request);
  for (const auto& entry : request.components) expect_same_component(*files, model, entry.first);

  EXPECT_TRUE(
      refuses("flux-odd", "transformer", path, {"an SD3 transformer", "an image VAE", "is a FLUX.1 transformer"}));
}

TEST_F(Layouts, Sd3HasTheIdentityForTheProjectionOfAClipLFile) {
  const std::string name = "text_projection.weight";
  Arrays without = arrays_of("sd3-odd", "text_encoder");
  without.erase(name);
  Arrays openais = without;
  Arrays exact = without;
  openais[name] = exact[name] = {{14, 14}, std::vector<float>(size_t{14} * 14, 0.5)};
  for (size_t i = 0; i < exact[name].values.size(); ++i) exact[name].values[i] = i % 15 == 0 ? 1 : 0;
  for (const fs::path& path :
       {file(openais), file(without), file(prefixed("text_encoders.clip_l.transformer.", openais))}) {
    EXPECT_TRUE(are_alike(taken_like(*open("sd3-odd", "text_encoder", path), "text_encoder", exact), exact));
  }
  expect_same_component(*open("sd3-odd", "text_encoder", model_folder("sd3-odd") / "text_encoder"), "sd3-odd",
                        "text_encoder");
}

TEST_F(Layouts, SizesComeFromShapesWhereTheConfigDisagrees) {
  expect_same_component(*open("flux-odd", "transformer", file("flux", "flux-schnell-odd", "transformer")),
                        "flux-schnell-odd", "transformer");
  expect_same_component(*open("sd3-odd", "transformer", file("sd3", "sd35-odd", "transformer")), "sd35-odd",
                        "transformer");
  expect_same_component(*open("sd35-odd", "transformer", file("sd3", "sd3-odd", "transformer")), "sd3-odd",
                        "transformer");
  expect_same_component(*open("wan-ti2v-odd", "vae", file("wan_vae", "wan-i2v-odd", "vae")), "wan-i2v-odd", "vae");

  const Config t5 =
      open("wan-i2v-odd", "text_encoder", file("wan_t5", "wan-odd", "text_encoder"))->config("text_encoder");
  const Config own(model_folder("wan-odd") / "text_encoder/config.json");
  for (const char* key : {"vocab_size", "d_model", "d_kv", "d_ff", "num_heads", "num_layers"}) {
    EXPECT_EQ(t5.size(key, 0), own.size(key, 1)) << key;
  }

  const Config wide =
      open("wan-odd", "transformer", file("wan_transformer", "wan-shapes", "transformer"))->config("transformer");
  EXPECT_EQ(wide.size("attention_head_dim", 0), 128);
  EXPECT_EQ(wide.size("num_attention_heads", 0), 2);
  EXPECT_TRUE(
      refuses("wan-shapes", "transformer", file("wan_transformer", "wan-odd", "transformer"), {"42 wide", "heads"}));
}

TEST_F(Layouts, AWanIndexFollowsItsTransformers) {
  const fs::path text_to_video = file("wan_transformer", "wan-a14b-odd", "transformer");
  const auto from_text = open("wan-i2v-odd", "transformer", text_to_video);
  EXPECT_EQ(from_text->index().text("_class_name", ""), "WanPipeline");
  EXPECT_FALSE(from_text->has("image_encoder"));
  EXPECT_EQ(open("wan-odd", "transformer_2", text_to_video)->index().number("boundary_ratio", 0), 0.875);
  EXPECT_FALSE(open("wan-a14b-odd", "transformer_2", {})->index().has("boundary_ratio"));
  EXPECT_TRUE(
      refuses("wan-odd", "transformer", file("wan_transformer", "wan-i2v-odd", "transformer"), {"--image_encoder"}));

  const fs::path distilled = scratch_ / "distilled";
  fs::copy(model_folder("wan-odd"), distilled, fs::copy_options::recursive);
  edit_file(distilled / "model_index.json", "WanPipeline", "WanDMDPipeline");
  EXPECT_EQ(open_model_files({distilled, {{"transformer", text_to_video}}})->index().text("_class_name", ""),
            "WanDMDPipeline");
}

TEST_F(Layouts, WansOwnFoldersGiveWhatDiffusersConversionsHave) {
  for (const auto& [model, shift] :
       std::map<std::string, double>{{"wan-i2v-odd", 3}, {"wan-a14b-odd", 12}, {"wan-ti2v-odd", 5}}) {
    const fs::path exact = model_folder(model);
    write_wan_folder(scratch_ / model, model);
    const auto files = open_model_files({scratch_ / model});
    for (const std::string& component : replaceable_components) {
      EXPECT_EQ(files->has(component), fs::exists(exact / component)) << model << ' ' << component;
      if (files->has(component)) expect_same_component(*files, model, component);
    }
    const Config index(exact / "model_index.json");
    EXPECT_EQ(files->index().text("_class_name", ""), index.text("_class_name", "?"));
    EXPECT_EQ(files->index().number("boundary_ratio", 0), index.number("boundary_ratio", 0));
    EXPECT_EQ(files->index().flag("expand_timesteps", false), index.flag("expand_timesteps", false));
    EXPECT_EQ(files->config("scheduler").number("flow_shift", 0), shift);
    EXPECT_EQ(files->tokenizer("tokenizer").encode("a red ball"), Tokenizer(exact / "tokenizer").encode("a red ball"));
    if (files->has("image_processor")) {
      EXPECT_TRUE(agrees(files->config("image_processor"), exact / "image_processor/preprocessor_config.json",
                         {"size", "image_std"}));
    }
  }
}

TEST_F(Layouts, APipelineWithASimilarNameGetsNoFamilysTables) {
  const fs::path folder = scratch_ / "model";
  fs::copy(model_folder("flux-odd"), folder, fs::copy_options::recursive);
  edit_file(folder / "model_index.json", "FluxPipeline", "FluxNextPipeline");
  edit_file(folder / "model_index.json", "FluxTransformer2DModel", "FluxNextTransformer2DModel");
  const ModelRequest request{folder, {{"transformer", file("flux", "flux-odd", "transformer")}}};
  EXPECT_TRUE(throws<InputError>([&] { open_model_files(request); }, {"FluxNextPipeline", "supports only"}));

  KnownFamilies known = known_families();
  known.push_back({"Next", {"FluxNextPipeline"}, {}});
  const auto weights = open_model_files(request, known)->weights("transformer");
  EXPECT_TRUE(weights->has("img_in.weight"));
  EXPECT_FALSE(weights->has("x_embedder.weight"));
}

TEST_F(Layouts, AFamilyInDiffusersLayoutNeedsNoTables) {
  const std::string model = "flux-odd";
  const fs::path folder = scratch_ / "model";
  fs::copy(model_folder(model), folder, fs::copy_options::recursive);
  edit_file(folder / "model_index.json", "FluxPipeline", "PlainPipeline");
  edit_file(folder / "model_index.json", "FluxTransformer2DModel", "PlainTransformer");
  KnownFamilies known = known_families();
  known.push_back({"Plain", {"PlainPipeline"}, {}});
  const auto own = open_model_files({folder}, known);
  for (const char* component : {"transformer", "vae", "text_encoder", "text_encoder_2"}) {
    expect_same_component(*own, model, component);
  }

  // A shared encoder is known by its class, and so comes in any of its layouts.
  Arrays exact = arrays_of(model, "transformer");
  Array& bias = exact.at("proj_out.bias");
  const fs::path lora = file({{"transformer.proj_out.diff_b", bias}});
  const auto replaced = open_model_files(
      {folder, {{"transformer", file(exact)}, {"text_encoder_2", file("gguf_t5", model, "text_encoder_2")}}, {{lora}}},
      known);
  for (float& value : bias.values) value *= 2;
  EXPECT_TRUE(are_alike(taken_like(*replaced, "transformer", exact), exact));
  expect_same_component(*replaced, model, "text_encoder_2");
}

TEST_F(Layouts, GgufMayMergeOrDropAxes) {
  Arrays arrays = in_layout("wan_transformer", arrays_of("wan-odd", "transformer"));
  arrays.at("patch_embedding.weight").shape = {42 * 16, 1, 2, 2};
  arrays.at("head.modulation").shape = {2, 42};
  expect_same_component(*open("wan-odd", "transformer", write_gguf(scratch_ / "wan", arrays)), "wan-odd",
                        "transformer");
}

TEST_F(Layouts, FusedWeightsAreCutWhilePacked) {
  const Arrays exact = arrays_of("flux-odd", "transformer");
  const auto files = open(
      "flux-odd", "transformer",
      write_safetensors(scratch_ / "fp8", prefixed("model.diffusion_model.", in_layout("flux", exact)), Packing::fp8));
  // The bound is one step of a 3-bit mantissa.
  EXPECT_TRUE(are_alike(taken_like(*files, "transformer", exact), exact, 1.0 / 8));
  for (const char* name : {"single_transformer_blocks.0.proj_mlp.weight", "norm_out.linear.weight"}) {
    EXPECT_EQ(files->weights("transformer")->take(name, exact.at(name).shape).slices().back().encoding,
              Encoding::fp8_e4m3);
  }
}

TEST_F(Layouts, LeftoversAreDroppedAndOtherTensorsReported) {
  const Array one{{1}, {1}};
  Arrays clip = arrays_of("flux-odd", "text_encoder");
  for (const char* name : {"logit_scale", "text_model.embeddings.position_ids", "text_projection.weight",
                           "vision_model.embeddings.class_embedding"}) {
    clip[name] = one;
  }
  expect_same_component(*open("flux-odd", "text_encoder", file(clip)), "flux-odd", "text_encoder");
  Arrays t5 = arrays_of("wan-odd", "text_encoder");
  t5["spiece_model"] = t5["scaled_fp8"] = one;
  t5["encoder.embed_tokens.weight"] = t5.at("shared.weight");
  expect_same_component(*open("wan-odd", "text_encoder", file(t5)), "wan-odd", "text_encoder");

  const Arrays exact = arrays_of("wan-odd", "transformer");
  for (const std::string stray :
       {"model.diffusion_model.vace_blocks.0.weight", "model.diffusion_model.blocks.0.gate", "stray.bias", "tokens"}) {
    Arrays wan = prefixed("model.diffusion_model.", in_layout("wan_transformer", exact));
    wan[stray] = stray == "tokens" ? Array{{1, 2}, {1, 1}} : one;
    const auto files = open("wan-odd", "transformer", file(wan));
    EXPECT_TRUE(throws<InputError>([&] { taken_like(*files, "transformer", exact); }, {stray, "no place"}));
  }
}

TEST_F(Layouts, WhatTrainingAndMergingLeaveIsDroppedBehindAnyPrefix) {
  const Arrays exact = arrays_of("flux-odd", "transformer");
  const Array matrix{{2, 2}, {1, 2, 3, 4}};
  for (const std::string prefix : {"", "model.diffusion_model.", "module._orig_mod."}) {
    Arrays arrays = in_layout("flux", exact);
    for (const char* name : {"double_blocks.0.img_attn.qkv.lora_up.weight", "img_in.lora_A.default.weight",
                             "img_in.diff", "pe_embedder.freqs_cos"}) {
      arrays[name] = matrix;
    }
    arrays["img_in.alpha"] = {{}, {1}};
    arrays = prefixed(prefix, arrays);
    arrays["model_ema.img_in.weight"] = arrays["state.0.exp_avg_sq"] = matrix;
    arrays["global_step"] = {{1}, {1}};
    arrays["model_sampling.sigmas"] = {{2}, {1, 0}};
    const auto files = open("flux-odd", "transformer", file(arrays));
    expect_same_component(*files, "flux-odd", "transformer");
    ASSERT_EQ(files->warnings().size(), 1);
    EXPECT_TRUE(contains_all(files->warnings()[0], {"6 tensors", "left over"}));
  }
}

TEST_F(Layouts, AFileOfTheWrongKindIsNamed) {
  const fs::path vae = file("wan_vae", "wan-i2v-odd", "vae");
  EXPECT_TRUE(refuses("wan-odd", "transformer", vae, {vae, "seems to hold a Wan VAE", "--transformer"}));
  EXPECT_TRUE(refuses("flux-odd", "vae", vae, {"a Wan VAE", "is an image VAE"}));
  EXPECT_TRUE(refuses("flux-odd", "text_encoder", file("gguf_t5", "flux-odd", "text_encoder_2"), {"T5", "CLIP"}));
  EXPECT_TRUE(
      refuses("wan-odd", "text_encoder", file("gguf_t5", "flux-odd", "text_encoder_2"), {"hold T5", "is umT5"}));
  EXPECT_TRUE(refuses("sd3-odd", "text_encoder", model_folder("sd3-odd") / "text_encoder_2", {"18 wide", "14 wide"}));
  EXPECT_TRUE(refuses("wan-odd", "transformer", data("loras/musubi.safetensors"), {"a LoRA", "--lora"}));
  EXPECT_TRUE(refuses("wan-odd", "vae", data("formats/plain.pth"), {"no part that Upslope knows", "bf16"}));
  EXPECT_TRUE(refuses("wan-odd", "text_encoder_2", vae, {"WanPipeline", "--text_encoder_2"}));
  EXPECT_TRUE(refuses("wan-odd", "vae", scratch_ / "absent", {"absent cannot be read"}));
}

TEST_F(Layouts, MissingOrMisshapenTensorsAreNeverMoreThanAnInputError) {
  for (const auto& [layout, model, component] :
       std::vector<std::array<std::string, 3>>{{"flux", "flux-schnell-odd", "transformer"},
                                               {"flux2", "klein-distilled-odd", "transformer"},
                                               {"krea2", "krea2-turbo-odd", "transformer"},
                                               {"wan_clip", "wan-i2v-odd", "image_encoder"},
                                               {"gguf_t5", "wan-odd", "text_encoder"}}) {
    const Arrays exact = arrays_of(model, component);
    const Arrays whole = in_layout(layout, exact);
    for (const auto& entry : whole) {
      Arrays arrays = whole;
      arrays.erase(entry.first);
      if (files_ % 3 > 0) arrays[entry.first] = files_ % 3 == 1 ? Array{{}, {1}} : Array{{0, 3}, {}};
      const fs::path path = file(arrays);
      EXPECT_THROW(taken_like(*open(model, component, path), component, exact), InputError) << entry.first;
      fs::remove(path);
    }
  }
}

}  // namespace
}  // namespace upslope::test

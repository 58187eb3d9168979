#include "cli/program.h"
#include "support/layouts.h"
#include "support/marks.h"

namespace upslope::test {
namespace {

/// Each job is compared with the same weights in diffusers' layout, which WholeJob compares with diffusers.
class OtherCheckpoints : public Program {
 protected:
  Exact result(const fs::path& model, const Words& flags, const std::string& name, const Words& variables) {
    const auto made = run(Words{"generate", "--model", model, "--device", "cpu", "--dtype", "fp32", "--prompt",
                                "the red ball", "--height", "32", "--width", "32", "--num_inference_steps", "2",
                                "--max_sequence_length", "16", "--output", "video.safetensors"} +
                              flags,
                          variables);
    EXPECT_EQ(made.status, 0) << made.errors;
    messages_ = made.errors;
    return tensor_in("video.safetensors", name);
  }

  Exact video(const fs::path& model, const Words& flags) { return result(model, flags, "video", {}); }

  std::string file(const Arrays& arrays, Packing packing = Packing::none) {
    return write_safetensors(here_ / std::to_string(++files_), arrays, packing);
  }

  /// Writes the `components` as `request` loads them, unpacked to fp32 and with its LoRAs merged. Returns the flags
  /// that name those files.
  Words as_plain_files(const std::string& model, const ModelRequest& request, const Words& components) {
    const auto files = open_model_files(request);
    Words flags;
    for (const std::string& component : components) {
      flags = flags + Words{"--" + component, file(taken_like(*files, component, arrays_of(model, component)))};
    }
    return flags;
  }

  const Words clip_{"--num_frames", "5"};
  std::string messages_;
  int files_ = 0;
};

TEST_F(OtherCheckpoints, WansOwnFolders) {
  const Words image{"--image", data("photo.png")};
  for (const auto& [model, more] :
       std::map<std::string, Words>{{"wan-i2v-odd", image}, {"wan-a14b-odd", {}}, {"wan-ti2v-odd", image}}) {
    write_wan_folder(here_ / model, model);
    const Words flags = clip_ + more + Words{"--flow_shift", "4"};
    EXPECT_LE(relative_error(video(here_ / model, flags), video(model_folder(model), flags)), 1e-5) << model;
  }
}

TEST_F(OtherCheckpoints, BflsFiles) {
  const std::string model = "flux-odd";
  const Words flags{"--transformer",
                    file(in_layout("flux", arrays_of(model, "transformer"))),
                    "--vae",
                    file(in_layout("image_vae", arrays_of(model, "vae"))),
                    "--text_encoder",
                    file(arrays_of(model, "text_encoder")),
                    "--text_encoder_2",
                    write_gguf(here_ / "t5", in_layout("gguf_t5", arrays_of(model, "text_encoder_2")))};
  EXPECT_LE(relative_error(video(model_folder(model), flags), video(model_folder(model), {})), 1e-5);
}

TEST_F(OtherCheckpoints, StabilitysFileOfEveryComponent) {
  const std::string model = "sd3-odd";
  const std::string all = file(as_stability_file(model));
  Words flags;
  for (const char* flag : {"--transformer", "--vae", "--text_encoder", "--text_encoder_2", "--text_encoder_3"}) {
    flags = flags + Words{flag, all};
  }
  EXPECT_LE(relative_error(video(model_folder(model), flags), video(model_folder(model), {})), 1e-5);
}

TEST_F(OtherCheckpoints, Gguf) {
  const std::string model = "wan-shapes";
  const fs::path folder = model_folder(model);
  const std::string transformer =
      write_gguf(here_ / "wan", in_layout("wan_transformer", arrays_of(model, "transformer")), Packing::q8_0);
  const std::string t5 =
      write_gguf(here_ / "t5", in_layout("gguf_t5", arrays_of(model, "text_encoder")), Packing::q8_0);
  const Words plain = as_plain_files(model, {folder, {{"transformer", transformer}, {"text_encoder", t5}}},
                                     {"transformer", "text_encoder"});
  const Exact exact = video(folder, clip_ + plain);
  EXPECT_LE(relative_error(video(folder, clip_ + Words{"--transformer", transformer, "--text_encoder", t5}), exact),
            1e-5);
  EXPECT_GT(relative_error(video(folder, clip_), exact), 1e-4);
}

MARK(long_tier, unsanitized);
TEST_F(OtherCheckpoints, Int8ConvRotRunsOnItsOwnCodesWhenAsked) {
  const std::string model = "wan-shapes";
  const fs::path folder = model_folder(model);
  const std::string transformer =
      file(in_layout("wan_transformer", arrays_of(model, "transformer")), Packing::int8_convrot);
  const Words job = clip_ + Words{"--transformer", transformer};
  const Exact exact =
      video(folder, clip_ + as_plain_files(model, {folder, {{"transformer", transformer}}}, {"transformer"}));
  EXPECT_LE(relative_error(video(folder, job), exact), 1e-5);
  EXPECT_TRUE(contains_all(messages_, {"--quantize int8", "its own codes"}));

  const Words int8 = job + Words{"--quantize", "int8"};
  const Exact fast = video(folder, int8);
  EXPECT_EQ(messages_.find("its own codes"), std::string::npos);
  EXPECT_GT(relative_error(fast, exact), 1e-5);
  EXPECT_LE(relative_error(fast, exact), 0.02);
  EXPECT_EQ(video(folder, job + Words{"--preset", "fast"}), fast);
  // Each rank has two heads, which are half of a group.
  EXPECT_LE(relative_error(video(folder, int8 + Words{"--tensor_parallel_degree", "2"}), exact), 0.02);
}

TEST_F(OtherCheckpoints, LorasOnScaledFp8) {
  const std::string model = "flux-odd";
  const fs::path folder = model_folder(model);
  const std::string transformer = file(in_layout("flux", arrays_of(model, "transformer")), Packing::fp8);
  const std::string t5 = file(arrays_of(model, "text_encoder_2"), Packing::fp8);
  const std::string kohya = data("loras/kohya.safetensors");
  const std::string peft = data("loras/peft.safetensors");
  const ModelRequest request{folder, {{"transformer", transformer}, {"text_encoder_2", t5}}, {{kohya, 0.5}, {peft}}};
  const Words plain = as_plain_files(model, request, {"transformer", "text_encoder", "text_encoder_2"});
  const Exact exact = video(folder, plain);

  const Words packed{"--transformer", transformer, "--text_encoder_2", t5};
  const Words adapted = packed + Words{"--lora", kohya + ":0.5", "--lora", peft};
  EXPECT_LE(relative_error(video(folder, adapted), exact), 1e-5);
  EXPECT_GT(relative_error(video(folder, packed), exact), 1e-3);

  // An accelerator takes another path: it merges LoRAs as it uploads the weights.
  const Words emulator{"ASCEND_HOME_PATH=" + (install_root() / "cann_emulator").string()};
  const Words npu{"--device", "npu", "--output_type", "latent"};
  EXPECT_LE(relative_error(result(folder, adapted + npu, "latents", emulator),
                           result(folder, plain + npu, "latents", emulator)),
            1e-5);
}

MARK(long_tier);
TEST_F(OtherCheckpoints, LorasOnQuantisedWeightsThatRanksShare) {
  for (const auto& [model, layout, name] :
       std::vector<std::array<std::string, 3>>{{"z-image-odd", "z_image", "z-image-musubi"},
                                               {"klein-odd", "flux2", "klein-musubi"},
                                               {"qwen-image-odd", "qwen_image", "qwen-image-lightning"},
                                               {"qwen-image21-odd", "qwen_image21", "qwen-image21-ai-toolkit"},
                                               {"krea2-odd", "krea2", "krea2-ai-toolkit"}}) {
    const fs::path folder = model_folder(model);
    const std::string transformer = file(in_layout(layout, arrays_of(model, "transformer")), Packing::fp8);
    const std::string lora = data("loras/" + name + ".safetensors");
    const Exact exact =
        video(folder, as_plain_files(model, {folder, {{"transformer", transformer}}, {{lora}}}, {"transformer"}));
    const Words packed{"--transformer", transformer};
    EXPECT_LE(relative_error(video(folder, packed + Words{"--lora", lora, "--tensor_parallel_degree", "2"}), exact),
              1e-4)
        << model;
    EXPECT_GT(relative_error(video(folder, packed), exact), 1e-3) << model;
  }
}

/// Splits what llama.cpp's converter splits: the patches' kernel by frames, and Qwen2.5-VL's QKV projections.
Arrays as_mmproj(const Arrays& tower, bool splits_qkv) {
  Arrays split;
  for (const auto& [name, array] : tower) {
    const size_t qkv = splits_qkv ? name.find("qkv") : std::string::npos;
    const bool is_kernel = name == "v.patch_embd.weight";
    if (qkv == std::string::npos && !is_kernel) {
      split[name] = array;
      continue;
    }
    const int64_t parts = is_kernel ? array.shape[2] : 3;
    const int64_t run = is_kernel ? array.shape[3] * array.shape[4] : array.shape.count() / 3;
    for (int64_t i = 0; i < array.shape.count(); ++i) {
      const int64_t index = i / run % parts;
      const std::string frame = index == 0 ? name : fmt::format("{}.{}", name, index);
      Array& part = split[is_kernel ? frame : std::string(name).replace(qkv, 3, 1, "qkv"[index])];
      part.shape = is_kernel ? array.shape.without(2) : array.shape.with(0, array.shape[0] / 3);
      part.values.push_back(array.values[i]);
    }
  }
  return split;
}

MARK(long_tier);
TEST_F(OtherCheckpoints, AnMmprojFileBesideTheEncoderGivesItsVisionTower) {
  for (const auto& [model, layout, more] : std::vector<std::tuple<std::string, std::string, Words>>{
           {"qwen-edit-2511-odd", "gguf_qwen2_5_vl", {}},
           {"qwen-image21-odd", "gguf_qwen3_vl", {"--output_resolution", "96"}}}) {
    Arrays own = arrays_of(model, "text_encoder");
    own.erase("lm_head.weight");
    Arrays text;
    Arrays tower;
    for (const auto& [name, array] : in_layout(layout, own)) {
      (name.starts_with("v.") || name.starts_with("mm.") ? tower : text)[name] = array;
    }
    const Words job = more + Words{"--image", data("photo.png")};
    const Words flags = job + Words{"--text_encoder", write_gguf(here_ / (model + "-Q4_K_M.gguf"), text)};
    const Arrays mmproj = as_mmproj(tower, layout == "gguf_qwen2_5_vl");
    write_gguf(here_ / "mmproj-another-F16.gguf", mmproj);
    const auto refused =
        run(Words{"generate", "--model", model_folder(model), "--device", "cpu", "--prompt", "a"} + flags);
    EXPECT_TRUE(contains_all(refused.errors, {"no vision tower", "mmproj"}));
    write_gguf(here_ / ("mmproj-" + model + "-F16.gguf"), mmproj);
    EXPECT_LE(relative_error(video(model_folder(model), flags), video(model_folder(model), job)), 1e-5) << model;
  }
}

TEST_F(OtherCheckpoints, ALoraForOneOfTwoTransformers) {
  const std::string model = "wan-a14b-odd";
  const fs::path folder = model_folder(model);
  const std::string comfyui = data("loras/comfyui.safetensors");
  const Words merged = as_plain_files(model, {folder, {}, {{comfyui, -2}}}, {"transformer_2"});
  const Exact exact = video(folder, clip_ + merged);
  EXPECT_LE(relative_error(video(folder, clip_ + Words{"--lora_low_noise", comfyui + ":-2"}), exact), 1e-5);
  EXPECT_GT(relative_error(video(folder, clip_ + Words{"--lora", comfyui + ":-2"}), exact), 1e-3);
}

TEST_F(OtherCheckpoints, WhatFitsNothingIsRefused) {
  const Array bias{{42}, std::vector<float>(42, 1)};
  const std::string lora = file({{"blocks.0.self_attn.q.diff_b", bias}, {"blocks.7.self_attn.q.diff_b", bias}});
  Arrays vace = in_layout("wan_transformer", arrays_of("wan-odd", "transformer"));
  vace["vace_patch_embedding.bias"] = bias;
  for (const auto& [flags, message] :
       std::map<Words, std::string>{{{"--lora", data("loras/xlabs.safetensors")}, "none of the"},
                                    {{"--lora", lora}, "blocks.7.self_attn.q.diff_b"},
                                    {{"--transformer", file(vace)}, "vace_patch_embedding.bias"},
                                    {{"--vae", data("formats/call.pth")}, "asks to run"}}) {
    const auto refused = run(quick(flags + Words{"--prompt", "a"}));
    EXPECT_EQ(refused.status, 2);
    EXPECT_TRUE(contains_all(refused.errors, {flags[1], message}));
  }
}

}  // namespace
}  // namespace upslope::test

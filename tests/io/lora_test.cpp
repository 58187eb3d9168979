#include <algorithm>

#include "support/layouts.h"
#include "support/stored.h"
#include "upslope/core/error.h"

namespace upslope::test {
namespace {

using Lora = ModelRequest::Lora;

fs::path dialect(const std::string& name) { return data("loras/" + name + ".safetensors"); }

/// Returns the dot product of each row's change with cos(0, 1, 2...), as tests/reference/make_loras.py stores it.
Exact probed_change(const Array& after, const Array& before) {
  Exact rows(before.shape[0]);
  const size_t width = before.values.size() / rows.size();
  for (size_t i = 0; i < before.values.size(); ++i) {
    rows[i / width] += (double{after.values[i]} - before.values[i]) * std::cos(i % width);
  }
  return rows;
}

/// Each dialect comes with its strength, as a multiple of the one that diffusers fused.
void expect_changes(const std::string& model, const std::map<std::string, float>& dialects,
                    const std::vector<std::string>& components = {"transformer", "text_encoder"}) {
  const Stored exact("loras");
  ModelRequest request{model_folder(model)};
  for (const auto& [name, times] : dialects) request.loras.push_back({dialect(name), 0.75F * times});
  const auto files = open_model_files(request);
  EXPECT_EQ(files->warnings(), std::vector<std::string>());
  for (const std::string& component : components) {
    const Arrays before = arrays_of(model, component);
    for (const auto& [name, after] : taken_like(*files, component, before)) {
      Exact change(after.shape[0]);
      for (const auto& [file, times] : dialects) {
        const std::string key = fmt::format("{}/{}/{}", file, component, name);
        const Exact more = exact.entries().contains(key) ? exact.values(key) : Exact();
        for (size_t i = 0; i < more.size(); ++i) change[i] += times * more[i];
      }
      EXPECT_LE(relative_error(probed_change(after, before.at(name)), change), 1e-5)
          << dialects.begin()->first << ' ' << name;
    }
  }
}

TEST(LoraDialects, EachChangesWhatDiffusersChanges) {
  for (const char* name : {"peft", "kohya", "onetrainer", "xlabs"}) expect_changes("flux-odd", {{name, 1}});
  for (const char* name : {"comfyui", "musubi"}) expect_changes("wan-odd", {{name, 1}});
  for (const auto& [family, trainer] : std::vector<std::pair<std::string, std::string>>{{"z-image", "ai-toolkit"},
                                                                                        {"z-image", "musubi"},
                                                                                        {"klein", "ai-toolkit"},
                                                                                        {"klein", "musubi"},
                                                                                        {"qwen-image", "musubi"},
                                                                                        {"qwen-image", "lightning"},
                                                                                        {"qwen-image21", "ai-toolkit"},
                                                                                        {"krea2", "ai-toolkit"}}) {
    expect_changes(family + "-odd", {{fmt::format("{}-{}", family, trainer), 1}}, {"transformer"});
  }
}

TEST(LoraDialects, SeveralAddUpWithTheirStrengths) {
  expect_changes("flux-odd", {{"kohya", 2}, {"peft", -1}, {"xlabs", 0.5}, {"onetrainer", 0}});
}

class Loras : public testing::Test {
 protected:
  Array random(const Shape& shape) {
    Array array{shape, std::vector<float>(shape.count())};
    for (float& value : array.values) value = std::normal_distribution<float>(0, 0.25)(generator_);
    return array;
  }

  /// Adds an update of `tensor` to `lora`, of low rank where it is a matrix or a convolution, and merges it.
  void update(const std::string& key, const std::string& leaf, Array& tensor, Arrays& lora) {
    if (leaf != ".weight" || tensor.shape.rank() == 1) {
      const Array& diff = lora[key + (leaf == ".bias" ? ".diff_b" : ".diff")] = random(tensor.shape);
      std::ranges::transform(tensor.values, diff.values, tensor.values.begin(), std::plus());
      return;
    }
    Shape up_shape{tensor.shape[0], 2};
    while (up_shape.rank() < tensor.shape.rank()) up_shape.push_back(1);
    const std::vector<float> up = (lora[key + ".lora_up.weight"] = random(up_shape)).values;
    const std::vector<float> down = (lora[key + ".lora_down.weight"] = random(tensor.shape.with(0, 2))).values;
    lora[key + ".alpha"] = {{}, {3}};
    const size_t width = down.size() / 2;
    for (size_t i = 0; i < tensor.values.size(); ++i) {
      tensor.values[i] +=
          1.5F * ((up[i / width * 2] * down[i % width]) + (up[(i / width * 2) + 1] * down[width + (i % width)]));
    }
  }

  /// Updates every tensor, and returns the LoRA that does the same.
  Arrays update_all(Arrays& arrays, const std::string& prefix) {
    Arrays lora;
    for (auto& [name, tensor] : arrays) {
      const std::string leaf = name.ends_with(".weight") || name.ends_with(".bias") ? name.substr(name.rfind('.')) : "";
      std::string key = name.substr(0, name.size() - leaf.size());
      if (prefix.ends_with('_')) std::ranges::replace(key, '.', '_');
      update(prefix + key, leaf, tensor, lora);
    }
    return lora;
  }

  fs::path file(const Arrays& arrays) { return write_safetensors(scratch_ / std::to_string(++files_), arrays); }

  static testing::AssertionResult refuses(const std::string& model, const Lora& lora,
                                          const std::vector<std::string>& message) {
    return throws<InputError>([&] { open_model_files({model_folder(model), {}, {lora}}); }, message);
  }

  Scratch scratch_;
  int files_ = 0;
  std::mt19937 generator_{1};
};

TEST_F(Loras, OnEveryTensorEqualsTheMergedFile) {
  for (const auto& [layout, model, component, prefix] :
       std::vector<std::array<std::string, 4>>{{"flux", "flux-odd", "transformer", "diffusion_model."},
                                               {"flux", "flux-odd", "transformer", "lora_unet_"},
                                               {"sd3", "sd35-odd", "transformer", "lora_unet_"},
                                               {"z_image", "z-image-odd", "transformer", "lora_unet_"},
                                               {"", "z-image-odd", "transformer", "transformer."},
                                               {"flux2", "klein-odd", "transformer", "lora_unet_"},
                                               {"", "klein-odd", "transformer", "transformer."},
                                               {"", "qwen-image-odd", "transformer", "diffusion_model."},
                                               {"qwen_image21", "qwen-image21-odd", "transformer", "lora_unet_"},
                                               {"", "qwen-image21-odd", "transformer", "transformer."},
                                               {"krea2", "krea2-odd", "transformer", "lora_unet_"},
                                               {"krea2", "krea2-odd", "transformer", "base_model.model."},
                                               {"", "krea2-odd", "transformer", "transformer."},
                                               {"", "sd35-odd", "transformer", "lora_transformer_"},
                                               {"wan_transformer", "wan-i2v-odd", "transformer", "lora_unet_"},
                                               {"wan_transformer", "wan-i2v-odd", "transformer", ""},
                                               {"wan_transformer", "wan-odd", "transformer", "lora_unet__"},
                                               {"", "wan-odd", "transformer", "pipe.dit._orig_mod."},
                                               {"", "flux-odd", "transformer", "lycoris_"},
                                               {"", "wan-odd", "transformer", "base_model.model."},
                                               {"", "sd3-odd", "text_encoder_2", "lora_te2_"},
                                               {"", "flux-odd", "text_encoder_2", "lora_te3_"},
                                               {"", "sd3-odd", "text_encoder_3", "text_encoders.t5xxl.transformer."},
                                               {"", "flux-odd", "vae", "vae."}}) {
    SCOPED_TRACE(testing::Message() << model << ' ' << prefix);
    const Arrays own = arrays_of(model, component);
    Arrays arrays = layout.empty() ? own : in_layout(layout, own);
    const fs::path unmerged = file(arrays);
    const Lora lora{file(update_all(arrays, prefix))};
    const Arrays merged =
        taken_like(*open_model_files({model_folder(model), {{component, file(arrays)}}}), component, own);
    for (const fs::path& base : {unmerged, model_folder(model) / component}) {
      const auto files = open_model_files({model_folder(model), {{component, base}}, {lora}});
      EXPECT_EQ(files->warnings(), std::vector<std::string>());
      EXPECT_TRUE(are_alike(taken_like(*files, component, own), merged, 1e-6));
    }
  }
}

TEST_F(Loras, MayUpdateThePartsOfAFusedLayer) {
  const std::string block = "single_transformer_blocks.1.";
  Arrays exact = arrays_of("klein-odd", "transformer");
  std::vector<float>& fused = exact.at(block + "attn.to_qkv_mlp_proj.weight").values;
  Arrays lora;
  for (const auto& [name, first, rows] :
       {std::tuple{"attn.to_q", 0L, 30L}, {"attn.to_v", 60, 30}, {"proj_mlp", 90, 54}}) {
    const auto start = fused.begin() + (first * 30);
    Array part{{rows, 30}, {start, start + (rows * 30)}};
    update("transformer." + block + name, ".weight", part, lora);
    std::ranges::copy(part.values, start);
  }
  const auto files = open_model_files({model_folder("klein-odd"), {}, {{file(lora)}}});
  EXPECT_TRUE(are_alike(taken_like(*files, "transformer", exact), exact, 1e-6));
  EXPECT_TRUE(refuses("klein-odd", {file({{block + "attn.to_q.diff", random({30, 30})}})}, {"part of a fused layer"}));
}

TEST_F(Loras, OneOfAnotherFamilyIsRefusedByName) {
  for (const auto& [model, name, family] :
       std::vector<std::array<std::string, 3>>{{"klein-odd", "kohya", "FLUX.1"},
                                               {"flux-odd", "klein-ai-toolkit", "FLUX.2 klein"},
                                               {"flux-odd", "klein-musubi", "FLUX.2 klein"},
                                               {"krea2-odd", "z-image-musubi", "Z-Image"},
                                               {"qwen-image21-odd", "qwen-image-lightning", "Qwen-Image,"},
                                               {"qwen-image-odd", "qwen-image21-ai-toolkit", "Qwen-Image-2.1"},
                                               {"wan-odd", "krea2-ai-toolkit", "Krea 2"},
                                               {"z-image-odd", "musubi", "Wan"}}) {
    EXPECT_TRUE(refuses(model, {dialect(name)}, {"be for " + family})) << model;
  }
}

TEST_F(Loras, PeftsOwnFolderTellsAlpha) {
  const Array up = random({42, 2});
  const Array down = random({2, 42});
  const std::string layer = "base_model.model.blocks.0.attn1.to_q";
  const fs::path path = write_safetensors(scratch_ / "adapter_model.safetensors",
                                          {{layer + ".lora_A.weight", down}, {layer + ".lora_B.weight", up}});
  write_file(scratch_ / "adapter_config.json", R"({"r": 2, "lora_alpha": 6})");
  const auto files = open_model_files({model_folder("wan-odd"), {}, {{path, 0.5}}});
  EXPECT_EQ(files->weights("transformer")->take("blocks.0.attn1.to_q.weight", {42, 42}).updates().at(0).factor, 1.5);
}

TEST_F(Loras, MayBeForOneOfTwoTransformers) {
  for (const std::string chosen : {"", "transformer", "transformer_2"}) {
    const auto files = open_model_files({model_folder("wan-a14b-odd"), {}, {{dialect("musubi"), 1, chosen}}});
    for (const std::string component : {"transformer", "transformer_2"}) {
      EXPECT_EQ(files->weights(component)->take("blocks.1.attn2.to_v.weight", {42, 42}).updates().size(),
                chosen.empty() || chosen == component ? 1 : 0);
    }
  }
  EXPECT_TRUE(refuses("wan-odd", {dialect("musubi"), 1, "transformer_2"}, {"transformer_2", "lacks"}));
}

TEST_F(Loras, EachOfTwoTransformersGetsItsOwnKeys) {
  const std::string name = "blocks.0.attn1.to_q";
  Arrays high = arrays_of("wan-a14b-odd", "transformer");
  Arrays low = arrays_of("wan-a14b-odd", "transformer_2");
  Arrays lora;
  update("transformer." + name, ".weight", high.at(name + ".weight"), lora);
  update("transformer_2." + name, ".weight", low.at(name + ".weight"), lora);
  const auto files = open_model_files({model_folder("wan-a14b-odd"), {}, {{file(lora)}}});
  EXPECT_TRUE(are_alike(taken_like(*files, "transformer", high), high, 1e-6));
  EXPECT_TRUE(are_alike(taken_like(*files, "transformer_2", low), low, 1e-6));
}

TEST_F(Loras, OneThatFitsInPartIsRefused) {
  const Array up = random({42, 2});
  const Arrays fitting{{"blocks.0.self_attn.q.diff_b", random({42})}, {"blocks.0.diff_m", random({1, 6, 42})}};
  for (Arrays lora : std::vector<Arrays>{{{"blocks.0.self_attn.k.diff_b", random({43})}},
                                         {{"blocks.9.self_attn.k.diff_b", random({42})}},
                                         {{"vace_blocks.0.self_attn.k.diff_b", random({42})}},
                                         {{"blocks.0.self_attn.v.lora_up.weight", up}},
                                         {{"blocks.0.ffn.0.lokr_w1", random({2, 2})}},
                                         {{"blocks.0.self_attn.o.oft_blocks", up}}}) {
    const std::string key = lora.begin()->first;
    lora.insert(fitting.begin(), fitting.end());
    const fs::path path = file(lora);
    EXPECT_TRUE(refuses("wan-odd", {path}, {path, "1 of the 3 keys", key}));
  }
}

TEST_F(Loras, KeysOfAModuleThatTheModelLacksAreLeftOut) {
  const fs::path path = file({{"blocks.0.self_attn.q.diff_b", random({42})},
                              {"blocks.0.cross_attn.k_img.diff_b", random({42})},
                              {"img_emb.proj.0.diff_b", random({42})}});
  const auto files = open_model_files({model_folder("wan-odd"), {}, {{path}}});
  ASSERT_EQ(files->warnings().size(), 1);
  EXPECT_TRUE(contains_all(files->warnings()[0], {path, "2 of the 3 keys", "k_img.diff_b"}));
  EXPECT_FALSE(files->weights("transformer")->take("blocks.0.attn1.to_q.bias", {42}).is_plain());
}

TEST_F(Loras, BadOnesAreRefused) {
  EXPECT_TRUE(refuses("wan-odd", {dialect("kohya")}, {"none of the", "kohya.safetensors", "lora_te1_"}));
  EXPECT_TRUE(refuses("wan-shapes", {dialect("musubi")}, {"none of the", "model and size"}));
  EXPECT_TRUE(refuses("wan-odd", {dialect("musubi"), NAN}, {"strength", "nan"}));

  const fs::path path = file({{"blocks.0.self_attn.q.diff_b", {{42}, std::vector<float>(42, NAN)}}});
  const auto weights = open_model_files({model_folder("wan-odd"), {}, {{path}}})->weights("transformer");
  weights->take("blocks.0.attn1.to_q.bias", {42});
  EXPECT_TRUE(throws<InputError>([&] { weights->require_finite(); }, {path, "q.diff_b", "NaN"}));
}

}  // namespace
}  // namespace upslope::test

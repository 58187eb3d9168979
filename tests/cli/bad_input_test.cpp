#include "cli/program.h"
#include "upslope/io/safetensors.h"

namespace upslope::test {
namespace {

class BadInput : public Program {
 protected:
  void SetUp() override { write_file(here_ / "output.mp4", "old"); }

  /// Expects exit status 2 and a message before any step, and an unchanged folder.
  void expect_refusal(const Words& flags, const Words& message, const Words& variables = {}) const {
    const auto outcome = run(quick(Words{"--prompt", "x"} + flags), variables);
    EXPECT_EQ(outcome.status, 2) << outcome.errors;
    EXPECT_TRUE(contains_all(outcome.errors, message));
    EXPECT_EQ(outcome.errors.find("denoise ["), std::string::npos) << outcome.errors;
    expect_untouched();
  }

  void expect_untouched() const {
    EXPECT_EQ(here_.names(), Words{"output.mp4"});
    EXPECT_EQ(read_file(here_ / "output.mp4"), "old");
  }

  /// Returns a fresh copy of a model, for a test to damage.
  fs::path copy_of(const std::string& name) const {
    fs::remove_all(models_ / name);
    fs::copy(fs::canonical(model_folder(name)), models_ / name, fs::copy_options::recursive);
    return models_ / name;
  }

  static fs::path last_weights_in(const fs::path& folder) {
    fs::path last;
    for (const auto& entry : fs::directory_iterator(folder)) {
      if (entry.path().extension() == ".safetensors") last = std::max(last, entry.path());
    }
    return last;
  }

  /// Overwrites the start of a bf16 tensor.
  static void poke(const fs::path& file, const std::string& tensor, const std::string& bits) {
    write_file(file, read_file(file).replace(Safetensors(file).entries().at(tensor).offset, bits.size(), bits));
  }

  Scratch models_;
};

TEST_F(BadInput, Flags) {
  for (const Words& flag : std::vector<Words>{{"--num_inference_steps", "0"},
                                              {"--num_inference_steps", "1001"},
                                              {"--num_inference_steps", "2.5"},
                                              {"--guidance_scale", "nan"},
                                              {"--guidance_scale", "inf"},
                                              {"--guidance_scale", "4,5"},
                                              {"--flow_shift", "nan"},
                                              {"--flow_shift", "0"},
                                              {"--height", "8"},
                                              {"--height", "-16"},
                                              {"--width", "100000"},
                                              {"--width", "99999999999999999999"},
                                              {"--num_frames", "0"},
                                              {"--num_frames", "5000"},
                                              {"--fps", "0"},
                                              {"--threads", "0"},
                                              {"--seed", "-1"},
                                              {"--seed", "lucky"},
                                              {"--max_sequence_length", "0"},
                                              {"--sampler", "ddim"},
                                              {"--dtype", "fp8"},
                                              {"--output_type", "jpeg"},
                                              {"--device", "cpu:3"},
                                              {"--device", "tpu"},
                                              {"--preset", "quick"},
                                              {"--quantize", "fp8"},
                                              {"--attention_bits", "4"},
                                              {"--attention_share", "0"},
                                              {"--computed_share", "nan"},
                                              {"--cache_threshold", "0.1"},
                                              {"--negative_every", "0"},
                                              {"--ring_degree", "0"},
                                              {"--hub", "nowhere"},
                                              {"--image", "photo.png"},
                                              {"--max_device_memory", "lots"},
                                              {"--timesteps", "1001"},
                                              {"--lora", "none.safetensors:strong"},
                                              {"--model", "nowhere"},
                                              {"--prompt_file", "none.txt"},
                                              {"--output", "a.avi"},
                                              {"--output", "/proc/none/a.mp4"},
                                              {"--output", "/proc/a.png"},
                                              {"--output", "output.mp4/a.safetensors"}}) {
    SCOPED_TRACE(flag[0] + " " + flag[1]);
    expect_refusal(flag, flag);
  }
  expect_refusal({"--height", "8192", "--width", "8192", "--num_frames", "81"},
                 {"--num_frames 81", "the limit is 1048576"});
  expect_refusal({"--prompt", "caf\xe9"}, {"--prompt", "UTF-8"});
  expect_refusal({"--frames", "3"}, {"--frames", "upslope generate --help"});
  expect_refusal({"--use-fast-attn"}, {"--use_fast_attn", "xDiT"});
  expect_refusal({"--use_fbcache", "--use_teacache"}, {"--use_fbcache", "one of them"});
  expect_refusal({"--use_magcache"}, {"--use_magcache", "upslope calibrate"});
  expect_refusal({"--dense_ratio", "0.5"}, {"--dense_ratio", "--attention_share"});
  expect_refusal({"--retention_ratio", "0.5"}, {"--retention_ratio", "needs a cache"});
  expect_refusal({"--height", "--width", "32"}, {"--height"});
  expect_refusal({"--output_type", "latent", "--output", "output.mp4"}, {"--output", ".safetensors"});
  expect_refusal({"--from_latents", "a.safetensors"}, {"--prompt", "--from_latents"});
  expect_refusal({"--model", models_.path()}, {"model_index.json"});
  expect_refusal({}, {"ffmpeg", "Install", ".png"}, {"UPSLOPE_FFMPEG=" + (models_ / "ffmpeg").string()});
  EXPECT_EQ(run({"generate"}).status, 2);
  EXPECT_EQ(run({}).status, 2);
}

TEST_F(BadInput, DamagedFilesOfEveryComponent) {
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
  const std::vector<std::pair<std::function<void(const fs::path&)>, std::string>> damages{
      {[](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); }, "ownload"},
      {[](const fs::path& file) { fs::remove(file); }, "ownload"},
      {[&](const fs::path& file) { write_file(file, pointer); }, "git lfs pull"},
  };
  for (const auto& [damage, remedy] : damages) {
    for (const char* component : {"text_encoder", "transformer", "vae"}) {
      const fs::path model = copy_of("wan-odd");
      const fs::path shard = last_weights_in(model / component);
      damage(shard);
      expect_refusal({"--model", model}, {shard, remedy});
    }
    for (const char* file : {"tokenizer/spiece.model", "vae/config.json", "scheduler/scheduler_config.json"}) {
      const fs::path model = copy_of("wan-odd");
      damage(model / file);
      expect_refusal({"--model", model}, {fs::path(file).filename(), remedy});
    }
  }
}

TEST_F(BadInput, ConfigsThatDisagreeWithTheWeights) {
  for (const Words& edit : std::vector<Words>{
           {"transformer/config.json", R"("num_layers": 2)", R"("num_layers": 3)", "blocks.2."},
           {"transformer/config.json", R"("num_layers": 2)", R"("num_layers": 1)", "blocks.1."},
           {"transformer/config.json", R"("ffn_dim": 37)", R"("ffn_dim": 38)", "blocks.0.ffn.net."},
           {"transformer/config.json", R"("ffn_dim": 37)", R"("ffn_dim": "37")", "ffn_dim"},
           {"transformer/config.json", R"("num_attention_heads": 3)", R"("num_attention_heads": 0)",
            "num_attention_heads"},
           {"transformer/config.json", R"("text_dim": 22)", R"("text_dim": 23)", "d_model"},
           {"transformer/config.json", R"("image_dim": null)", R"("image_dim": 1280)", "image_dim"},
           {"text_encoder/config.json", R"("num_layers": 3)", R"("num_layers": 2)", "encoder.block.2."},
           {"text_encoder/config.json", R"("vocab_size": 126)", R"("vocab_size": 127)", "shared.weight"},
           {"vae/config.json", R"("num_res_blocks": 2)", R"("num_res_blocks": 1)", "resnets.2."},
           {"vae/config.json", R"("base_dim": 3)", R"("base_dim": 4)", "decoder.conv_in.weight"},
           {"scheduler/scheduler_config.json", R"("solver_order": 2)", R"("solver_order": 4)", "solver_order"},
           {"model_index.json", "WanPipeline", "KolorsPipeline", "KolorsPipeline"}}) {
    const fs::path model = copy_of("wan-odd");
    edit_file(model / edit[0], edit[1], edit[2]);
    expect_refusal({"--model", model}, {edit[0], edit[3]});
  }
}

TEST_F(BadInput, ANanInTheWeightsIsNamed) {
  for (const auto& [component, tensor] : {std::pair{"text_encoder", "encoder.final_layer_norm.weight"},
                                          {"transformer", "blocks.3.attn2.to_k.weight"},
                                          {"vae", "decoder.conv_out.bias"}}) {
    const fs::path model = copy_of("wan-shapes");
    const fs::path file = last_weights_in(model / component);
    poke(file, tensor, "\xc0\x7f");
    const auto outcome = run(quick({"--prompt", "x", "--model", model}));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(contains_all(outcome.errors, {file, tensor, "NaN"}));
    expect_untouched();
  }
}

TEST_F(BadInput, AnOverflowIsAnErrorAndNoBlackVideo) {
  const fs::path model = copy_of("wan-shapes");
  // The value is 2e9, which is past fp16's range.
  poke(last_weights_in(model / "transformer"), "patch_embedding.bias", "\x01\x4f");
  const auto outcome = run(quick({"--prompt", "x", "--model", model, "--dtype", "fp16"}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains_all(outcome.errors, {"non-finite", "after step 1", "--dtype bf16"}));
  expect_untouched();
}

}  // namespace
}  // namespace upslope::test

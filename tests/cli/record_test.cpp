// A result records the job that made it, can be reproduced from that record, and overwrites no file unasked.

#include <random>

#include "cli/program.h"
#include "support/ranks.h"
#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/media/comment.h"

namespace upslope::test {
namespace {

class Records : public Program {
 protected:
  Records() {
    fs::copy(data("loras/musubi.safetensors"), here_ / "style.safetensors");
    fs::copy(data("photo.png"), here_ / "photo.png");
  }

  /// `cache` names the folder where the program remembers the paths of files.
  Subprocess::Outcome outcome_of(const Words& arguments, const std::string& cache = "cache") const {
    return run(arguments, {"XDG_CACHE_HOME=" + (elsewhere_ / cache).string()});
  }

  /// Runs a job that must succeed, and returns its JSON report.
  Json made(const Words& arguments, const std::string& cache = "cache") const {
    const auto outcome = outcome_of(arguments + Words{"--json"}, cache);
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    return Json::parse(outcome.output);
  }

  testing::AssertionResult refused(const Words& arguments, const Words& message,
                                   const std::string& cache = "cache") const {
    const auto outcome = outcome_of(arguments, cache);
    if (outcome.status != 2) return testing::AssertionFailure() << "exit " << outcome.status << ": " << outcome.errors;
    return contains_all(outcome.errors, message);
  }

  static Words again(const std::string& file, const Words& flags) {
    return Words{"generate", "--device", "cpu", "--settings_from", file} + flags;
  }

  std::string bytes_of(const std::string& file) const { return read_file(here_ / file); }
  Json record_in(const std::string& file) const { return Json::parse(comment_in(bytes_of(file)).value_or("")); }

  const Words every_input_ =
      quick({"--model", model_folder("wan-i2v-odd"), "--vae", model_folder("wan-i2v-odd") / "vae", "--image",
             here_ / "photo.png", "--lora", (here_ / "style.safetensors:0.5").string(), "--prompt", "a \"red\" ball",
             "--negative_prompt", "grass", "--seed", "random", "--negative_every", "2", "--sampler", "euler"});
  Scratch elsewhere_;
};

TEST_F(Records, EveryFormatIsMadeAgainFromItsOwnFile) {
  for (const std::string ending : {".mp4", ".gif", ".png", ".safetensors"}) {
    made(every_input_ + Words{"--output", "first" + ending});
    made(again("first" + ending, {"--output", "second" + ending}));
    EXPECT_TRUE(bytes_of("second" + ending) == bytes_of("first" + ending)) << ending;
  }
}

MARK(long_tier);
TEST_F(Records, CoverAMaskAClipAndAStrength) {
  const Words inpainting{"--model", model_folder("sd35-odd"), "--num_frames", "1",
                         "--image", data("photo.png"),        "--mask",       data("inputs/mask.png")};
  for (const Words& inputs : {inpainting, Words{"--video", data("inputs/clip.gif"), "--strength", "0.6"}}) {
    const Words job = quick(inputs + Words{"--prompt", "a"});
    EXPECT_EQ(made(job + Words{"--output", "first.png"}).at("strength"), 0.6);
    made(again("first.png", {"--output", "second.png"}));
    EXPECT_TRUE(bytes_of("second.png") == bytes_of("first.png"));
    made(job + Words{"--output_type", "latent", "--output", "latents.safetensors"});
    made({"generate", "--device", "cpu", "--from_latents", "latents.safetensors", "--output", "third.png"});
    EXPECT_TRUE(bytes_of("third.png") == bytes_of("first.png"));
  }
}

TEST_F(Records, NameEveryInputAndNoFolder) {
  const Json report = made(every_input_ + Words{"--output", "first.png"});
  const Json record = record_in("first.png");
  for (const auto& [name, value] : record.items()) EXPECT_EQ(report.at(name), value) << name;
  EXPECT_EQ(record.at("lora"), Json::array({"style.safetensors:0.5"}));
  EXPECT_EQ(record.at("image"), "photo.png");
  for (const char* flag : {"model", "vae", "image", "lora"}) EXPECT_TRUE(record.at("digests").contains(flag)) << flag;
  EXPECT_EQ(record.dump().find('/'), std::string::npos) << record;

  write_file(here_ / "report.json", report.dump());
  made(again("report.json", {"--output", "second.png"}));
  EXPECT_TRUE(bytes_of("second.png") == bytes_of("first.png"));
}

TEST_F(Records, AnInputThatIsGoneOrHasChangedIsNamed) {
  made(every_input_ + Words{"--output", "first.png"});
  EXPECT_TRUE(refused(again("first.png", {}), {"wan-i2v-odd", "cannot be found", "--model"}, "another machine"));
  const Words model{"--model", model_folder("wan-i2v-odd"), "--vae", model_folder("wan-i2v-odd") / "vae"};
  made(again("first.png", model + Words{"--output", "second.png"}), "another machine");
  EXPECT_TRUE(bytes_of("second.png") == bytes_of("first.png"));

  fs::copy(data("loras/comfyui.safetensors"), here_ / "style.safetensors", fs::copy_options::overwrite_existing);
  EXPECT_TRUE(refused(again("first.png", {}), {"another --lora", "style.safetensors"}));
}

TEST_F(Records, AShiftThatFollowedFromTheSizeFollowsAgain) {
  const Words flux{"generate",   "--model",    model_folder("flux-odd"),  "--device=cpu",
                   "--prompt=a", "--width=32", "--num_inference_steps=2", "--max_sequence_length=8"};
  made(flux + Words{"--height=32", "--output=draft.png"});
  made(flux + Words{"--height=96", "--output=large.png"});
  made(again("draft.png", {"--height=96", "--output=enlarged.png"}));
  EXPECT_NE(record_in("draft.png").at("flow_shift"), record_in("large.png").at("flow_shift"));
  EXPECT_TRUE(bytes_of("enlarged.png") == bytes_of("large.png"));
}

TEST_F(Records, PipeFusionsPatchesAreMadeAgainOnOneRank) {
  made(quick({"--prompt=a", "--num_inference_steps=4", "--num_pipeline_patch=2", "--output=first.png"}));
  EXPECT_EQ(record_in("first.png").at("num_pipeline_patch"), 2);
  made(again("first.png", {"--output=second.png"}));
  EXPECT_TRUE(bytes_of("second.png") == bytes_of("first.png"));
}

TEST_F(Records, CanBeLeftOut) {
  for (const std::string file : {"plain.mp4", "plain.gif", "plain.png", "plain.safetensors"}) {
    made(quick({"--prompt", "a secret", "--no_metadata", "--output", file}));
    EXPECT_EQ(bytes_of(file).find("secret"), std::string::npos) << file;
    EXPECT_TRUE(refused(again(file, {}), {file, "does not say what made it"}));
  }
}

TEST_F(Records, DamageIsRefusedOrHarmless) {
  std::mt19937 generator(1);
  for (const std::string file : {"clip.mp4", "clip.gif", "clip.png"}) {
    made(quick({"--prompt=a", "--output", file}));
    int refusals = 0;
    for (int round = 0; round < 2000; ++round) {
      std::string bytes = bytes_of(file);
      bytes[generator() % bytes.size()] = static_cast<char>(generator());
      if (round % 2 == 0) bytes.resize(generator() % bytes.size());
      try {
        EXPECT_LE(comment_in(bytes).value_or("").size(), bytes.size());
      } catch (const Error&) {
        ++refusals;
      }
    }
    EXPECT_GT(refusals, 0) << file;
  }
}

TEST_F(Records, LatentsFindTheModelThatMadeThem) {
  made(quick({"--prompt=a", "--lora=style.safetensors", "--output=whole.png"}));
  made(quick({"--prompt=a", "--lora=style.safetensors", "--output_type=latent", "--output=latents.safetensors"}));
  const Words finishing{"generate", "--device=cpu", "--from_latents=latents.safetensors", "--output=finished.png"};
  EXPECT_TRUE(refused(finishing, {"wan-odd", "--model"}, "another machine"));
  made(finishing);
  EXPECT_TRUE(bytes_of("finished.png") == bytes_of("whole.png"));
}

TEST_F(Records, LatentsOfTheFirstFormatAreDecoded) {
  made(quick({"--prompt=a", "--output=whole.safetensors"}));
  fs::copy(data("latents-1.safetensors"), here_.path());  // The copy has no model beside it.
  const Words finishing{"generate", "--device=cpu", "--from_latents=latents-1.safetensors",
                        "--output=finished.safetensors"};
  EXPECT_TRUE(refused(finishing, {"wan-odd", "--model"}));
  EXPECT_EQ(made(finishing + Words{"--model", model_folder("wan-odd")}).at("prompt"), "a");
  EXPECT_LE(relative_error(tensor_in("finished.safetensors", "video"), tensor_in("whole.safetensors", "video")), 1e-5);
}

TEST_F(Records, RanksShareOneRandomSeed) {
  if (const std::string obstacle = obstacle_to({.ranks = 2}); !obstacle.empty()) GTEST_SKIP() << obstacle;
  const Json report = made(quick({"--prompt=a", "--seed=random", "--ulysses_degree=2", "--output=two.safetensors"}));
  made(quick({"--prompt=a", "--seed", report.at("seed").dump(), "--output=one.safetensors"}));
  EXPECT_LE(relative_error(tensor_in("two.safetensors", "video"), tensor_in("one.safetensors", "video")), 1e-5);
}

TEST_F(Records, AnUnnamedOutputTakesTheNextFreeName) {
  write_file(here_ / "output.mp4", "mine");
  write_file(here_ / "output_1.mp4", "mine too");
  EXPECT_EQ(made(quick({"--prompt=a"})).at("files"), Json::array({"output-2.mp4"}));
  EXPECT_EQ(made(quick({"--prompt", "a", "b"})).at("files"), Json::array({"output-2_0.mp4", "output-2_1.mp4"}));
  EXPECT_EQ(bytes_of("output.mp4") + bytes_of("output_1.mp4"), "minemine too");
}

TEST_F(Records, NoOutputIsAnInput) {
  const std::string lora = bytes_of("style.safetensors");
  fs::create_symlink("style.safetensors", here_ / "link.safetensors");
  fs::copy(model_folder("wan-i2v-odd") / "vae", here_ / "vae");
  for (const Words& flags : std::vector<Words>{{"--output", "style.safetensors"},
                                               {"--output", "./link.safetensors"},
                                               {"--output", "photo.png"},
                                               {"--vae", "vae", "--output", "vae/diffusion_pytorch_model.safetensors"},
                                               {"--stats", "style.safetensors"}}) {
    EXPECT_TRUE(refused(every_input_ + flags, {"which this job reads"})) << flags.back();
  }
  EXPECT_TRUE(bytes_of("style.safetensors") == lora);
}

TEST_F(Records, AnArgumentThatWouldDoNothingOrSomethingElseIsRefused) {
  for (const auto& [flags, word] :
       std::vector<std::pair<Words, std::string>>{{{"-x", "cat.mp4"}, "-x is no flag"},
                                                  {{"—output", "cat.mp4"}, "is no flag"},
                                                  {{"--no_metadata=false"}, "takes no value"},
                                                  {{"--timesteps", "1.0", "0.5", "0"}, "multiply sigmas"},
                                                  {{"--timesteps", "900", "500", "--flow_shift", "3"}, "--flow_shift"},
                                                  {{"--guidance_scale_2", "3"}, "one transformer"},
                                                  {{"--true_cfg_scale", "3", "--negative_prompt", "a"}, "is for FLUX"},
                                                  {{"--cache_order", "1"}, "needs a cache"},
                                                  {{"--exact_attention_steps", "1"}, "needs lossy attention"}}) {
    EXPECT_TRUE(refused(quick(Words{"--prompt", "a red ball"} + flags), {word}));
  }
}

TEST_F(Records, APromptMayLookLikeAFlagAfterAnEqualsSign) {
  EXPECT_EQ(made(quick({"--prompt=-o", "--output=out.png"})).at("prompt"), "-o");
}

TEST_F(Records, TheSecondTransformerCanBeGuidedAlone) {
  const auto video = [&](const std::string& first) {
    made(quick({"--model", model_folder("wan-a14b-odd"), "--prompt=a", "--num_inference_steps=6",
                "--guidance_scale_2=4", "--guidance_scale", first, "--output=out.safetensors"}));
    return tensor_in("out.safetensors", "video");
  };
  EXPECT_LE(relative_error(video("1"), video("1.000001")), 1e-5);
}

}  // namespace
}  // namespace upslope::test

#include <csignal>

#include "cli/program.h"
#include "upslope/io/json.h"
#include "upslope/io/media/comment.h"

namespace upslope::test {
namespace {

class Generate : public Program {
 protected:
  /// Runs ffmpeg, as an independent reader of the program's output.
  Subprocess::Outcome ffmpeg(const std::string& file, const Words& output) const {
    const fs::path own = install_root() / "libexec/upslope/ffmpeg";
    return Subprocess(Words{fs::exists(own) ? own.string() : "ffmpeg", "-i", here_ / file} + output).finish();
  }

  /// Returns the root mean square difference between the file and the video, in levels of 255.
  double distance(const std::string& file, const Exact& video) const {
    const std::string bytes = ffmpeg(file, {"-f", "rawvideo", "-pix_fmt", "rgb24", "-"}).output;
    if (bytes.size() != video.size()) return NAN;
    double sum = 0;
    for (size_t i = 0; i < bytes.size(); ++i)
      sum += std::pow(static_cast<unsigned char>(bytes[i]) - (255 * video[i]), 2);
    return std::sqrt(sum / static_cast<double>(bytes.size()));
  }
};

MARK(slow_tier, unsanitized);
TEST_F(Generate, WanShapesGivesTheSameClipInEveryForm) {
  const auto made = run({"generate", "--prompt", "a red ball moving left in the snow", "--device", "cpu",
                         "--output_type", "latent", "--json"});
  ASSERT_EQ(made.status, 0) << made.errors;
  EXPECT_TRUE(contains_all(made.errors, {"demo model", "pass --model", "192x128, 17 frames", "20/20 steps"}));
  const Json report = Json::parse(made.output);
  EXPECT_EQ(report["seed"], 42);
  EXPECT_EQ(report["guidance_scale"], 2);
  EXPECT_EQ(report["ranks"], 1);
  EXPECT_GT(report["peak_memory_bytes"], 0);
  for (const char* stage : {"load", "encode", "denoise", "decode"})
    EXPECT_LT(report["seconds"].at(stage), report["seconds"]["total"]);

  for (const char* file : {"clip.safetensors", "clip.mp4", "clip.GIF", "clip.png"}) {
    const auto decoded =
        run({"generate", "--from_latents", "output.safetensors", "--device", "cpu", "--output", file, "--fps", "25"});
    ASSERT_EQ(decoded.status, 0) << decoded.errors;
    // A GIF's comment is cut into blocks, so its words need not be whole in the file's bytes.
    const std::string bytes = read_file(here_ / file);
    EXPECT_TRUE(
        contains_all(comment_in(bytes).value_or(bytes), {"a red ball moving left in the snow", "num_inference_steps"}))
        << file;
  }
  const Exact video = tensor_in("clip.safetensors", "video");
  EXPECT_LT(distance("clip.png", video), 0.3);  // A PNG differs only by rounding.
  EXPECT_LT(distance("clip.GIF", video), 4);
  EXPECT_LT(distance("clip.mp4", video), 4);
  EXPECT_TRUE(contains_all(ffmpeg("clip.mp4", {}).errors, {"h264", "yuv420p", "bt709", "192x128", "25 fps"}));
}

TEST_F(Generate, PromptsStayText) {
  const Words prompts{"[night] a, b [x]", "-i x; $(y) `z` #=\\", "bench", "", "{}", "two\nlines 猫\\"};
  const auto made =
      run(quick(Words{"--prompt"} + prompts + Words{"--negative-prompt=--no", "--output", "-a: %d.mp4", "--json"}));
  ASSERT_EQ(made.status, 0) << made.errors;
  const Json report = Json::parse(made.output);
  EXPECT_EQ(report["prompt"], prompts);
  EXPECT_EQ(report["negative_prompt"], "--no");
  ASSERT_EQ(here_.names().size(), prompts.size());
  for (size_t i = 0; i < prompts.size(); ++i) {
    const std::string bytes = read_file(here_ / fmt::format("-a: %d_{}.mp4", i));
    EXPECT_TRUE(contains_all(
        bytes, {prompts[i], R"("prompt":)" + Json(prompts[i]).dump(), fmt::format(R"("seed":{})", 42 + i)}));
  }
}

TEST_F(Generate, ARandomSeedIsReportedAndRepeats) {
  write_file(here_ / "prompts.txt", "\ufeffone\r\ntwo\r\n");
  const auto first =
      run(quick({"--prompt_file", "prompts.txt", "--seed", "random", "--output", "a.safetensors", "--json"}));
  const std::string seed = Json::parse(first.output)["seed"].dump();
  ASSERT_EQ(run(quick({"--prompt", "one", "--prompt", "two", "--seed", seed, "--output", "b.safetensors"})).status, 0);
  EXPECT_EQ(read_file(here_ / "a.safetensors"), read_file(here_ / "b.safetensors"));
  ASSERT_EQ(
      run(quick({"--prompt", "one", "two", "--seed", seed, "--threads", "1", "--output", "c.safetensors"})).status, 0);
  EXPECT_LT(relative_error(tensor_in("c.safetensors", "video"), tensor_in("a.safetensors", "video")), 1e-5);
}

TEST_F(Generate, OneFrameIsAPicture) {
  ASSERT_EQ(run(quick({"--prompt", "x", "--num_frames", "1"})).status, 0);
  EXPECT_TRUE(contains_all(ffmpeg("output.png", {}).errors, {"Video: png", "48x32"}));
}

/// Returns the environment variable that selects a fake ffmpeg, which fails as on a full disk.
Words failing_ffmpeg(const Scratch& tools, const std::string& before_failing = "") {
  write_file(tools / "ffmpeg", "#!/bin/sh\necho ' libx264 '\n[ \"$2\" = -encoders ] && exit\n" + before_failing +
                                   "\necho 'No space left' >&2\nexit 1\n");
  fs::permissions(tools / "ffmpeg", fs::perms::owner_all);
  return {"UPSLOPE_FFMPEG=" + (tools / "ffmpeg").string()};
}

TEST_F(Generate, AFailedWriteSaysWhichPromptsAreLeft) {
  const auto failed = run(quick({"--prompt", "x", "y", "z", "--seed", "7"}), failing_ffmpeg(Scratch()));
  EXPECT_EQ(failed.status, 1);
  EXPECT_TRUE(contains_all(failed.errors, {"To finish prompt 1 of 3", "leaves prompts 2 to 3 of 3", "--seed 8"}));
}

TEST_F(Generate, LatentsSurviveAFailedWrite) {
  write_file(here_ / "my clip.mp4", "old");
  const auto failed = run(quick({"--prompt", "x", "--output", "my clip.mp4"}), failing_ffmpeg(Scratch()));
  EXPECT_EQ(failed.status, 1);
  EXPECT_TRUE(contains_all(failed.errors, {"No space left", "latents are saved"}));
  EXPECT_EQ(read_file(here_ / "my clip.mp4"), "old");
  EXPECT_EQ(here_.names().size(), 2);

  const size_t start = failed.errors.find("upslope generate");
  const std::string advice = failed.errors.substr(start, failed.errors.find('\n', start) - start);
  const std::string script = R"(cd "$0" && PATH="$1:$PATH" && )" + advice + " --device cpu";
  ASSERT_EQ(Subprocess({"sh", "-c", script, here_.path(), install_root() / "bin"}).finish().status, 0) << advice;
  ASSERT_EQ(run(quick({"--prompt", "x", "--output", "direct.mp4"})).status, 0);
  EXPECT_EQ(read_file(here_ / "my clip.mp4"), read_file(here_ / "direct.mp4"));
}

// `timeout` sends its signal to its child, and then to its group.
TEST_F(Generate, LatentsSurviveASignalThatComesTwice) {
  for (const std::string signal : {"INT", "TERM", "HUP"}) {
    const std::string twice = fmt::format("kill -{0} $PPID; sleep 0.02; kill -{0} $PPID", signal);
    const auto stopped = run(quick({"--prompt", "x", "--output", signal + ".mp4"}), failing_ffmpeg(Scratch(), twice));
    EXPECT_TRUE(contains_all(stopped.errors, {"latents are saved"})) << signal;
  }
}

TEST_F(Generate, CtrlCStopsTheJobAndLeavesNothing) {
  Subprocess program(command(quick({"--prompt", "x", "--height", "1024", "--width", "1024", "--num_inference_steps",
                                    "1000", "--output", "a.safetensors"})));
  EXPECT_TRUE(comes_true([&] { return program.errors_so_far().find("denoise") != std::string::npos; }, 30));
  kill(program.id(), SIGINT);
  const auto stopped = program.finish();
  EXPECT_EQ(stopped.status, 128 + SIGINT);
  EXPECT_TRUE(contains_all(stopped.errors, {"0/1000 steps", "interrupted"}));
  EXPECT_EQ(here_.names(), Words());
}

TEST_F(Program, DevicesListsTheCpu) {
  const Json listed = Json::parse(run({"devices", "--json"}).output);
  EXPECT_EQ(listed["devices"].back()["device"], "cpu");
}

TEST_F(Program, BenchReportsEachStageByOp) {
  const auto made = run({"bench", "--device", "cpu", "--model", model_folder("wan-odd"), "--height", "32", "--width",
                         "32", "--num_frames", "5", "--json"});
  ASSERT_EQ(made.status, 0) << made.errors;
  const Json stages = Json::parse(made.output)["stages"];
  for (const auto& [stage, op] :
       {std::pair{"encode", "gather"}, {"denoise", "qk_norm_rotate"}, {"decode", "convolution"}}) {
    EXPECT_GT(stages[stage]["tflops"], 0);
    EXPECT_GT(stages[stage]["peak_memory_bytes"], 0);
    EXPECT_TRUE(contains_all(stages[stage]["ops"].dump(), {op}));
  }
}

}  // namespace
}  // namespace upslope::test

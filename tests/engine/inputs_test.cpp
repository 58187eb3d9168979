// How a job's pictures, clips, masks and strength become its plan.

#include "support/stored_jobs.h"
#include "upslope/engine/engine.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_record.h"
#include "upslope/io/media/clip_bytes.h"
#include "upslope/io/media/clip_reader.h"
#include "upslope/io/media/picture_bytes.h"
#include "upslope/io/media/subprocess.h"
#include "upslope/models/pixels.h"
#include "upslope/planning/presets.h"

namespace upslope::test {
namespace {

class JobInputs : public testing::Test, public Listener {
 public:
  void warn(const Message& message) override { warnings_ += message.text() + "\n"; }

 protected:
  StoredJob job_of(const std::string& model, const std::string& flags) {
    Json all{{"model", model}, {"prompt", "a"}};
    all.update(Json::parse("{" + flags + "}"));
    warnings_.clear();
    return StoredJob::of(all, *this);
  }

  int64_t steps_of(const std::string& model, const std::string& flags) {
    const StoredJob job = job_of(model, flags);
    return std::ssize(job.model->schedule(job.plan.settings).timesteps);
  }

  std::string warnings_;
};

TEST_F(JobInputs, TakeTheirPipelinesDefaults) {
  const Settings flux = job_of("flux-odd", R"("image": "photo.png", "mask": "inputs/mask.png")").plan.settings;
  EXPECT_EQ(std::tuple(flux.strength, flux.guidance_scale, flux.num_inference_steps, flux.height, flux.width),
            std::tuple(0.6, 7.0, 28, 1024, 1024));
  EXPECT_TRUE(contains_all(warnings_, {"--image is 53x27, and is stretched to 1024x1024", "Give a --width"}));

  const Settings wan = job_of("wan-odd", R"("video": "inputs/clip.webp", "strength": 0.5)").plan.settings;
  EXPECT_EQ(std::tuple(wan.num_frames, wan.height, wan.width), std::tuple(9, 480, 832));
  EXPECT_TRUE(contains_all(warnings_, {"--video has 10 frames", "the first 9"}));
}

TEST_F(JobInputs, ShortenTheScheduleAsEachPipelineRounds) {
  EXPECT_EQ(steps_of("flux-odd", R"("image": "photo.png", "strength": 0.5, "num_inference_steps": 5)"), 3);
  EXPECT_EQ(steps_of("wan-odd", R"("video": "inputs/clip.webp", "strength": 0.5, "num_inference_steps": 5)"), 2);

  const StoredJob few = job_of("flux-odd", R"("image": "photo.png", "strength": 0.2)");
  const Placement cpu{&open_device("cpu"), DType::f32};
  EXPECT_EQ(shortcuts_of(Preset::fastest, *few.model, few.plan.settings, cpu, {}).computed_share, 1);
}

TEST_F(JobInputs, ThatCannotBeUsedAreRefusedWithTheCause) {
  for (const std::vector<std::string>& bad : std::vector<std::vector<std::string>>{
           {"flux-odd", R"("image": "photo.png")", "--image needs a --strength"},
           {"flux-odd", R"("strength": 0.5)", "--strength has nothing to start from. Give --image"},
           {"flux-odd", R"("mask": "inputs/mask.png")", "--mask has nothing to repaint. Give --image"},
           {"flux-odd", R"("image": "photo.png", "strength": 0)", "--strength 0 leaves none of the 28 steps"},
           {"flux-odd", R"("image": "photo.png", "strength": 1.5)", "--strength 1.5 is out of range"},
           {"flux-odd", R"("image": ["photo.png", "photo.png"], "strength": 1)", "takes at most 1"},
           {"flux-odd", R"("image": "photo.png", "mask": "inputs/other.png")", "--mask is 67x90, but --image is 53x27"},
           {"flux-odd", R"("video": "inputs/clip.webp", "strength": 1)", "clip.webp cannot be used"},
           {"sd3-odd", R"("reference_image": "photo.png")", "has no such input"},
           {"wan-odd", R"("last_image": "photo.png")", "has no such input"},
           {"wan-odd", R"("video": "inputs/clip.webp")", "--video needs a --strength"},
           {"wan-odd", R"("video": "inputs/clip.webp", "strength": 0.01)", "leaves none of the 50 steps"},
           {"wan-odd", R"("video": "inputs/clip.webp", "strength": 1, "num_frames": 13)", "--video has 10 frames"},
           {"wan-odd", R"("video": "inputs/clip.webp", "strength": 1, "mask": "inputs/mask.png")", "no such input"},
           {"wan-odd", R"("video": "none.mp4", "strength": 1)", "none.mp4 cannot be used: there is no such file"},
           {"wan-odd", R"("video": "text.json", "strength": 1)", "text.json cannot be used: ffmpeg cannot read it"},
           {"wan-i2v-odd", R"("image": "photo.png", "strength": 1)", "nothing to start from. Give --video"}}) {
    EXPECT_TRUE(throws<InputError>([&] { job_of(bad[0], bad[1]); }, {bad[2]})) << bad[1];
  }
  EXPECT_TRUE(throws<InputError>([] { require_clip_within_limits(242, 1080, 1920); }, {"more than 241 frames"}));
}

TEST_F(JobInputs, AMaskIsReadHoweverItWasSaved) {
  const auto mask_in = [&](const std::string& file) {
    const StoredJob job = job_of("flux-odd", fmt::format(R"("image": "photo.png", "mask": "inputs/{}")", file));
    return binary_mask(job.plan.inputs.at("mask")[0], {27, 53});
  };
  const std::vector<float> expected = mask_in("mask.png");
  EXPECT_GT(std::ranges::count(expected, 0), 100);
  EXPECT_GT(std::ranges::count(expected, 1), 100);
  for (const char* file : {"mask-one-bit.png", "mask-palette.png", "mask-rgb.png", "mask-alpha.png", "mask.jpg"}) {
    EXPECT_EQ(mask_in(file), expected) << file;
  }
  EXPECT_EQ(warnings_.find("--mask"), std::string::npos);
  EXPECT_TRUE(throws<InputError>([&] { mask_in("mask-only-alpha.png"); }, {"only in its transparency"}));
}

TEST_F(JobInputs, AMasksAlphaCountsOnlyInAnErasedCopyOfThePicture) {
  const auto model = job_of("flux-odd", R"("seed": 1)").model;
  const Picture photo = read_picture(data("photo.png"));
  const Picture hole = read_picture(data("inputs/mask.png"));
  const auto erased = [&](Picture picture) {
    for (size_t i = 0; i < hole.pixels.size(); i += 3) picture.alpha.push_back(255 - hole.pixels[i]);
    return picture;
  };
  const auto grey = [&](uint8_t level) { return Picture{27, 53, std::vector(hole.pixels.size(), level)}; };
  const auto read = [&](const Picture& image, const Picture& mask) {
    warnings_.clear();
    JobPlan plan{.inputs = {{"image", {image}}, {"mask", {mask}}}};
    read_inputs(Arguments({}), *model, *this, plan);
    return plan.inputs;
  };
  for (const Picture& image : {photo, erased(photo), resize(photo, 54, 106, Resampling::lanczos)}) {
    EXPECT_EQ(read(image, erased(photo)).at("mask")[0].pixels, hole.pixels);
    EXPECT_TRUE(contains_all(warnings_, {"--mask is --image with a part erased"}));
  }
  EXPECT_EQ(read(erased(photo), erased(photo)).at("image")[0].pixels, photo.pixels);

  EXPECT_EQ(read(grey(0), erased(photo)).at("mask")[0].pixels, photo.pixels);
  EXPECT_TRUE(contains_all(warnings_, {"--mask has transparent parts, which are not read"}));
  for (const Picture& plain : {grey(0), grey(255)}) {
    EXPECT_TRUE(throws<InputError>([&] { read(plain, erased(plain)); }, {"only in its transparency"}));
  }
  read(photo, grey(0));
  EXPECT_TRUE(contains_all(warnings_, {"--mask has no white"}));
}

MARK(long_tier);
TEST_F(JobInputs, DoNotRunTheTextEncoderAgainUnlessItSeesThem) {
  struct Counter final : Listener {
    void progress(Stage stage, double done, int64_t total) override {
      encodings += stage == Stage::encode && done == 0 && total > 1 ? 1 : 0;
      if (stage == Stage::denoise) steps = total;
    }
    int encodings = 0;
    int64_t steps = 0;
  } counter;
  Engine engine({&open_device("cpu"), DType::f32}, Mesh(), {});
  StoredJob job = StoredJob::named("flux-odd-editing", "picture");
  engine.run(job.model, job.plan, counter, {});
  job.plan.inputs["image"] = {read_picture(data("inputs/other.png"))};
  engine.run(job.model, job.plan, counter, {});
  EXPECT_EQ(counter.encodings, 1);
  EXPECT_EQ(counter.steps, 3);
}

TEST(Clips, GiveEveryFrameAsPillowDoes) {
  const Stored stored("inputs");
  for (const char* name : {"clip.webp", "clip.gif", "clip.png"}) {
    Exact values;
    for (const Picture& frame : read_frames(data("inputs") / name)) {
      values.insert(values.end(), frame.pixels.begin(), frame.pixels.end());
    }
    Exact sampled;
    for (size_t i = 0; i < values.size(); i += 7) sampled.push_back(values[i]);
    EXPECT_EQ(sampled, stored.values(name)) << name;
  }
}

TEST(Clips, GiveEachFrameOfAVideoOnceWhateverItsDuration) {
  const Scratch scratch;
  const fs::path gif = data("inputs/clip.gif");
  ASSERT_EQ(Subprocess({ffmpeg_program(), "-i", gif, "-fps_mode", "passthrough", "-c:v", "png", "-pix_fmt", "rgb24",
                        scratch / "lossless.mp4"})
                .finish()
                .status,
            0);
  EXPECT_EQ(digests_of(read_frames(scratch / "lossless.mp4")), digests_of(read_frames(gif)));
}

TEST(Clips, InMemoryAreReadAsFilesAreWithinTheirLimits) {
  constexpr int64_t frame = 425;
  for (const char* name : {"clip.webp", "clip.gif", "clip.png"}) {
    const std::string bytes = read_file(data("inputs") / name);
    EXPECT_EQ(digests_of(decode_frames(bytes, {10'000, 10 * frame})), digests_of(read_frames(data("inputs") / name)));
    EXPECT_TRUE(throws<InputError>([&] { decode_frames(bytes, {10'000, 9 * frame}); }, {"more than 9 frames"})) << name;
    EXPECT_TRUE(throws<InputError>([&] { decode_frames(bytes, {frame - 1, 10 * frame}); }, {})) << name;
  }
}

TEST(Clips, ThatAreCutShortAreRefused) {
  const Scratch scratch;
  for (const char* name : {"clip.webp", "clip.gif", "clip.png"}) {
    const std::string bytes = read_file(data("inputs") / name);
    write_file(scratch / name, bytes.substr(0, bytes.size() / 2));
    EXPECT_TRUE(throws<InputError>([&] { read_frames(scratch / name); }, {"cut short"})) << name;
  }
}

TEST(Pixels, ArePreparedAsInDiffusers) {
  const Stored stored("inputs");
  const auto expect_stored = [&](const std::string& name, const std::vector<float>& values) {
    EXPECT_TRUE(stored.matches(name, {values.begin(), values.end()}, DType::f32, 1e-6));
  };
  const Picture alpha = load_picture(data("inputs/alpha.png"), "image").picture;
  expect_stored("alpha", frames_of({&alpha, 1}, {16, 24}, 4).frame(0));
  expect_stored("crop", pixel_values(centre_crop(alpha, 8, 16), 4));
  const Picture photo = read_picture(data("photo.png"));
  expect_stored("opaque", frames_of({&photo, 1}, {8, 16}, 4).frame(0));
  expect_stored("mask", binary_mask(photo, {16, 24}));
  expect_stored("nearest", interpolate_nearest(pixel_values(photo), ImageSize::of(photo), {5, 7}));
  expect_stored("bilinear", interpolate_bilinear(pixel_values(photo), ImageSize::of(photo), {31, 7}));
  EXPECT_EQ(ImageSize::of(photo).with_area(1024 * 1024, 32), (ImageSize{736, 1440}));
}

}  // namespace
}  // namespace upslope::test

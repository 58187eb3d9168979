// The stored job "pictures" changes by far more than its bound if the text encoder's last state has the final norm, if
// text_norm's weight is not raised by 1, if every block reads the first block's cache, if a text is not causal, or if a
// picture is. It also has alpha, an empty negative prompt, and pictures of two shapes.

#include "support/ranks.h"
#include "support/stored_jobs.h"
#include "upslope/engine/preview.h"
#include "upslope/io/media/picture_bytes.h"
#include "upslope/planning/cost_model.h"

namespace upslope::test::qwen_image21 {
namespace {

constexpr const char* odd = "qwen-image21-odd";
constexpr const char* small = "small-qwen-image-2.1";

struct Warnings final : Listener {
  void warn(const Message& message) override { text += message.text(); }
  std::string text;
};

Placement on_cpu() { return {&open_device("cpu"), DType::f32}; }

Exact latents_of(const std::string& job, const std::string& changes) {
  const auto [model, plan] = StoredJob::named(odd, job, changes);
  return run_job(model, on_cpu(), plan).values;
}

/// Copies the stored model, with one change to one of its files.
std::string edited_model(const Scratch& scratch, const std::string& file, std::string_view from, std::string_view to) {
  fs::copy(model_folder(odd), scratch / "model", fs::copy_options::recursive);
  edit_file(scratch / "model" / file, from, to);
  return scratch / "model";
}

MARK(long_tier.on("npu"), long_tier.on("bf16"), long_tier.on("fp16"));
TEST_P(WholeJob, QwenImage21EqualsDiffusers) { expect_stored_results(odd); }

MARK(long_tier);
TEST_P(WholeJob, QwenImage21EditsInLittleMemory) { expect_the_same_in_little_memory(odd, "pictures"); }
TEST_P(JobOnRanks, QwenImage21Edits) { expect_the_same_in_every_mode(odd, {"pictures"}); }

// The model has three heads and three blocks, so some ranks have no head, and one stage has no block.
TEST_P(JobOnRanks, QwenImage21sPrefixIsCachedInProductsOfModes) {
  on_ranks({.ranks = 4, .platform = GetParam()}, [&](Communicator& world, Device& device) {
    const auto expect_close = [&](const StoredJob& job, const ParallelConfig& parallel, double bound) {
      const Outcome shared = run_job(job.model, {&device, DType::f32}, job.plan, Mesh(parallel, world));
      if (world.rank() > 0) return;
      const Mesh alone({.pipeline_patches = parallel.pipeline_patches});
      const Outcome like = run_job(job.model, {&device, DType::f32}, job.plan, alone);
      EXPECT_LE(relative_error(shared.values, like.values), bound) << parallel.flags();
    };
    const StoredJob job = StoredJob::named(odd, "pictures");
    for (const ParallelConfig& parallel : {ParallelConfig{.tensor = 4},
                                           {.ulysses = 4},
                                           {.pipeline = 4},
                                           {.ulysses = 2, .ring = 2},
                                           {.tensor = 2, .ulysses = 2},
                                           {.ring = 2, .pipeline = 2},
                                           {.pipeline = 2, .cfg = 2, .pipeline_patches = 3},
                                           {.tensor = 2, .pipeline = 2, .pipeline_patches = 2}}) {
      expect_close(job, parallel, 1e-4);
    }
    if (!marks::has_int8({&device, DType::f32})) return;
    const auto model = small_model(small);
    const StoredJob in_8_bits{model, small_plan(*model, R"({"quantize": "int8", "attention_bits": 16})")};
    expect_close(in_8_bits, {.tensor = 2, .pipeline = 2}, 0.02);
    expect_close(in_8_bits, {.ulysses = 2, .ring = 2}, 0.02);
  });
}

// With as many warm-up steps as steps, PipeFusion fills its own cache beside the prefix's, and is exact.
MARK(long_tier);
TEST(QwenImage21, PipeFusionKeepsThePrefix) {
  const auto [model, plan] = StoredJob::named(odd, "pictures");
  const Outcome warm = run_job(model, on_cpu(), plan, Mesh({.pipeline_patches = 2, .warmup_steps = 3}));
  EXPECT_TRUE(Stored(odd).matches("pictures.latents", warm.values, DType::f32, 1e-3));
}

MARK(long_tier);
TEST(QwenImage21, ShortcutsStayNearTheExactResult) {
  const auto model = small_model(small);
  const auto values_with = [&](const std::string& shortcut) {
    Job::Plan plan = small_plan(*model, fmt::format(R"({{"num_inference_steps": 12{}}})", shortcut));
    return run_job(model, on_cpu(), plan).values;
  };
  const Exact exact = values_with("");
  for (const char* shortcut :
       {R"(, "quantize": "int8", "attention_bits": 16)", R"(, "computed_share": 0.7)",
        R"(, "use_fbcache": true, "cache_threshold": 1)", R"(, "use_teacache": true, "cache_threshold": 0.5)"}) {
    const double error = relative_error(values_with(shortcut), exact);
    EXPECT_GT(error, 0) << shortcut;
    EXPECT_LE(error, 0.1) << shortcut;
  }
}

TEST(QwenImage21, HasThePipelinesDefaults) {
  const auto settings_with = [](const std::string& changes) {
    return StoredJob::named(odd, "text", changes).plan.settings;
  };
  const Settings plain = settings_with(R"({"height": null, "width": null, "num_inference_steps": null})");
  EXPECT_EQ(std::tuple(plain.height, plain.width, plain.num_inference_steps), std::tuple(1024, 1024, 40));
  EXPECT_FALSE(stored_model(odd)->is_guided(plain));
  const Settings wide = settings_with(R"({"height": null, "width": 250, "output_resolution": 100})");
  EXPECT_EQ(std::pair(wide.height, wide.width), std::pair(int64_t{96}, int64_t{224}));
  // The last picture is 53x27.
  const Settings edit = settings_with(R"({"height": null, "width": null, "image": ["inputs/other.png", "photo.png"]})");
  EXPECT_EQ(std::pair(edit.height, edit.width), std::pair(int64_t{736}, int64_t{1440}));
}

TEST(QwenImage21, TakesTheStepsOfItsSampleSigmas) {
  const Scratch scratch;
  const std::string folder =
      edited_model(scratch, "model_index.json", R"("sample_sigmas": null)", R"("sample_sigmas": [1.0, 0.75, 0.25])");
  Warnings warnings;
  const auto [model, plan] =
      StoredJob::of({{"model", folder}, {"prompt", "a"}, {"num_inference_steps", 9}, {"flow_shift", 3}}, warnings);
  EXPECT_TRUE(contains_all(warnings.text, {"--num_inference_steps has no effect", "3 steps"}));
  // The shift makes the sigmas 1, 0.9 and 0.5, which are then stretched to end at 0.02.
  const std::vector<float> sigmas = model->schedule(plan.settings).sigmas;
  EXPECT_LE(relative_error(Exact(sigmas.begin(), sigmas.end()), Exact{1, 0.804, 0.02, 0}), 1e-6);
}

TEST(QwenImage21, RefusesOrWarnsOfWhatItCannotHonour) {
  const auto is_refused = [](const std::string& changes, const std::vector<std::string>& words) {
    return throws<InputError>([&] { latents_of("pictures", changes); }, words);
  };
  EXPECT_TRUE(is_refused(R"({"guidance_scale": 4})", {"--guidance_scale", "--true_cfg_scale"}));
  EXPECT_TRUE(is_refused(R"({"negative_prompt": null})", {"--true_cfg_scale needs a --negative_prompt"}));
  EXPECT_TRUE(is_refused(R"({"output_resolution": 32})", {"--output_resolution", "image processor", "higher"}));

  const Scratch scratch;
  const std::string folder =
      edited_model(scratch, "transformer/config.json", R"("causal_condition": true)", R"("causal_condition": false)");
  EXPECT_TRUE(throws<InputError>([&] { stored_model(folder); }, {"causal_condition", "must be true"}));

  Warnings warnings;
  StoredJob::of({{"model", odd}, {"prompt", "xyz"}, {"negative_prompt", "b"}, {"max_sequence_length", 2}}, warnings);
  EXPECT_TRUE(contains_all(warnings.text, {"--negative_prompt has no effect", "all 3 tokens"}));
}

// diffusers has no pipeline for this. The picture stays a reference when a job also starts from it.
MARK(long_tier);
TEST(QwenImage21, StartsFromAPicture) {
  const std::string job = R"("image": "photo.png", "height": 64, "width": 128)";
  const auto [model, plan] =
      StoredJob::named(odd, "pictures", fmt::format(R"({{{}, "mask": "inputs/mask.png"}})", job));
  const auto values_with = [&](uint8_t mask, const std::string& prompt) {
    Job::Plan changed = plan;
    std::ranges::fill(changed.inputs.at("mask")[0].pixels, mask);
    changed.settings.prompt = {prompt};
    return run_job(model, on_cpu(), changed).values;
  };
  EXPECT_EQ(values_with(0, "a cat"), values_with(0, "the other"));
  EXPECT_GT(relative_error(values_with(255, "a cat"), values_with(255, "the other")), 0.01);
  EXPECT_LE(relative_error(values_with(255, plan.settings.prompt[0]),
                           latents_of("pictures", fmt::format(R"({{{}, "strength": 0.6}})", job))),
            1e-6);
}

MARK(long_tier);
TEST(QwenImage21, APngHasTheAlphaAndAPreviewIsOverWhite) {
  auto [model, plan] = StoredJob::named(odd, "text");
  plan.outputs_latents = false;
  const Exact rgba = run_job(model, on_cpu(), plan).values;
  const Scratch scratch;
  Listener nobody;
  plan.output = scratch / "out.png";
  Job(model, on_cpu(), plan).run(nobody);
  const Picture saved = load_picture(plan.output, "image").picture;

  Pipeline pipeline(model, on_cpu(), nobody);
  const Tensor stored = Stored(odd).tensor("text.latents", open_device("cpu"));
  const Picture preview =
      preview_of(model->from_stored(stored, model->latents(plan.settings)).at("image"), pipeline.decoder());
  ASSERT_EQ(4 * saved.alpha.size(), rgba.size());
  ASSERT_EQ(preview.pixels.size(), saved.pixels.size());
  for (size_t i = 0; i < saved.pixels.size(); ++i) {
    const double colour = rgba[(i / 3 * 4) + (i % 3)];
    const double alpha = rgba[(i / 3 * 4) + 3];
    ASSERT_NEAR(saved.pixels[i], 255 * colour, 0.51);
    ASSERT_NEAR(saved.alpha[i / 3], 255 * alpha, 0.51);
    ASSERT_NEAR(preview.pixels[i], 255 * (1 - (alpha * (1 - colour))), 0.6);
  }
}

MARK(long_tier);
TEST(QwenImage21, TheCostModelCountsThePrefix) {
  const auto model = open_random_model("qwen-image-2.1", {.is_blank = true});
  Settings settings = model->defaults();
  settings.prompt = {""};
  const auto cost_with = [&](const Inputs& inputs) {
    return Cost::of(Workload::of(model, settings, inputs, DType::bf16), Hardware::named("h100"), {});
  };
  const Cost text = cost_with({});
  const Cost edit = cost_with(model->blank_inputs(settings));
  // A picture adds 4096 keys and values of width 4096 to each of 32 blocks, and about one more pass.
  EXPECT_NEAR(edit.memory_bytes - text.memory_bytes, 0x1p31, 0x1p25);
  const double attention = 32 * 4 * 0x1p36 / Hardware::named("h100").flops;
  EXPECT_NEAR(edit.step_seconds - text.step_seconds, attention, 0.4 * attention);
  EXPECT_NEAR(edit.seconds / edit.step_seconds, 41, 0.5);
}

MARK(long_tier, needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST(QwenImage21, TheRandomModelHasThePublishedSizes) {
  const fs::path real = outside_folder("UPSLOPE_TEST_REAL_CONFIGS");
  const auto json_of = [&](const char* file) { return Json::parse(read_file(real / file)); };
  const Json configs{{"index", json_of("Qwen-Image-2.1/model_index.json")},
                     {"scheduler", json_of("Qwen-Image-2.1/scheduler/scheduler_config.json")},
                     {"text_encoder", json_of("Qwen-Image-2.1/text_encoder/config.json")},
                     {"transformer", json_of("derived/Qwen-Image-2.1/transformer/config.json")},
                     {"vae", json_of("Qwen-Image-2.1/vae/config.json")}};
  const auto figures_of = [](const std::shared_ptr<const Model>& model) {
    Listener nobody;
    Settings settings = model->defaults();
    settings.prompt = {"a"};
    settings = model->fit(settings, nobody);
    const Workload work = Workload::of(model, settings, model->blank_inputs(settings), DType::bf16);
    return std::tuple(work.weight_bytes, work.other_flops, work.prefix_keys, model->schedule(settings).sigmas);
  };
  EXPECT_EQ(figures_of(open_model(*random_model("published", configs.dump(), {.is_blank = true}))),
            figures_of(open_random_model("qwen-image-2.1", {.is_blank = true})));
}

}  // namespace
}  // namespace upslope::test::qwen_image21

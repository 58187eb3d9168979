#include "upslope/sampling/magcache.h"

#include "support/jobs.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/planning/cost_model.h"

namespace upslope::test {
namespace {

/// Draws a computed step as #, and a skipped one as a dot.
std::string drawn_schedule(const Model& model, const Settings& settings, Branch branch = conditional) {
  std::string drawn;
  for (const bool computes : magcache_schedule(model, settings, branch)) drawn += computes ? '#' : '.';
  return drawn;
}

// The schedules come from the rules and the settings in the authors' scripts.
TEST(MagCache, SkipsThePublishedSteps) {
  for (const auto& [name, prompt, negative] : std::vector<std::array<std::string, 3>>{
           {"wan-1.3b", "##########....#....#....#....#....#...#..#..#.#.##",
            "##########....#....#....#....#....#...#..#..#.#.##"},
           {"wan-1.3b", "######....#....#....#...#..#.#", "######....#....#....#...#..#.#"},
           {"wan-14b", "##########......#......#......#.....#....#..#..#.#",
            "##########......#......#......#.....#....#..#..#.#"},
           {"wan-i2v-14b", "########......#......#.....#....#..#..#.", "########......#......#.....#....#..#..#."},
           {"wan-vace-1.3b", "##########...#...#...#..#..#..#..#.#.#.#.#########",
            "##########...#...#...#..#..#..#..#.#.#.#.#########"},
           {"flux-dev", "###..#...#.#.....#.....#..#.", "###..#...#.#.....#.....#..#."},
           {"flux-dev", "#####.#..#...#...#..#.....#.....#.....#.....#..#..",
            "#####.#..#...#...#..#.....#.....#.....#.....#..#.."},
           {"flux-kontext", "######.#..##....#....#..#.##", "######.#..##....#....#..#.##"},
           {"qwen-image", "################.###.#.#.#.#.#.#..#..#.#.#########",
            "################.###.#.#.#.#.#.#..#..#.#.#########"},
       }) {
    const auto model = open_random_model(name, {.is_blank = true});
    Settings settings = model->defaults();
    settings.num_inference_steps = std::ssize(prompt);
    settings.shortcuts.use_magcache = true;
    EXPECT_EQ(drawn_schedule(*model, settings), prompt) << name;
    EXPECT_EQ(drawn_schedule(*model, settings, unconditional), negative) << name;
  }
}

// The authors count passes, and so let I2V's negative prompt begin to skip a step sooner. Here both begin together.
TEST(MagCache, SkipsThePublishedStepsOfWan22) {
  const auto a14b = [](int channels, double shift, double boundary) {
    const Json transformer{{"num_layers", 40}, {"in_channels", channels}, {"out_channels", 16}};
    const Json configs{
        {"index", {{"boundary_ratio", boundary}}},
        {"scheduler", {{"prediction_type", "flow_prediction"}, {"use_flow_sigmas", true}, {"flow_shift", shift}}},
        {"transformer", transformer},
        {"transformer_2", transformer},
        {"vae", Json::object()},
        {"text_encoder", {{"d_model", 4096}}}};
    return open_model(*random_model("a14b", configs.dump(), {.is_blank = true}));
  };
  const auto ti2v = open_random_model("wan-ti2v-5b", {.is_blank = true});
  for (const auto& [model, images, drawn] :
       {std::tuple{a14b(16, 12, 0.875), 0, "##########..#..#..#..#..#.######.#.#.###"},
        {a14b(36, 5, 0.9), 1, "##################..#..#..#.#.#.#.######"},
        {ti2v, 0, "##########..#..#..#..#..#..#..#..#..#.#.#.#.#.#.#."},
        {ti2v, 1, "##########..#..#..#..#..#..#..#..#..#.#.#.#.#.###."}}) {
    Settings settings = model->defaults();
    settings.input_counts["image"] = images;
    settings.shortcuts.use_magcache = true;
    EXPECT_EQ(drawn_schedule(*model, settings), drawn);
    EXPECT_EQ(drawn_schedule(*model, settings, unconditional), drawn);
  }
}

TEST(MagCache, LendsNoTableToAnotherModel) {
  for (const char* name :
       {"flux-schnell", "flux-fill", "wan-flf2v-14b", "wan-vace-14b", "qwen-image-edit", "small-wan"}) {
    const auto model = open_random_model(name, {.is_blank = true});
    EXPECT_TRUE(throws<InputError>([&] { magcache_table(*model, model->defaults()); }, {"upslope calibrate"})) << name;
  }
}

TEST(MagCache, StartsExactlyAgainWithASecondTransformer) {
  const auto model = stored_model("wan-a14b-odd");
  const Settings settings = small_plan(*model, R"({"num_inference_steps": 20, "use_magcache": true, "mag_ratios": [1],
      "max_skip_steps": 20})")
                                .settings;
  const std::vector<float> timesteps = model->schedule(settings).timesteps;
  const auto second =
      static_cast<size_t>(std::ranges::count_if(timesteps, [&](float t) { return model->transformer_at(t) == 0; }));
  std::string expected(20, '.');
  std::fill_n(expected.begin(), std::max<size_t>((second + 2) / 5, 1), '#');
  std::fill_n(&expected.at(second), ((20 - second) / 5) + 1, '#');
  EXPECT_EQ(drawn_schedule(*model, settings), expected);
}

TEST(MagCache, FollowsAStrengthAndARareNegativePrompt) {
  const auto model = stored_model("wan-odd");
  Settings settings = small_plan(*model, R"({"num_inference_steps": 8, "use_magcache": true, "retention_ratio": 0,
      "mag_ratios": [1, 2, 1, 1, 1, 1, 2, 1], "max_skip_steps": 8, "negative_every": 2})")
                          .settings;
  EXPECT_EQ(drawn_schedule(*model, settings), "##....#.");
  EXPECT_EQ(drawn_schedule(*model, settings, unconditional), "#.#...#.");
  settings.strength = 0.5;
  EXPECT_EQ(drawn_schedule(*model, settings), "#.#.");
}

TEST(MagCache, TheCostModelCountsItsSteps) {
  const auto model = stored_model("wan-odd");
  Job::Plan plan = small_plan(*model, R"({"num_inference_steps": 10})");
  const auto seconds = [&] {
    return Cost::of(Workload::of(model, plan.settings, {}, DType::f32), Hardware::named("cpu"), {}).seconds;
  };
  const double exact = seconds();
  plan.settings.shortcuts = {.use_magcache = true, .mag_ratios = {1}};
  EXPECT_NEAR(seconds() / exact, 0.4, 1e-9);
  EXPECT_EQ(run_job(model, {&open_device("cpu"), DType::f32}, plan).report.passes, 8);
}

TEST(MagCache, APresetTakesItUnlessAFlagChoosesAnotherCache) {
  const auto model = open_random_model("wan-1.3b", {.is_blank = true});
  const auto chosen = [&](const Arguments::Values& flags) {
    Listener nobody;
    return with_shortcuts(Arguments(flags), *model, model->defaults(), {&open_device("cpu"), DType::f32}, {}, nobody)
        .shortcuts;
  };
  const Shortcuts fastest = chosen({{"preset", {"fastest"}}});
  EXPECT_EQ(std::tuple(fastest.use_magcache, fastest.cache_threshold, fastest.max_skip_steps),
            std::tuple(true, 0.12, 4));
  EXPECT_EQ(chosen({{"preset", {"fast"}}}).max_skip_steps, 2);
  const Shortcuts fixed = chosen({{"preset", {"fast"}}, {"computed_share", {"0.5"}}});
  EXPECT_FALSE(fixed.use_magcache || fixed.retention_ratio || fixed.cache_threshold);
  EXPECT_EQ(chosen({{"preset", {"fast"}}, {"use_teacache", {"true"}}}).cache_threshold, 0.08);
}

}  // namespace
}  // namespace upslope::test

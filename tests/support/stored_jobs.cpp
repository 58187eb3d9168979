#include "support/stored_jobs.h"

#include "support/ranks.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/model_flags.h"

namespace upslope::test {
namespace {

Json stored_jobs_of(const std::string& results) { return Json::parse(Stored(results).metadata().at("jobs")); }

Arguments arguments_of(const Json& flags) {
  const Flags files = input_flags();
  Arguments::Values values;
  for (const auto& [flag, given] : flags.items()) {
    for (const Json& value : given.is_array() ? given : Json::array({given})) {
      std::string word = value.is_string() ? value.get<std::string>() : value.dump();
      if (flag == "model") word = model_folder(word);
      if (has_flag(files, flag)) word = test::data(word);
      values[flag].push_back(word);
    }
  }
  return Arguments(values);
}

}  // namespace

StoredJob StoredJob::of(const Json& flags, Listener& listener) {
  const Arguments arguments = arguments_of(flags);
  const auto model = open_requested_model(read_model_request(arguments, nullptr, listener), listener);
  Job::Plan plan = read_plan(arguments, *model, listener);
  plan.outputs_latents = true;
  plan.replaces_files = true;
  return {model, plan};
}

StoredJob StoredJob::named(const std::string& results, const std::string& job, const std::string& changes) {
  Json flags{{"model", results}};
  flags.update(stored_jobs_of(results).at(job));
  flags.merge_patch(Json::parse(changes));
  Listener nobody;
  return of(flags, nobody);
}

Weight WholeJob::result_of(const std::shared_ptr<const Model>& model, Job::Plan plan) {
  const Scratch scratch;
  plan.output = scratch / "out.safetensors";
  Job(model, placement(), plan).run(nobody_);
  return Safetensors(plan.output).weight(plan.outputs_latents ? "latents" : "video");
}

void WholeJob::expect_stored_results(const std::string& results, int64_t step) {
  const Stored stored(results);
  const int64_t every = stored.metadata().contains("every") ? std::stoi(stored.metadata().at("every")) : 1;
  const Json jobs = stored_jobs_of(results);
  ASSERT_FALSE(jobs.empty());
  for (const auto& [job, flags] : jobs.items()) {
    const auto [model, plan] = StoredJob::named(results, job);
    const Weight latents = result_of(model, plan);
    const Weight video = result_of(model, {.settings = plan.settings, .saved_latents = latents});
    const Exact pixels = values_in(video);
    Exact sampled;
    for (int64_t i = 0; i < std::ssize(pixels); i += every) {
      const int64_t pixel = i / video.shape()[-1];
      const int64_t row = pixel / plan.settings.width;
      if (pixel % step == 0 && row % step == 0 && row / plan.settings.height % step == 0) sampled.push_back(pixels[i]);
    }
    EXPECT_TRUE(stored.matches(job + ".video", sampled, dtype(), 1e-3));
    EXPECT_TRUE(stored.matches(job + ".latents", values_in(latents), dtype(), 1e-3));
    EXPECT_EQ(latents.shape(), stored.weight(job + ".latents").shape()) << job;
  }
}

void WholeJob::expect_the_same_in_little_memory(const std::string& results, const std::string& job) {
  const StoredJob stored = StoredJob::named(results, job);
  const Settings& settings = stored.plan.settings;
  const auto latents_with = [&](const MemoryPlan& memory) {
    Pipeline pipeline(stored.model, placement(), nobody_, memory);
    const std::array texts{settings.prompt[0], settings.negative_prompt};
    const std::vector<HostConditioning> encoded = pipeline.encode_prompts(texts, stored.plan.inputs, settings);
    return values_in(
        pipeline.denoise(settings, {encoded[0], encoded[1], pipeline.encode_inputs(stored.plan.inputs, settings)}));
  };
  const Exact resident = latents_with({});
  EXPECT_EQ(latents_with({.resident_share = 0}), resident);
  EXPECT_EQ(latents_with({.resident_share = 0.5}), resident);
  EXPECT_EQ(latents_with({.uses_graph = true, .overlaps_cfg_passes = stored.model->is_guided(settings)}), resident);
  // Strips round differently, so they are held to the bound of a whole job.
  EXPECT_TRUE(Stored(results).matches(job + ".latents", latents_with({.encoder_strips = 2}), dtype(), 1e-3));
}

MARK_SUITE(WholeJob, long_tier.on("npu fp32"));
UPSLOPE_ON_EVERY_DEVICE(WholeJob, false);

void JobOnRanks::expect_the_same_in_every_mode(const std::string& results, const std::vector<std::string>& jobs) {
  on_ranks({.ranks = 3, .platform = GetParam()}, [&](Communicator& world, Device& device) {
    const auto values_under = [&](const ParallelConfig& parallel, const StoredJob& job) {
      const bool takes_part = world.rank() < parallel.ranks();
      const auto group = world.split(takes_part ? 0 : 1);
      return takes_part ? run_job(job.model, {&device, DType::f32}, job.plan, Mesh(parallel, *group)).values : Exact();
    };
    const auto expect_the_same = [&](const StoredJob& job, const std::vector<ParallelConfig>& modes) {
      const Exact alone = values_under({}, job);
      for (const ParallelConfig& parallel : modes) {
        const Exact shared = values_under(parallel, job);
        if (world.rank() > 0) continue;
        EXPECT_LE(relative_error(shared, alone), 1e-4) << parallel.flags();
      }
    };
    for (const std::string& name : jobs) {
      SCOPED_TRACE(name);
      StoredJob job = StoredJob::named(results, name);
      expect_the_same(job, {{.tensor = 2}, {.ulysses = 2}, {.ring = 3}, {.pipeline = 2}, {.cfg = 2}});
      job.plan.settings.prompt.emplace_back("the other");
      job.plan.outputs_latents = false;
      expect_the_same(job, {{.data = 2}});
    }
  });
}

MARK_SUITE(JobOnRanks, distributed, unsanitized, long_tier);
INSTANTIATE_TEST_SUITE_P(, JobOnRanks, testing::ValuesIn(platform_names()),
                         [](const auto& test) { return test.param; });

}  // namespace upslope::test

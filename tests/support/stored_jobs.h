#pragma once

// Fixtures for the jobs that tests/reference/models/ lists, and whose results make_models.py stores. A family's tests
// add cases to them with TEST_P, and need no instantiation.

#include "support/jobs.h"

namespace upslope::test {

/// A job as `upslope generate` reads it from its flags. It gives latents.
struct StoredJob {
  std::shared_ptr<const Model> model;
  Job::Plan plan;

  /// `flags` has a value or a list for each flag. It names the model and the input files as they lie in tests/data.
  static StoredJob of(const Json& flags, Listener& listener);
  /// Reads a job of tests/data/`results`.safetensors. `changes` is JSON, in which null removes a flag.
  static StoredJob named(const std::string& results, const std::string& job, const std::string& changes = "{}");
};

/// Runs on every device, in every type.
class WholeJob : public DeviceTest {
 protected:
  /// Runs a job, and returns its latents or its video.
  Weight result_of(const std::shared_ptr<const Model>& model, Job::Plan plan);

  /// Expects diffusers' latents and pixels from every job of `results`. The stored video holds one pixel in every
  /// `step` along each of its axes, or one value in `every` of them all.
  void expect_stored_results(const std::string& results, int64_t step = 1);
  /// Expects the same result with streamed blocks, with replayed graphs, and with the VAE in strips.
  void expect_the_same_in_little_memory(const std::string& results, const std::string& job);

  Listener nobody_;
};

/// Runs on every platform, in fp32.
class JobOnRanks : public testing::TestWithParam<std::string> {
 protected:
  /// Expects one rank's result from every exact kind of parallelism. Call it once in a test.
  static void expect_the_same_in_every_mode(const std::string& results, const std::vector<std::string>& jobs);
};

}  // namespace upslope::test

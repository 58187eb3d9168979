#pragma once

#include <mutex>

#include "upslope/engine/conditioning_cache.h"
#include "upslope/engine/failure_barrier.h"
#include "upslope/engine/job_plan.h"
#include "upslope/models/encoders/resident_layers.h"
#include "upslope/planning/memory_planner.h"
#include "upslope/sampling/pipeline.h"

namespace upslope {

/// Runs one job after another on a device, and keeps the transformer, the VAE and the encoders there between them where
/// they fit. A job's result does not depend on what ran before. With several ranks, all make the same calls in the same
/// order.
class Engine {
 public:
  struct Options {
    int ranks_on_device = 1;
    /// Connects all ranks. With several ranks, it is needed to go on after a job fails or is cancelled.
    HostCommunicator* hosts = nullptr;
    bool is_for_one_job = false;              // The transformer is then unloaded before the last prompt is decoded.
    size_t cached_bytes = size_t{256} << 20;  // The conditioning of recent prompts and pictures may take this much.
  };

  /// Only the first rank's hooks are called. Any of them may be null.
  struct Hooks {
    std::function<void(const Weight&)> on_latents{};          // Gets each prompt's latents once they are denoised.
    std::function<void(std::span<const float>)> on_values{};  // Gets each frame, or all of a prompt's latents.
    std::function<void(size_t index)> on_prompt_done{};
    /// Once this returns true, the job throws Cancelled: a single rank at its next progress report, and several ranks
    /// after the step. Pipeline stages and data-parallel replicas do not share their steps, so they stop before the
    /// next decoding.
    std::function<bool()> is_cancelled{};
    /// This is polled after each step that all ranks take together, if the memory plan has room for the VAE.
    std::function<bool()> wants_preview{};
    std::function<void(const Picture&)> on_preview{};
    /// May overwrite each of a prompt's draws of noise. It works only with a single rank.
    std::function<void(int64_t prompt, int64_t draw, std::span<float>)> on_noise{};
    /// Returns what a prompt's denoising starts from, in diffusers' layout. It too works only with a single rank.
    std::function<Tensor(size_t prompt)> first_latents{};
    Pipeline::OnResidual on_residual{};  // It gets only this rank's tokens.
    /// Returns the job that will run next on the same model, or null if that is not yet known. Where there is room, a
    /// single rank encodes its prompts behind a step of this job, so that the device does not wait for the host.
    std::function<const JobPlan*()> next_job{};
  };

  Engine(Placement placement, Mesh mesh, Options options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Plans the job's memory, or throws an InputError where it cannot fit. It touches no device and no other rank, so
  /// any thread may call it at any time.
  MemoryPlan dry_run(const std::shared_ptr<const Model>& model, const JobPlan& plan);

  /// Checks the weights and loads them now, which the first job would do otherwise.
  void load(const std::shared_ptr<const Model>& model, std::optional<size_t> max_device_memory, Listener& listener,
            std::optional<DType> quantize = {});

  /// Runs a job. A `model` other than the last one replaces that one on the device. If the two have one base, only the
  /// weights that their LoRAs touch are rewritten.
  JobReport run(const std::shared_ptr<const Model>& model, const JobPlan& plan, Listener& listener, const Hooks& hooks);

  /// Returns false once a job has failed at a point that left the ranks out of step.
  bool is_usable() const { return is_usable_; }

 private:
  class Run;

  struct PlannedJob {
    std::weak_ptr<const Model> model;  // A later model may have the same address.
    MemoryPlan memory;
  };

  /// Unloads the encoders' layers that a job with this plan has no room for.
  void fit_encoders(const Model& model, const MemoryPlan& memory);
  Pipeline& pipeline_for(const std::shared_ptr<const Model>& model, const MemoryPlan& memory, Listener& listener);

  Placement placement_;
  Mesh mesh_;
  Options options_;
  AvailableMemory available_;  // This was measured before anything was loaded.
  std::shared_ptr<const Model> model_;
  std::unique_ptr<Pipeline> pipeline_;
  ResidentLayers encoders_;
  ConditioningCache conditioning_;
  bool is_usable_ = true;

  std::mutex mutex_;
  LruCache<PlannedJob> plans_;
};

}  // namespace upslope

#pragma once

#include "upslope/sampling/flat_latents.h"
#include "upslope/sampling/sampler.h"
#include "upslope/sampling/stage_runner.h"

namespace upslope {

/// This rank's share of a prompt's latents, from the first noise to the result, as FlatLatents. Each pipeline patch has
/// a sampler of its own, and may be a step ahead of the next.
class LatentState {
 public:
  struct Start {
    LatentSpecs specs;
    SchedulerConfig scheduler;
    Schedule schedule;
    InitLatents init;
    /// Draws the whole noise of a later step. Each copy of this function gives the same sequence of draws.
    std::function<Latents()> fresh_noise;
    Device* device;
    bool predicts_original_sample = false;
  };

  /// `runner` says which tokens are this rank's.
  LatentState(const Start& start, const StageRunner& runner, int pipeline_patches);

  Tensor of(int pipeline_patch) const;
  /// Takes a step with classifier-free guidance. Where `uncond` is absent, it reuses the last `cond - uncond`.
  void step(int64_t index, int pipeline_patch, const Tensor& cond, const Tensor& uncond, const Guidance& guidance);

  /// Gathers the whole latents on every rank of the replica.
  Latents gathered(const Mesh& mesh) const;
  /// Gathers the clean latents that the last velocity predicts. It needs `predicts_original_sample`.
  Latents pred_original_sample(const Mesh& mesh) const;

 private:
  /// Inpainting keeps the clean latents outside its mask.
  struct Inpainting {
    Tensor mask;
    Tensor clean;
    Tensor noise;

    /// Returns `latents` inside the mask, and outside it the clean latents noised to this sigma.
    Tensor blend(const Tensor& latents, float sigma) const;
  };

  struct PipelinePatch {
    FlatLatents layout;
    Range rows;  // These are the patch's rows within the whole sequence's flat latents.
    Tensor latents;
    std::unique_ptr<Sampler> sampler;
    Inpainting inpainting;
    Tensor cond_minus_uncond{};
    std::function<Tensor()> pred_original_sample{};

    Tensor guided(const Tensor& cond, const Guidance& guidance) const;
  };

  Latents gathered(const Mesh& mesh, const std::function<Tensor(const PipelinePatch&)>& latents_of) const;

  LatentSpecs specs_;
  FlatLatents whole_;
  std::vector<float> sigmas_;
  bool predicts_original_sample_;
  std::vector<PipelinePatch> pipeline_patches_;
};

}  // namespace upslope

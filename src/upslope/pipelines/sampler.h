#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "upslope/core/tensor.h"
#include "upslope/io/config.h"

namespace upslope {

enum class Solver : uint8_t { unipc, euler };

constexpr std::string_view format_as(Solver solver) { return solver == Solver::unipc ? "unipc" : "euler"; }

struct SamplerConfig {
  Solver solver = Solver::unipc;
  double shift = 5;
  int64_t train_timesteps = 1000;
  int64_t order = 2;  // of UniPC: 1 or 2

  static SamplerConfig read(const Config& config);
};

/// Follows a flow from noise, at sigma 1, to a sample, at 0. It works element by element, so a band of the latents can
/// have a sampler of its own.
class Sampler {
 public:
  /// diffusers' UniPCMultistepScheduler or FlowMatchEulerDiscreteScheduler.
  static std::unique_ptr<Sampler> make(const SamplerConfig& config, int64_t steps);
  virtual ~Sampler() = default;

  /// What the model is told at each step.
  const std::vector<float>& timesteps() const { return timesteps_; }

  /// The next latents, from these and the model's velocity at them. Steps come in order, from 0.
  virtual Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) = 0;

 protected:
  std::vector<float> timesteps_;
  std::vector<float> sigmas_;  // one for each step, and then 0
};

}  // namespace upslope

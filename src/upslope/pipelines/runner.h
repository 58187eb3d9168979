#pragma once

#include <functional>
#include <memory>

#include "upslope/core/replay.h"
#include "upslope/models/network.h"

namespace upslope {

/// Makes a denoiser's passes. This has the only loop over its blocks, so whatever skips or repeats them belongs here.
class Runner {
 public:
  struct Options {
    bool replays = false;  // the blocks are captured as a graph
    std::function<void()> after_block = nullptr;
  };

  Runner(std::unique_ptr<const Denoiser> denoiser, Options options);

  const Denoiser& denoiser() const { return *denoiser_; }
  Tensor velocity(const Tensor& latents, int64_t step);

 private:
  Tensor run_blocks(Tensor x, const Tensor& time) const;

  std::unique_ptr<const Denoiser> denoiser_;
  Options options_;
  Replay replay_;
};

}  // namespace upslope

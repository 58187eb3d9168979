#include "upslope/pipelines/runner.h"

namespace upslope {

Runner::Runner(std::unique_ptr<const Denoiser> denoiser, Options options)
    : denoiser_(std::move(denoiser)),
      options_(std::move(options)),
      replay_([this](std::span<const Tensor> inputs) { return run_blocks(inputs[0], inputs[1]); }) {}

Tensor Runner::run_blocks(Tensor x, const Tensor& time) const {
  for (int64_t i = 0; i < denoiser_->depth(); ++i) {
    x = denoiser_->block(i, x, time);
    if (options_.after_block) options_.after_block();
  }
  return x;
}

Tensor Runner::velocity(const Tensor& latents, int64_t step) {
  const Tensor time = denoiser_->time(step);
  const Tensor x = options_.replays ? replay_(std::array{denoiser_->embed(latents), time})
                                    : run_blocks(denoiser_->embed(latents), time);
  return denoiser_->head(x, time);
}

}  // namespace upslope

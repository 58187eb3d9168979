#pragma once

#include <concepts>
#include <functional>

#include "upslope/core/tensor.h"

namespace upslope {

/// A denoiser is an embedding, a stack of blocks and a head. It has no loop of its own.
template <class Model>
concept Denoiser = requires(const Model model, Tensor x, int64_t index, const typename Model::Conditions given) {
  { model.depth() } -> std::same_as<int64_t>;
  { model.embed(x, given) } -> std::same_as<Tensor>;
  { model.block(index, x, given) } -> std::same_as<Tensor>;
  { model.head(x, given) } -> std::same_as<Tensor>;
};

/// One pass. This is the only loop over a denoiser's blocks, so whatever moves, skips or repeats blocks belongs here.
template <Denoiser Model>
Tensor run_pass(const Model& model, const Tensor& latents, const typename Model::Conditions& given,
                const std::function<void()>& after_block = nullptr) {
  Tensor x = model.embed(latents, given);
  for (int64_t i = 0; i < model.depth(); ++i) {
    x = model.block(i, std::move(x), given);
    if (after_block) after_block();
  }
  return model.head(x, given);
}

}  // namespace upslope

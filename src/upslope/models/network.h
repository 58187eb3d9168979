#pragma once

// What the pipelines know of a model's networks. Latents are fp32 [1, channels, frames, height, width].

#include <functional>
#include <memory>
#include <span>

#include "upslope/parallel/attention_strategy.h"

namespace upslope {

/// What encoders make of a prompt or an image. A model fills in the ones that it uses.
struct Encoded {
  Tensor tokens{};  // [1, tokens, width]
  Tensor pooled{};  // [1, width]
  Tensor latents{};
};

/// A transformer that is set up for one prompt, size and list of timesteps. It predicts the latents' velocity through
/// an embedding, a stack of blocks and a head, and has no loop of its own.
class Denoiser {
 public:
  virtual ~Denoiser() = default;

  virtual int64_t depth() const = 0;
  /// All that differs from step to step, beside the latents.
  virtual Tensor time(int64_t step) const = 0;
  /// [1, tokens, width]
  virtual Tensor embed(const Tensor& latents) const = 0;
  virtual Tensor block(int64_t index, const Tensor& x, const Tensor& time) const = 0;
  virtual Tensor head(const Tensor& x, const Tensor& time) const = 0;
  /// The latents with whatever is given, and so not denoised, put back.
  virtual Tensor with_given(const Tensor& latents) const { return latents; }
};

/// A transformer's weights on a device.
class Network {
 public:
  /// Everything here is the same at every step, so what follows from it is computed once.
  struct Task {
    Encoded prompt;
    Encoded image;
    Shape latents;
    std::span<const float> timesteps;
    double guidance_scale;
    int64_t max_sequence_length;
    AttentionStrategy* attention;
  };

  virtual ~Network() = default;
  /// It must not outlive the network.
  virtual std::unique_ptr<Denoiser> bind(const Task& task) const = 0;
};

/// A VAE's decoder on a device.
class Decoder {
 public:
  using OnFrame = std::function<void(const Tensor&)>;

  virtual ~Decoder() = default;
  /// Hands over each fp32 frame [height, width, 3], from 0 to 1, as soon as its work is queued.
  virtual void decode(const Tensor& latents, const OnFrame& on_frame) const = 0;
};

}  // namespace upslope

#pragma once

#include <functional>
#include <memory>
#include <span>

#include "upslope/pipelines/memory_plan.h"
#include "upslope/pipelines/sampler.h"

namespace upslope {

/// An encoding in host memory. Between stages nothing stays on the device that could pin the last stage's memory.
struct Parked {
  std::optional<Weight> tokens{};
  std::optional<Weight> pooled{};
  std::optional<Weight> latents{};

  static Parked of(const Encoded& encoded);
  Encoded on(Device& device) const;
};

/// A model's three stages on one device. The transformer and the VAE are loaded when they are first needed.
class Pipeline {
 public:
  using OnFrame = std::function<void(std::span<const float>)>;

  struct Inputs {
    Parked prompt;
    Parked negative{};
    Parked image{};
  };

  Pipeline(std::shared_ptr<const Model> model, Placement placement, Listener& listener, MemoryPlan plan = {});

  std::vector<Parked> encode(std::span<const std::string> texts, const Settings& settings);
  Parked encode(const Picture& image, const Settings& settings);

  /// The final latents for the seed of `settings`, as diffusers returns them.
  Weight denoise(const Settings& settings, const Inputs& inputs);

  /// Hands over each frame in host memory, as [height, width, 3] from 0 to 1, while the device works on the next.
  void decode(const Weight& latents, const Settings& settings, const OnFrame& on_frame);

  /// Only one of a model's transformers is loaded at a time.
  const Network& network(size_t expert);
  const Decoder& decoder();
  /// Takes what the plan says that the steps need, so that none of them asks the driver for memory.
  void make_room_for_steps();
  /// Gives the transformer's memory back to the driver.
  void unload_transformer();

  /// The time spent in each stage so far.
  double seconds(Stage stage) const { return seconds_[static_cast<size_t>(stage)]; }

 private:
  class StageScope;

  Device& device() const { return *placement_.device; }
  void make_room(size_t bytes);
  Parked checked(const Encoded& encoded, std::string_view what) const;
  void decode_whole(const Tensor& latents, const OnFrame& on_frame);
  [[noreturn]] void fail_on_non_finite(std::string_view what, std::string_view suspects) const;

  std::shared_ptr<const Model> model_;
  Placement placement_;
  Listener* listener_;
  MemoryPlan plan_;
  std::unique_ptr<nn::Residency> residency_;
  std::unique_ptr<Network> network_;
  size_t expert_ = 0;
  std::unique_ptr<Decoder> decoder_;
  std::array<double, stage_names.size()> seconds_{};
};

/// The model's sampler with what `settings` change in it, and its schedule.
std::pair<SamplerConfig, Schedule> sampling_of(const Model& model, const Settings& settings);

}  // namespace upslope

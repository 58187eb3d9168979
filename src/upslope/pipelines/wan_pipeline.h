#pragma once

#include <functional>
#include <memory>
#include <span>

#include "upslope/models/wan/decoder.h"
#include "upslope/models/wan/transformer.h"
#include "upslope/pipelines/wan_model.h"

namespace upslope {

/// Wan2.1's three stages on one device. The transformer and the VAE are loaded when they are first needed.
class WanPipeline {
 public:
  using OnFrame = std::function<void(std::span<const float>)>;

  WanPipeline(WanModel model, Placement placement, Listener& listener);

  /// Walks through a job with shapes alone. An InputError tells of weights that disagree with their config, or of a job
  /// that cannot fit the device.
  void rehearse(const Settings& settings, bool denoises, bool decodes);

  /// [1, tokens, width] for each text.
  std::vector<Tensor> encode(std::span<const Tokens> texts);

  /// The final latents of the first of `settings`' prompts, whose encoding is `text`. Guidance needs `negative` too.
  Tensor denoise(const Settings& settings, const Tensor& text, const Tensor& negative);

  /// Hands over each frame in host memory, as [height, width, 3] from 0 to 1, while the device works on the next.
  void decode(const Tensor& latents, const OnFrame& on_frame);

  const wan::Transformer& transformer();
  const wan::Decoder& decoder();
  /// Gives the transformer's memory back to the driver.
  void unload_transformer();

  /// The time spent in each stage so far.
  double seconds(Stage stage) const { return seconds_[static_cast<size_t>(stage)]; }

 private:
  class StageScope;

  Tensor sample(const Settings& settings, Tensor latents, const Tensor& text, const Tensor& negative);
  [[noreturn]] void fail_on_non_finite(std::string_view what, const WeightSource& suspect) const;

  WanModel model_;
  Placement placement_;
  Listener* listener_;
  std::unique_ptr<wan::Transformer> transformer_;
  std::unique_ptr<wan::Decoder> decoder_;
  size_t step_bytes_ = 0;  // what the rehearsal saw a step use
  std::array<double, stage_names.size()> seconds_{};
};

}  // namespace upslope

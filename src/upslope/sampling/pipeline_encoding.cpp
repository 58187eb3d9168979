// A pipeline's first stage, in which the encoders turn prompts and pictures into conditioning.

#include <atomic>
#include <future>

#include "upslope/core/dispatch.h"
#include "upslope/core/interrupt.h"
#include "upslope/models/model_inputs.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/ops/reduce.h"
#include "upslope/sampling/stage_scope.h"

namespace upslope {

/// Loads the first transformer in another thread. Meanwhile this thread's work goes on the copy stream.
class Pipeline::EarlyLoad {
 public:
  EarlyLoad(Pipeline& pipeline, const Settings& settings)
      : pipeline_(&pipeline),
        transformer_index_(pipeline.model_->transformer_at(pipeline.model_->schedule(settings).timesteps[0])),
        beside_(pipeline.device(), pipeline.device().copy_stream()) {
    Device& device = pipeline.device();
    device.pool().trim();
    device.pool().reserve(pipeline.plan_.bytes.weights, device.compute_stream());
    loading_ = std::async(std::launch::async, [this, quantize = settings.shortcuts.quantize] {
      pipeline_->load_transformer(transformer_index_, quantize, [this] {
        if (is_abandoned_) throw Interrupted();
        ++blocks_;
      });
      pipeline_->device().stream().synchronize();
    });
  }
  EarlyLoad(const EarlyLoad&) = delete;
  EarlyLoad& operator=(const EarlyLoad&) = delete;
  ~EarlyLoad() { is_abandoned_ = true; }

  /// Waits for the thread. Only this wait counts as the load stage.
  void finish() {
    pipeline_->device().stream().synchronize();
    StageScope stage(*pipeline_, Stage::load, pipeline_->model_->depth(transformer_index_));
    while (loading_.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) stage.reach(blocks_);
    loading_.get();
    pipeline_->device().pool().trim();
    stage.finish();
  }

 private:
  Pipeline* pipeline_;
  size_t transformer_index_;
  StreamScope beside_;
  std::atomic<int> blocks_ = 0;
  std::atomic<bool> is_abandoned_ = false;
  std::future<void> loading_;  // This member is last, since its destructor joins the thread.
};

/// Passes the encoders' warnings on, and keeps them for encoder_warnings().
class Pipeline::EncoderListener final : public Listener {
 public:
  explicit EncoderListener(Pipeline& pipeline) : pipeline_(&pipeline) { pipeline.encoder_warnings_.clear(); }

  void warn(const Message& message) override {
    pipeline_->encoder_warnings_.push_back(message);
    pipeline_->listener_->warn(message);
  }

 private:
  Pipeline* pipeline_;
};

void Pipeline::require_finite(const Conditioning& conditioning, std::string_view what, std::string_view encoder) const {
  for (const auto& [key, x] : conditioning) {
    if (!all_finite(x)) fail_on_non_finite(what, encoder);
  }
}

std::vector<HostConditioning> Pipeline::encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                                       const Settings& settings) {
  // The plan has no room for the encoders beside a transformer in another form.
  if (transformer_ && quantize_ != settings.shortcuts.quantize) unload_transformer();
  StageScope stage(*this, Stage::encode, model_->prompt_layers());
  const LayerScope scope("text_encoder");
  std::optional<EarlyLoad> early;
  if (plan_.loads_early && !transformer_ && !Observer::any()) early.emplace(*this, settings);
  EncoderListener listener(*this);
  std::vector<HostConditioning> on_host;
  if (mesh_.replica().rank() == 0) {
    reserve(plan_.bytes.encoding);
    const auto on_layer = [&] {
      if (!early) limit_copies();
      stage.advance();
    };
    const EncodeContext context{placement_, &listener, on_layer, 1, plan_.is_dry_run, resident_};
    const Inputs seen = model_->prompt_inputs(inputs);
    for (const Conditioning& encoded : model_->encode_prompts(prompts, seen, settings, context)) {
      require_finite(encoded, "the prompt's encoding", "text_encoder");
      on_host.push_back(to_host(encoded));
    }
  }
  on_host.resize(prompts.size());
  for (HostConditioning& prompt : on_host) prompt = from_first_rank(prompt, mesh_.replica(), device());
  stage.finish();
  if (early) early->finish();
  return on_host;
}

HostConditioning Pipeline::encode_inputs(const Inputs& inputs, const Settings& settings) {
  if (!encodes_inputs(*model_, inputs)) return {};
  if (transformer_ && quantize_ != settings.shortcuts.quantize) unload_transformer();
  StageScope stage(*this, Stage::encode, model_->input_layers());
  const LayerScope scope("image_encoder");
  EncoderListener listener(*this);
  HostConditioning on_host;
  if (mesh_.replica().rank() == 0) {
    reserve(plan_.bytes.encoding);
    const auto on_layer = [&] {
      limit_copies();
      stage.advance();
    };
    const EncodeContext context{placement_, &listener, on_layer, plan_.encoder_strips, plan_.is_dry_run, resident_};
    const Conditioning encoded = model_->encode_inputs(inputs, settings, context);
    require_finite(encoded, "the image's encoding", "image_encoder");
    on_host = to_host(encoded);
  }
  on_host = from_first_rank(on_host, mesh_.replica(), device());
  stage.finish();
  return on_host;
}

}  // namespace upslope

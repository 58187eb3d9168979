#include "upslope/pipelines/wan_pipeline.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/core/stopwatch.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/pipelines/noise.h"
#include "upslope/pipelines/runner.h"

namespace upslope {

/// Times a stage, and reports its progress.
class WanPipeline::StageScope {
 public:
  StageScope(WanPipeline& pipeline, Stage stage, int64_t total) : pipeline_(&pipeline), stage_(stage), total_(total) {
    reach(0);
  }

  void reach(double done) const {
    if (done < static_cast<double>(total_)) pipeline_->listener_->progress(stage_, done, total_);
  }

  /// For a counter that ticks once for each of the stage's units.
  auto counter() const {
    return [this](int64_t done) { reach(static_cast<double>(done)); };
  }

  void finish() const {
    pipeline_->placement_.device->stream().synchronize();
    pipeline_->seconds_[static_cast<size_t>(stage_)] += clock_.seconds();
    pipeline_->listener_->progress(stage_, static_cast<double>(total_), total_);
  }

 private:
  WanPipeline* pipeline_;
  Stage stage_;
  int64_t total_;
  Stopwatch clock_;
};

WanPipeline::WanPipeline(WanModel model, Placement placement, Listener& listener)
    : model_(std::move(model)), placement_(placement), listener_(&listener) {}

void WanPipeline::rehearse(const Settings& settings, bool denoises, bool decodes) {
  Device& device = *placement_.device;
  ShapeDevice shapes(device.traits().maps_weights);
  Listener nobody;
  WanPipeline stand_in(model_, {&shapes, placement_.dtype}, nobody);
  const Shape latents = model_.latent_shape(settings);
  size_t needed = 0;

  if (denoises) {
    stand_in.encode(std::array{Tokens{0}});
    model_.text_encoder_weights->require_all_taken(t5::unneeded_weights);
    stand_in.transformer();
    model_.transformer_weights->require_all_taken({});

    const size_t weights = shapes.pool().statistics().in_use;
    shapes.pool().reset_peak();
    const Tensor text({{1, settings.max_sequence_length, model_.transformer.text_dim}, placement_.dtype}, shapes);
    const Tensor noise({latents, DType::f32}, shapes);
    Settings few_steps = settings;
    few_steps.num_inference_steps = std::min<int64_t>(settings.num_inference_steps, 4);  // by then all state is there
    stand_in.sample(few_steps, noise, text, text);
    needed = shapes.pool().statistics().peak_in_use;
    step_bytes_ = needed - weights;
    stand_in.unload_transformer();
  }
  if (decodes) {
    shapes.pool().reset_peak();
    const Tensor start({latents.with(2, std::min<int64_t>(latents[2], 2)), DType::f32}, shapes);
    stand_in.decoder().decode(start, [](const Tensor& /*frame*/) {});
    model_.vae_weights->require_all_taken(wan::Decoder::unneeded_weights);
    model_.vae_weights->require_finite();  // it is small, and would else fail only after all the steps
    needed = std::max(needed, shapes.pool().statistics().peak_in_use);
  }

  constexpr double gibibyte = 1 << 30;
  const MemoryPool::Statistics pool = device.pool().statistics();
  const size_t available = device.free_memory();
  require_input(needed <= available || needed - available <= pool.reserved,
                "--width {} --height {} --num_frames {} needs at least {:.1f} GiB with this model in {}, but {} has "
                "{:.1f} GiB free. Ask for a smaller or shorter clip, or use another --device",
                settings.width, settings.height, settings.num_frames, static_cast<double>(needed) / gibibyte,
                placement_.dtype, device.name(), static_cast<double>(available) / gibibyte);
}

std::vector<Tensor> WanPipeline::encode(std::span<const Tokens> texts) {
  const StageScope stage(*this, Stage::encode, model_.text_encoder.layers);
  const DType dtype = placement_.dtype == DType::f16 ? DType::f32 : placement_.dtype;  // T5 overflows fp16
  const nn::Parameters parameters(*model_.text_encoder_weights, {placement_.device, dtype});
  std::vector<Tensor> encoded = t5::encode(model_.text_encoder, parameters, texts, stage.counter());
  if (!std::ranges::all_of(encoded, all_finite))
    fail_on_non_finite("the prompt's encoding", *model_.text_encoder_weights);
  stage.finish();
  return encoded;
}

const wan::Transformer& WanPipeline::transformer() {
  if (!transformer_) {
    const StageScope stage(*this, Stage::load, model_.transformer.layers);
    const nn::Parameters parameters(*model_.transformer_weights, placement_);
    transformer_ = std::make_unique<wan::Transformer>(model_.transformer, parameters, stage.counter());
    stage.finish();
  }
  return *transformer_;
}

void WanPipeline::unload_transformer() {
  transformer_.reset();
  placement_.device->pool().trim();
}

const wan::Decoder& WanPipeline::decoder() {
  if (!decoder_) {
    const Stopwatch clock;
    decoder_ = std::make_unique<wan::Decoder>(model_.vae, nn::Parameters(*model_.vae_weights, placement_));
    seconds_[static_cast<size_t>(Stage::load)] += clock.seconds();
  }
  return *decoder_;
}

Tensor WanPipeline::denoise(const Settings& settings, const Tensor& text, const Tensor& negative) {
  Device& device = *placement_.device;
  transformer();
  // With room for gaps between blocks and for kernels' workspace, no step has to ask the driver for memory.
  constexpr size_t workspace = size_t{64} << 20;
  device.pool().reserve(step_bytes_ + (step_bytes_ / 4) + workspace, device.stream());
  const Shape shape = model_.latent_shape(settings);
  return sample(settings, Tensor::from_host(normal_noise(settings.seed, shape.count()), shape, device), text, negative);
}

Tensor WanPipeline::sample(const Settings& settings, Tensor latents, const Tensor& text, const Tensor& negative) {
  const wan::Transformer& model = transformer();
  Device& device = *placement_.device;
  const StageScope stage(*this, Stage::denoise, settings.num_inference_steps);

  SamplerConfig config = model_.sampler;
  config.solver = settings.sampler;
  config.shift = settings.flow_shift;
  const auto sampler = Sampler::make(config, settings.num_inference_steps);
  const auto times = model.times(sampler->timesteps());
  const auto positions = model.positions(latents.shape());
  const auto wanted = model.text(text, settings.max_sequence_length);
  const auto unwanted =
      settings.is_guided() ? model.text(negative, settings.max_sequence_length) : wan::Transformer::Text();
  LocalAttention attention;

  const auto blocks_in_a_step = static_cast<double>(model.depth() * (settings.is_guided() ? 2 : 1));
  double blocks_done = 0;
  const auto after_block = [&] {
    ++blocks_done;
    // Where the host runs ahead of the device, only the ends of steps are told.
    if (device.stream().record()->reached()) stage.reach(blocks_done / blocks_in_a_step);
  };

  for (size_t step = 0; step < times.size(); ++step) {
    const auto predict = [&](const wan::Transformer::Text& prompt) {
      return run_pass(model, latents, {&prompt, &times[step], &positions, &attention}, after_block);
    };
    Tensor velocity = predict(wanted);
    if (settings.is_guided()) {
      const Tensor unguided = predict(unwanted);
      velocity = unguided + static_cast<float>(settings.guidance_scale) * (velocity - unguided);
    }
    latents = sampler->step(step, latents, velocity);
    if (!all_finite(latents)) {
      fail_on_non_finite(fmt::format("the latents after step {}", step + 1), *model_.transformer_weights);
    }
    stage.reach(static_cast<double>(step + 1));
  }
  stage.finish();
  return latents;
}

void WanPipeline::decode(const Tensor& latents, const OnFrame& on_frame) {
  const wan::Decoder& network = decoder();
  Device& device = *placement_.device;
  const StageScope stage(*this, Stage::decode, ((latents.size(2) - 1) * model_.vae.temporal_scale()) + 1);

  Tensor waiting;
  std::unique_ptr<Event> ready;
  double done = 0;
  const auto hand_over = [&] {
    if (!waiting) return;
    const StreamScope copying(device, device.copy_stream());
    device.stream().wait_for(*ready);
    const std::vector<float> pixels = waiting.to_host();
    if (std::ranges::count_if(pixels, [](float value) { return std::isnan(value); }) > 0) {
      fail_on_non_finite(fmt::format("frame {}", done + 1), *model_.vae_weights);
    }
    on_frame(pixels);
    stage.reach(++done);
  };
  network.decode(latents, [&](const Tensor& frame) {
    auto queued = device.stream().record();
    hand_over();
    waiting = frame;
    ready = std::move(queued);
  });
  hand_over();
  stage.finish();
}

void WanPipeline::fail_on_non_finite(std::string_view what, const WeightSource& suspect) const {
  suspect.require_finite();
  throw Error("non-finite values (NaN or infinity) appeared in {}, although the weights are finite. {}", what,
              placement_.dtype == DType::f16 ? "fp16 overflows easily: try --dtype bf16"
                                             : "Try a lower --guidance_scale, or --dtype fp32");
}

}  // namespace upslope

#include "upslope/pipelines/pipeline.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/core/stopwatch.h"
#include "upslope/nn/tiles.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/pipelines/noise.h"
#include "upslope/pipelines/runner.h"

namespace upslope {

Parked Parked::of(const Encoded& encoded) {
  const auto park = [](const Tensor& x) { return x ? std::optional(Weight(x.shape(), x.to_host())) : std::nullopt; };
  return {park(encoded.tokens), park(encoded.pooled), park(encoded.latents)};
}

Encoded Parked::on(Device& device) const {
  const auto fetch = [&](const std::optional<Weight>& x) { return x ? x->upload(device, DType::f32) : Tensor(); };
  return {fetch(tokens), fetch(pooled), fetch(latents)};
}

std::pair<SamplerConfig, Schedule> sampling_of(const Model& model, const Settings& settings) {
  SamplerConfig config = model.sampler();
  config.solver = settings.sampler;
  config.shift = settings.flow_shift.value_or(config.shift);
  return {config, settings.timesteps.empty() ? Schedule::of(config, settings.num_inference_steps)
                                             : Schedule::through(config, settings.timesteps)};
}

/// Times a stage, and reports its progress. Loading that happens within it does not count towards it.
class Pipeline::StageScope {
 public:
  StageScope(Pipeline& pipeline, Stage stage, int64_t total)
      : pipeline_(&pipeline), stage_(stage), total_(total), loading_(pipeline.seconds(Stage::load)) {
    reach(0);
  }

  void reach(double done) {
    done_ = done;
    if (done < static_cast<double>(total_)) pipeline_->listener_->progress(stage_, done, total_);
  }
  void advance(double more = 1) { reach(done_ + more); }

  void finish() const {
    pipeline_->device().stream().synchronize();
    pipeline_->seconds_[static_cast<size_t>(stage_)] += clock_.seconds() - (pipeline_->seconds(Stage::load) - loading_);
    pipeline_->listener_->progress(stage_, static_cast<double>(total_), total_);
  }

 private:
  Pipeline* pipeline_;
  Stage stage_;
  int64_t total_;
  double loading_;
  double done_ = 0;
  Stopwatch clock_;
};

Pipeline::Pipeline(std::shared_ptr<const Model> model, Placement placement, Listener& listener, MemoryPlan plan)
    : model_(std::move(model)), placement_(placement), listener_(&listener), plan_(plan) {}

void Pipeline::make_room(size_t bytes) {
  if (bytes > 0) device().pool().reserve(bytes, device().stream());
}

void Pipeline::make_room_for_steps() {
  make_room(plan_.bytes.steps);
  if (plan_.bytes.streaming > 0) device().pool().reserve(plan_.bytes.streaming, device().copy_stream());
}

Parked Pipeline::checked(const Encoded& encoded, std::string_view what) const {
  for (const Tensor& x : {encoded.tokens, encoded.pooled, encoded.latents}) {
    if (x && !all_finite(x))
      fail_on_non_finite(fmt::format("the {}'s encoding", what), what == "image" ? "image_encoder" : "text_encoder");
  }
  return Parked::of(encoded);
}

std::vector<Parked> Pipeline::encode(std::span<const std::string> texts, const Settings& settings) {
  StageScope stage(*this, Stage::encode, model_->text_layers());
  make_room(plan_.bytes.encoding);
  std::vector<Parked> parked;
  for (const Encoded& text : model_->encode(texts, settings, {placement_, listener_, [&] { stage.advance(); }})) {
    parked.push_back(checked(text, "prompt"));
  }
  stage.finish();
  return parked;
}

Parked Pipeline::encode(const Picture& image, const Settings& settings) {
  StageScope stage(*this, Stage::encode, model_->image_layers());
  make_room(plan_.bytes.encoding);
  const Workshop workshop{placement_, listener_, [&] { stage.advance(); }, plan_.encoder_tile};
  Parked parked = checked(model_->encode_image(image, settings, workshop), "image");
  stage.finish();
  return parked;
}

const Network& Pipeline::network(size_t expert) {
  if (network_ && expert_ == expert) return *network_;
  const bool replaces = network_ != nullptr;
  network_.reset();
  residency_.reset();
  if (!replaces) device().pool().trim();
  StageScope stage(*this, Stage::load, model_->depth(expert));
  make_room(plan_.bytes.weights);
  residency_ = std::make_unique<nn::Residency>(plan_.resident_share, [&] { stage.advance(); });
  network_ = model_->load(expert, {model_->weights(model_->experts()[expert]), placement_}, *residency_);
  expert_ = expert;
  stage.finish();
  return *network_;
}

void Pipeline::unload_transformer() {
  network_.reset();
  residency_.reset();
  device().pool().trim();
}

const Decoder& Pipeline::decoder() {
  if (!decoder_) {
    const Stopwatch clock;
    decoder_ = model_->load_decoder(placement_);
    seconds_[static_cast<size_t>(Stage::load)] += clock.seconds();
  }
  return *decoder_;
}

Weight Pipeline::denoise(const Settings& settings, const Inputs& inputs) {
  const auto [config, schedule] = sampling_of(*model_, settings);
  const std::span<const float> timesteps = schedule.timesteps;
  if (!plan_.keeps_transformer) decoder_.reset();
  network(model_->expert_at(timesteps[0]));
  StageScope stage(*this, Stage::denoise, std::ssize(timesteps));

  const Shape shape = model_->latent_shape(settings);
  Noise noise(settings.seed);
  const auto fresh_noise = [&] {
    return plan_.is_rehearsal ? Tensor({shape, DType::f32}, device())
                              : Tensor::from_host(noise.draw(shape.count()), shape, device());
  };
  make_room_for_steps();
  const auto sampler = Sampler::make(config, schedule, fresh_noise);
  Tensor latents = fresh_noise();
  LocalAttention attention;

  for (int64_t first = 0, count = 0; first < std::ssize(timesteps); first += count) {
    const size_t expert = model_->expert_at(timesteps[first]);
    count = std::ranges::count(timesteps, expert, [&](float timestep) { return model_->expert_at(timestep); });
    const auto weight = static_cast<float>(model_->cfg_scale(settings, expert));

    Runner::Options options{.replays = plan_.replays && count > 3};
    // A card is far behind the host, which can only tell of whole steps.
    const double block_share = 1.0 / static_cast<double>(model_->depth(expert) * (weight == 1 ? 1 : 2));
    if (device().traits().maps_weights) options.after_block = [&] { stage.advance(block_share); };
    const auto runner_for = [&](const Parked& prompt) {
      const Network& loaded = network(expert);
      return std::make_unique<Runner>(
          loaded.bind({prompt.on(device()), inputs.image.on(device()), shape, timesteps.subspan(first, count),
                       settings.guidance_scale, settings.max_sequence_length, &attention}),
          options);
    };
    const auto wanted = runner_for(inputs.prompt);
    const auto unwanted = weight == 1 ? nullptr : runner_for(inputs.negative);

    constexpr int64_t telling_steps = 4;  // by then all state is there
    for (int64_t i = 0; i < (plan_.is_rehearsal ? std::min(count, telling_steps) : count); ++i) {
      Tensor velocity = wanted->velocity(latents, i);
      if (unwanted) {
        const Tensor unguided = unwanted->velocity(latents, i);
        velocity = unguided + weight * (velocity - unguided);
      }
      latents = sampler->step(first + i, latents, velocity);
      if (!all_finite(latents))
        fail_on_non_finite(fmt::format("the latents after step {}", first + i + 1), "transformer");
      stage.reach(static_cast<double>(first + i + 1));
    }
    latents = wanted->denoiser().with_given(latents);
  }
  const Tensor stored = model_->to_stored(latents);
  Weight result(stored.shape(), stored.to_host());
  stage.finish();
  return result;
}

void Pipeline::decode(const Weight& latents, const Settings& settings, const OnFrame& on_frame) {
  if (!plan_.keeps_transformer) unload_transformer();
  if (!network_) make_room(plan_.bytes.decoding);
  decoder();
  const Tensor whole = model_->from_stored(latents.upload(device(), DType::f32), model_->latent_shape(settings));
  const std::vector<nn::Tile> tiles = nn::cover(whole.size(3), whole.size(4), plan_.decoder_tile);
  StageScope stage(*this, Stage::decode, settings.num_frames);
  if (tiles.size() == 1) {
    decode_whole(whole, [&](std::span<const float> frame) {
      on_frame(frame);
      stage.advance();
    });
  } else {
    nn::Mosaic mosaic({settings.num_frames, settings.height, settings.width, 3}, model_->geometry().spatial_scale);
    for (const nn::Tile& tile : tiles) {
      int64_t index = 0;
      decode_whole(whole.narrow(3, tile.top, tile.height).narrow(4, tile.left, tile.width),
                   [&](std::span<const float> frame) {
                     mosaic.add(tile, index++, frame);
                     stage.advance(1.0 / static_cast<double>(tiles.size()));
                   });
    }
    const std::vector<float> clip = mosaic.finish();
    const size_t frame = clip.size() / settings.num_frames;
    for (size_t start = 0; start < clip.size(); start += frame) on_frame(std::span(clip).subspan(start, frame));
  }
  stage.finish();
}

void Pipeline::decode_whole(const Tensor& latents, const OnFrame& on_frame) {
  Tensor waiting;
  std::unique_ptr<Event> ready;
  int64_t done = 0;
  const auto hand_over = [&] {
    if (!waiting) return;
    const StreamScope copying(device(), device().copy_stream());
    device().stream().wait_for(*ready);
    const std::vector<float> pixels = waiting.to_host();
    ++done;
    if (std::ranges::count_if(pixels, [](float value) { return std::isnan(value); }) > 0) {
      fail_on_non_finite(fmt::format("frame {}", done), "vae");
    }
    on_frame(pixels);
  };
  decoder().decode(latents, [&](const Tensor& frame) {
    auto queued = device().stream().record();
    hand_over();
    waiting = frame;
    ready = std::move(queued);
  });
  hand_over();
}

void Pipeline::fail_on_non_finite(std::string_view what, std::string_view suspects) const {
  model_->require_finite(suspects);
  throw Error("non-finite values (NaN or infinity) appeared in {}, although the weights are finite. {}", what,
              placement_.dtype == DType::f16 ? "fp16 overflows easily: try --dtype bf16"
                                             : "Try a lower --guidance_scale, or --dtype fp32");
}

}  // namespace upslope

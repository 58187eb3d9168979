#include "upslope/train/flow_matching.h"

#include "upslope/core/copy.h"
#include "upslope/nn/flat_layout.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/sums.h"

namespace upslope::train {
namespace {

/// Runs block(x) with selective activation recomputation. Its input and the `results` that it keeps wait in the
/// offloader for the backward pass.
Tensor selectively_recomputed(const std::function<Tensor(const Tensor&)>& block, const Tensor& x, KeptResults& results,
                              ActivationOffloader& offloader) {
  const Tensor y = Tape::recomputed(block, x, [&results, &offloader] {
    std::vector<Tensor> kept = offloader.pop();
    const Tensor input = kept.back();
    kept.pop_back();
    results.restore(std::move(kept));
    return input;
  });
  const Tape::Pause pause;
  std::vector<Tensor> kept = results.take_all();
  kept.push_back(x);
  offloader.push(std::move(kept));
  return y;
}

}  // namespace

FlowMatching::FlowMatching(const Model& model, Placement placement, Communicator& group, const TrainingConfig& config,
                           Residency residency)
    : model_(&model),
      placement_(placement),
      group_(&group),
      recompute_(config.recompute),
      keeps_products_(residency.products),
      offloader_(*placement.device, residency),
      statistics_(model.training_info(), *placement.device) {
  if (config.training_cfg_rate == 0) return;
  Listener nobody;
  dropped_caption_ = to_host(model.dropped_caption({placement, &nobody, [] {}}));
  placement.device->pool().trim();
}

// The choice changes how results are rounded, so it depends on the sizes alone, and not on the memory that is free.
Recompute FlowMatching::recompute_for(const Denoiser& denoiser) const {
  if (recompute_ != Recompute::automatic) return recompute_;
  constexpr int64_t kept_per_channel = 32;  // A block saves about this many values for each value of its input.
  const int64_t tokens = divide_up(denoiser.sequence().all().count, group_->size());
  const int64_t values = kept_per_channel * denoiser.depth() * denoiser.width() * tokens;
  return values * size_of(placement_.dtype) < size_t{1} << 30 ? Recompute::none : Recompute::selective;
}

Conditioning FlowMatching::conditioning_of(const Example& example) const {
  Conditioning stored = to_device(example.clip.conditioning, *placement_.device);
  for (auto& [key, x] : stored) x = x.unsqueeze(0);
  if (example.drops_caption) {
    for (const auto& [key, x] : to_device(dropped_caption_, *placement_.device)) stored[key] = x;
  }
  return model_->for_training(std::move(stored), example.settings);
}

std::pair<Latents, Latents> FlowMatching::clean_and_noise(const Example& example, const LatentSpecs& specs) const {
  Device& device = *placement_.device;
  Latents clean;
  Latents noise;
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto& [name, shape, patch, first_tiled_frame] = specs[i];
    const Tensor stored = example.clip.latents[i].upload(device, DType::f32).narrow(1, 0, shape[2]);
    clean[name] = (i == 0 ? statistics_.normalised(stored) : stored).unsqueeze(0);
    noise[name] = Tensor::from_host(example.noise[i], shape, device);
  }
  return {patchify(clean, specs), patchify(noise, specs)};
}

Hidden FlowMatching::run_block(ForwardPass pass, int64_t index, const Hidden& hidden, Recompute recompute,
                               std::deque<BlockAttention>& attentions) {
  const Denoiser& denoiser = *pass.denoiser;
  BlockAttention& attention = attentions.emplace_back(*group_, denoiser.sequence(), recompute == Recompute::selective);
  pass.shard = attention.shard();
  if (recompute == Recompute::none) return pass.block(index, hidden);

  const nn::FlatLayout layout(denoiser.hidden_shapes(pass.shard));
  KeptResults* const products = recompute == Recompute::selective && keeps_products_ ? &attention.kept() : nullptr;
  const auto block = [pass, index, layout, products](const Tensor& x) {
    const KeptResults::ForProducts keeping(products);
    return layout.flatten(pass.block(index, layout.unflatten(x)));
  };
  const Tensor x = layout.flatten(hidden);
  return layout.unflatten(recompute == Recompute::full
                              ? Tape::recomputed(block, x)
                              : selectively_recomputed(block, x, attention.kept(), offloader_));
}

Tensor FlowMatching::loss(const TransformerModel& transformer, const Example& example, float sigma, float weight,
                          Tape* tape) {
  const LatentSpecs specs = model_->latents(example.settings);
  auto [clean, noise] = clean_and_noise(example, specs);
  const std::array timestep{sigma * static_cast<float>(model_->scheduler().train_timesteps)};

  std::unique_ptr<Denoiser> denoiser;
  std::deque<BlockAttention> attentions;
  offloader_.clear();
  Latents velocities;
  {
    std::optional<Tape::Recording> recording;
    if (tape != nullptr) recording.emplace(*tape);
    denoiser = transformer.bind(conditioning_of(example), specs, example.settings);
    const SequenceShard shard = attentions.emplace_back(*group_, denoiser->sequence(), false).shard();
    clean = patches_of(shard, clean);
    noise = patches_of(shard, noise);
    Latents noisy;
    for (const auto& [name, x] : clean) noisy[name] = (1 - sigma) * x + sigma * noise.at(name);
    velocities = ForwardPass::at(*denoiser, denoiser->embed_timesteps(timestep), shard)(
        noisy, [&](const ForwardPass& pass, int64_t index, const Hidden& hidden) {
          // The last block's backward comes first, so recomputing it would save no memory.
          const bool is_kept = tape == nullptr || index + 1 == denoiser->depth();
          return run_block(pass, index, hidden, is_kept ? Recompute::none : recompute_for(*denoiser), attentions);
        });
  }

  int64_t values = 0;
  for (const LatentSpec& spec : specs) values += spec.shape.count();
  const float share = weight / static_cast<float>(values);
  Tensor squares = zeros({{1}, DType::f32}, *placement_.device);
  for (const auto& [name, velocity] : velocities) {
    if (velocity.count() == 0) continue;
    const Tensor error = velocity - (noise.at(name) - clean.at(name));
    if (tape != nullptr) Tape::seed(tape->mark(velocity), (2 * share) * error);
    squares = squares + total(error, error);
  }
  if (tape != nullptr) tape->run_backward();
  // The tape may have kept streamed weights beyond their turn, and the next block must not be loaded over them yet.
  Device& device = *placement_.device;
  device.copy_stream().wait_for(*device.stream().record());
  return share * squares;
}

}  // namespace upslope::train

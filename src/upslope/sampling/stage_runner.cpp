#include "upslope/sampling/stage_runner.h"

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/sampling/flat_latents.h"

namespace upslope {
namespace {

/// Returns attention's loss in the steps that no safeguard covers.
AttentionLoss usual_loss(const Shortcuts& shortcuts) {
  return {shortcuts.attention_bits == 8, static_cast<float>(shortcuts.attention_share),
          shortcuts.attention_dtype == "fp16"};
}

}  // namespace

StageRunner::StageRunner(std::shared_ptr<const Denoiser> denoiser, const Mesh& mesh, Options options)
    : denoiser_(std::move(denoiser)),
      mesh_(&mesh),
      options_(std::move(options)),
      timestep_embeddings_(
          denoiser_->embed_timesteps(options_.timesteps.subspan(options_.steps.first, options_.steps.count))),
      blocks_(stage_blocks(denoiser_->depth(), mesh)),
      sequence_(mesh, denoiser_->sequence()),
      graph_([this](std::span<const Tensor> inputs) { return run_flat_blocks(inputs[0], inputs[1]); }) {
  if (options_.shortcuts.use_fbcache && mesh.is_first_stage()) blocks_ = {1, blocks_.count - 1};
}

nn::FlatLayout StageRunner::hidden_layout(Range tokens) const {
  return nn::FlatLayout(denoiser_->hidden_shapes({&sequence(), tokens}));
}

Shape StageRunner::message_shape(int pipeline_patch) const {
  const Shape hidden = hidden_layout(tokens_of(pipeline_patch)).shape();
  return hidden.with(1, hidden[1] + (options_.shortcuts.has_adaptive_cache() ? 1 : 0));
}

// The first stage decides whether an adaptive cache skips the blocks, and sends that on as one more row.
Tensor StageRunner::with_decision(const Tensor& x, bool computes) const {
  if (!options_.shortcuts.has_adaptive_cache()) return contiguous(x);
  const Tensor decision({x.shape().with(1, 1), x.dtype()}, x.device());
  fill(decision, computes ? 0 : 1);
  return concatenate(std::array{x, decision}, 1);
}

AttentionLoss StageRunner::attention_loss(int64_t step) const {
  const Shortcuts& shortcuts = options_.shortcuts;
  const int64_t steps = std::ssize(options_.timesteps);
  if (std::min(step, steps - 1 - step) < shortcuts.exact_attention_steps) return {};
  AttentionLoss loss = usual_loss(shortcuts);
  if (step < steps_in_share(shortcuts.dense_ratio, steps)) loss.kept_share = 1;
  return loss;
}

Hidden StageRunner::run_block(const ForwardPass& pass, int64_t index, const Hidden& hidden) {
  AttentionLoss loss = loss_;
  if (index < options_.shortcuts.dense_blocks) loss.kept_share = 1;
  sequence_.set_loss(loss);
  return pass.block(index, hidden);
}

Hidden StageRunner::run_blocks(const ForwardPass& pass, Hidden hidden) {
  return pass.blocks(blocks_, std::move(hidden), [&](const ForwardPass& /*pass*/, int64_t index, const Hidden& input) {
    Hidden output = run_block(pass, index, input);
    if (options_.after_block) options_.after_block();
    return output;
  });
}

Tensor StageRunner::run_flat_blocks(const Tensor& hidden, const Tensor& time) {
  const nn::FlatLayout layout = hidden_layout(shard_.tokens);
  return layout.flatten(run_blocks({denoiser_.get(), shard_, time}, layout.unflatten(hidden)));
}

// A model with a hidden state for each stream has the denoised one first.
Tensor StageRunner::denoised_rows(const Tensor& x) const {
  const auto denoised = std::ranges::find_if(sequence().segments, [](const Segment& s) { return s.patch_dim > 0; });
  return x.size(1) == shard_.tokens.count ? shard_.rows_of(denoised->name).of(x, 1) : x;
}

Tensor StageRunner::run(const Tensor& input, int64_t step, int pipeline_patch) {
  const StepScope in_step(step + 1);
  const LayerScope scope("transformer");
  const Shortcuts& shortcuts = options_.shortcuts;
  loss_ = attention_loss(step);
  shard_ = sequence_.begin(pipeline_patch, loss_);
  const Tensor timestep_embedding = timestep_embeddings_.narrow(0, step - options_.steps.first, 1);
  const auto pass = ForwardPass::at(*denoiser_, timestep_embedding, shard_);
  const FlatLatents latents(sequence(), shard_.tokens);
  const nn::FlatLayout layout = hidden_layout(shard_.tokens);
  const int64_t rows = layout.shape()[1];
  Hidden hidden =
      mesh_->is_first_stage() ? pass.embed(latents.unflatten(input)) : layout.unflatten(input.narrow(1, 0, rows));

  if (pipeline_patch != whole_sequence) caches_.erase(whole_sequence);
  StepCache& cache =
      caches_.try_emplace(pipeline_patch, shortcuts, options_.fit, options_.magcache, std::ssize(options_.timesteps))
          .first->second;
  bool computes = true;
  if (!shortcuts.has_adaptive_cache()) {
    computes = cache.is_due(step);
  } else if (!mesh_->is_first_stage()) {
    computes = input.select(1, rows).to_host()[0] == 0;
  } else if (shortcuts.use_teacache) {
    computes = cache.is_due(step, denoiser_->teacache_signal(timestep_embedding, hidden, shard_), mesh_->stage());
  } else {
    const Hidden embedded = std::exchange(hidden, run_block(pass, 0, hidden));
    computes = cache.is_due(step, layout.flatten(hidden) - layout.flatten(embedded), mesh_->stage());
  }

  if (computes) {
    ++computed_;
    GraphRunner& graph = graph_owner_ ? graph_owner_->graph_ : graph_;
    const Tensor before = shortcuts.has_step_cache() ? layout.flatten(hidden) : Tensor();
    hidden = options_.uses_graph && loss_ == usual_loss(shortcuts)
                 ? layout.unflatten(graph(std::array{layout.flatten(hidden), pass.time}))
                 : run_blocks(pass, std::move(hidden));
    if (before) cache.store(step, layout.flatten(hidden) - before);
    if (before && options_.on_residual)
      options_.on_residual(step, denoised_rows(layout.unflatten(cache.predict(step))[0]));
  } else {
    hidden = layout.unflatten(layout.flatten(hidden) + cache.predict(step));
  }
  return mesh_->is_last_stage() ? latents.flatten(pass.head(hidden)) : with_decision(layout.flatten(hidden), computes);
}

}  // namespace upslope

#include "upslope/models/forward.h"

#include "upslope/nn/patches.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/parallel/sequence_parallel.h"

namespace upslope {

Hidden ForwardPass::embed(const Latents& patches) const {
  return in_layer("embed", [&] { return denoiser->embed(patches, shard); });
}

Hidden ForwardPass::block(int64_t index, const Hidden& hidden) const {
  return in_layer("blocks", index, [&] { return denoiser->block(index, hidden, time, shard); });
}

Hidden ForwardPass::blocks(Range indices, Hidden hidden, const RunBlock& run_block) const {
  for (int64_t i = indices.first; i < indices.end(); ++i) {
    hidden = run_block ? run_block(*this, i, hidden) : block(i, hidden);
  }
  return hidden;
}

Latents ForwardPass::head(const Hidden& hidden) const {
  return in_layer("head", [&] { return denoiser->head(hidden, time, shard); });
}

Latents ForwardPass::operator()(const Latents& patches, const RunBlock& run_block) const {
  return head(blocks({0, denoiser->depth()}, embed(patches), run_block));
}

Latents forward(const Denoiser& denoiser, const LatentSpecs& specs, const Latents& latents, float timestep) {
  const Mesh alone;
  SequenceParallel sequence(alone, denoiser.sequence());
  const auto pass =
      ForwardPass::at(denoiser, denoiser.embed_timesteps({&timestep, 1}), sequence.begin(whole_sequence, {}));
  return unpatchify(pass(patchify(latents, specs)), specs);
}

Latents patchify(const Latents& latents, const LatentSpecs& specs) {
  Latents patches;
  for (const LatentSpec& spec : specs) {
    if (!latents.contains(spec.name)) continue;
    patches[spec.name] = spec.in_token_order(nn::patchify(latents.at(spec.name).expand(spec.shape), spec.patch));
  }
  return patches;
}

Latents unpatchify(const Latents& patches, const LatentSpecs& specs) {
  Latents latents;
  for (const LatentSpec& spec : specs) {
    latents[spec.name] = nn::unpatchify(spec.in_row_major_order(patches.at(spec.name)), spec.shape, spec.patch);
  }
  return latents;
}

Latents patches_of(const SequenceShard& shard, const Latents& patches) {
  Latents own;
  for (const auto& [name, all] : patches) own[name] = shard.of(name).of(all, 1);
  return own;
}

}  // namespace upslope

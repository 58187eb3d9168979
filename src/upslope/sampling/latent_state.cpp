#include "upslope/sampling/latent_state.h"

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/layer_scope.h"

namespace upslope {
namespace {

Tensor add_noise(const Tensor& clean, const Tensor& noise, float sigma) { return sigma * noise + (1 - sigma) * clean; }

Latents first_latents(const LatentState::Start& start) {
  Latents noise = start.init.noise;
  if (start.schedule.starts_from_noise) return noise;
  for (const auto& [name, clean] : start.init.clean)
    noise[name] = add_noise(clean, noise[name], start.schedule.sigmas[0]);
  return noise;
}

/// Adds a tensor filled with `value` for each spec that `given` lacks.
Latents filled_up(Latents given, const LatentSpecs& specs, float value, Device& device) {
  for (const LatentSpec& spec : specs) {
    if (!given.contains(spec.name)) fill(given[spec.name] = Tensor({spec.shape, DType::f32}, device), value);
  }
  return given;
}

}  // namespace

LatentState::LatentState(const Start& start, const StageRunner& runner, int pipeline_patches)
    : specs_(start.specs),
      whole_(runner.sequence(), runner.sequence().all()),
      sigmas_(start.schedule.sigmas),
      predicts_original_sample_(start.predicts_original_sample) {
  Device& device = *start.device;
  const auto flat = [whole = whole_, specs = specs_](const Latents& latents) {
    return whole.flatten(patchify(latents, specs));
  };
  const Tensor first = flat(first_latents(start));
  Inpainting all;
  if (!start.init.mask.empty()) {
    all = {flat(filled_up(start.init.mask, specs_, 1, device)), flat(filled_up(start.init.clean, specs_, 0, device)),
           flat(start.init.noise)};
  }
  for (int pipeline_patch = 0; pipeline_patch < pipeline_patches; ++pipeline_patch) {
    const Range tokens = runner.tokens_of(pipeline_patch);
    const FlatLatents layout(runner.sequence(), tokens);
    const Range rows{FlatLatents(runner.sequence(), {0, tokens.first}).shape()[1], layout.shape()[1]};
    const auto fresh_noise = [flat, rows, draw = start.fresh_noise] { return rows.of(flat(draw()), 1); };
    pipeline_patches_.push_back({layout,
                                 rows,
                                 rows.of(first, 1),
                                 Sampler::make(start.scheduler, start.schedule, fresh_noise),
                                 {rows.of(all.mask, 1), rows.of(all.clean, 1), rows.of(all.noise, 1)}});
  }
}

Tensor LatentState::Inpainting::blend(const Tensor& latents, float sigma) const {
  return mask ? affine(mask, -1, 1) * add_noise(clean, noise, sigma) + mask * latents : latents;
}

Tensor LatentState::PipelinePatch::guided(const Tensor& cond, const Guidance& guidance) const {
  if (guidance.scale == 1) return cond;
  Tensor velocity = cond + (guidance.scale - 1) * cond_minus_uncond;
  if (!guidance.rescale) return velocity;
  const Latents conds = layout.unflatten(cond);
  Latents patches = layout.unflatten(velocity);
  for (auto& [name, x] : patches) x = guidance.rescale(x, conds.at(name));
  return layout.flatten(patches);
}

Tensor LatentState::of(int pipeline_patch) const {
  if (pipeline_patch != whole_sequence || pipeline_patches_.size() == 1)
    return pipeline_patches_[std::max(pipeline_patch, 0)].latents;
  std::vector<Tensor> parts(pipeline_patches_.size());
  std::ranges::transform(pipeline_patches_, parts.begin(), &PipelinePatch::latents);
  return concatenate(parts, 1);
}

void LatentState::step(int64_t index, int pipeline_patch, const Tensor& cond, const Tensor& uncond,
                       const Guidance& guidance) {
  const StepScope in_step(index + 1);
  const LayerScope scope("sampler");
  Range rows;
  for (PipelinePatch& own : pipeline_patch == whole_sequence
                                ? std::span(pipeline_patches_)
                                : std::span(pipeline_patches_).subspan(pipeline_patch, 1)) {
    rows = {rows.end(), own.rows.count};
    if (uncond) own.cond_minus_uncond = rows.of(cond, 1) - rows.of(uncond, 1);
    const Tensor velocity = own.guided(rows.of(cond, 1), guidance);
    if (predicts_original_sample_) {
      own.pred_original_sample = [from = own.latents, velocity, sigma = sigmas_[index]] {
        return from - sigma * velocity;
      };
    }
    const Tensor stepped = own.sampler->step(static_cast<size_t>(index), own.latents, velocity);
    own.latents = own.inpainting.blend(stepped, sigmas_[index + 1]);
  }
}

Latents LatentState::gathered(const Mesh& mesh) const { return gathered(mesh, &PipelinePatch::latents); }

Latents LatentState::pred_original_sample(const Mesh& mesh) const {
  return gathered(mesh, [](const PipelinePatch& own) { return own.inpainting.blend(own.pred_original_sample(), 0); });
}

Latents LatentState::gathered(const Mesh& mesh, const std::function<Tensor(const PipelinePatch&)>& latents_of) const {
  const Tensor all = zeros({whole_.shape(), DType::f32}, pipeline_patches_[0].latents.device());
  if (mesh.is_first_stage() && mesh.tensor().rank() == 0 && mesh.cfg().rank() == 0) {
    for (const PipelinePatch& own : pipeline_patches_) copy(latents_of(own), own.rows.of(all, 1));
  }
  mesh.replica().all_reduce(all).wait();
  return unpatchify(whole_.unflatten(all), specs_);
}

}  // namespace upslope

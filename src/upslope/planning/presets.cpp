#include "upslope/planning/presets.h"

#include <cmath>

#include "upslope/ops/lossy_attention.h"
#include "upslope/ops/quantized.h"
#include "upslope/sampling/magcache.h"
#include "upslope/sampling/step_cache.h"

namespace upslope {
namespace {

constexpr double first_fifth = 0.2;

/// `fastest` takes MagCache's settings as its authors recommend them, and `fast` no more than their slower setting for
/// video. Fewer steps in a row are skipped if that is needed to compute `least`.
Shortcuts with_magcache(bool is_fastest, int64_t least, const Model& model, Settings settings) {
  const MagCacheTable table = magcache_table(model, settings);
  Shortcuts& s = settings.shortcuts;
  s.use_magcache = true;
  s.cache_threshold = is_fastest ? table.threshold : std::min(table.threshold, 0.12);
  s.retention_ratio = is_fastest ? table.retention_ratio : std::max(table.retention_ratio, first_fifth);
  s.max_skip_steps = is_fastest ? table.max_skip_steps : std::min<int64_t>(table.max_skip_steps, 2);
  while (s.max_skip_steps > 1 && computed_steps(model, settings) < least) --s.max_skip_steps;
  return s;
}

/// Returns a preset's step cache. Without a table, it computes the first fifth of the steps, and then one in two or
/// three.
Shortcuts step_cache_of(bool is_fastest, const Model& model, Settings settings) {
  const int64_t least = is_fastest ? 8 : 12;  // A model that was distilled to a few steps has none to spare.
  Shortcuts& s = settings.shortcuts;
  s = {.mag_ratios = s.mag_ratios, .negative_mag_ratios = s.negative_mag_ratios};
  if (!s.mag_ratios.empty()) return with_magcache(is_fastest, least, model, settings);
  if (model.magcache(settings)) {
    s = with_magcache(is_fastest, least, model, settings);
    if (computed_steps(model, settings) >= least) return s;
  }
  const int64_t steps = std::ssize(model.schedule(settings).timesteps);
  const int64_t retained = steps_in_share(first_fifth, steps);
  const int64_t computed = std::max(retained + divide_up(steps - retained, is_fastest ? 3 : 2), least);
  if (computed >= steps) return {};
  return {.computed_share = std::floor(1000 * static_cast<double>(computed) / static_cast<double>(steps)) / 1000,
          .retention_ratio = first_fifth,
          .cache_order = 1};
}

}  // namespace

std::optional<DType> stored_product_type(const Model& model, Placement placement) {
  const auto stored = model.weights(model.transformer_names()[0]).quantization();
  return stored && can_quantize(placement, stored->type) ? std::optional(stored->type) : std::nullopt;
}

Shortcuts shortcuts_of(Preset preset, const Model& model, const Settings& settings, Placement placement,
                       const ParallelConfig& parallel) {
  if (preset == Preset::exact) return {};
  const bool is_fastest = preset == Preset::fastest;
  const int64_t steps = std::ssize(model.schedule(settings).timesteps);
  // Sparse attention and quantisation cost quality, and gain no time if their part of a pass is small.
  const int64_t width = model.geometry().heads * model.geometry().head_dim;
  const bool is_sparse = is_fastest && model.latent_tokens(settings) >= 4 * width;
  const bool is_wide = width >= 512;
  Settings wanted = settings;
  Shortcuts& chosen = wanted.shortcuts = step_cache_of(is_fastest, model, settings);
  chosen.attention_bits = 8;
  chosen.attention_dtype = "fp16";
  chosen.attention_share = is_sparse ? 0.3 : 1;
  chosen.exact_attention_steps = is_fastest ? 0 : divide_up(steps, 25);
  for (const DType type : {DType::i8, DType::fp8}) {
    if (is_wide && can_quantize(placement, type)) chosen.quantize = type;
  }
  if (const auto stored = stored_product_type(model, placement)) chosen.quantize = stored;
  Listener nobody;
  return useful_shortcuts(model, wanted, placement, parallel, nobody);
}

Shortcuts useful_shortcuts(const Model& model, const Settings& settings, Placement placement,
                           const ParallelConfig& parallel, Listener& listener) {
  Shortcuts shortcuts = settings.shortcuts;
  const std::string& device = placement.device->name();
  if (shortcuts.quantize && !can_quantize(placement, *shortcuts.quantize)) {
    const bool is_fp8 = shortcuts.quantize == DType::fp8;
    const bool has_other = can_quantize(placement, is_fp8 ? DType::i8 : DType::fp8);
    constexpr Field flag{"quantize"};
    const char* const asked = is_fp8 ? "fp8" : "int8";
    require_option(!has_other, "{} {} cannot be used: {} has no such products in {}. Give {} {}", flag, asked, device,
                   placement.dtype, flag, is_fp8 ? "int8" : "fp8");
    throw OptionError(
        Message::format("{} {} cannot be used: {} has no such products in {}. Try --dtype bf16, or leave the flag out",
                        flag, asked, device, placement.dtype));
  }

  const int64_t tokens = model.latent_tokens(settings);
  const bool may_be_sparse = settings.num_frames > 1 && parallel.pipeline_patches == 1;
  const AttentionLoss wanted{shortcuts.attention_bits == 8,
                             may_be_sparse ? static_cast<float>(shortcuts.attention_share) : 1,
                             shortcuts.attention_dtype == "fp16"};
  const auto taken_of = [&](const AttentionLoss& loss) {
    return parallel.ring > 1 ? AttentionLoss() : loss_taken(loss, placement, tokens, model.geometry().head_dim);
  };
  AttentionLoss taken = taken_of(wanted);
  // fp16 serves the steps and the blocks that stay dense.
  if (shortcuts.dense_ratio > 0 || shortcuts.dense_blocks > 0)
    taken.in_fp16 = taken_of({.in_fp16 = wanted.in_fp16}).in_fp16;
  if (wanted.eight_bit && !taken.eight_bit) {
    if (!shortcuts.quantize) {
      listener.warn(
          Message::format("{} 8 has no effect: {} has no such kernel for this model, or there is a --ring_degree",
                          Field{"attention_bits"}, device));
    }
    shortcuts.attention_bits = 16;
  }
  if (shortcuts.attention_share < 1 && taken.kept_share == 1) {
    listener.warn(Message::format(
        "{} has no effect: it is for a video with no ring attention or PipeFusion, where it gains time on {}",
        Field{"attention_share"}, device));
    shortcuts.attention_share = 1;
  }
  if (wanted.in_fp16 && !taken.in_fp16) {
    listener.warn(Message::format(
        "{} fp16 has no effect: {} has no such kernel for this job, or attention is sparse or in a ring",
        Field{"attention_dtype"}, device));
    shortcuts.attention_dtype = "auto";
  } else if (taken.in_fp16 && model.overflows_fp16()) {
    listener.warn(Message::format("{} fp16 is not used: this model's values would overflow", Field{"attention_dtype"}));
    shortcuts.attention_dtype = "auto";
  }
  if (!shortcuts.has_lossy_attention()) shortcuts.exact_attention_steps = 0;
  return shortcuts;
}

}  // namespace upslope

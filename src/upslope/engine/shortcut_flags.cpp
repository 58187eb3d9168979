#include "upslope/engine/shortcut_flags.h"

#include "upslope/planning/presets.h"

namespace upslope {

Flags shortcut_flags() {
  const Flag preset{"preset", "exact|fast|fastest",
                    "exact (the default), fast or fastest: a choice of the flags below"};
  const Flag fp8_gemms{"use_fp8_gemms", "", "xDiT's name for --quantize fp8 --attention_bits 16", Flag::Takes::nothing};
  return in_group(groups::shortcuts, Flags{preset} + shared_options().in(groups::shortcuts).flags() + Flags{fp8_gemms});
}

Settings with_shortcuts(const Arguments& arguments, const Model& model, Settings settings, Placement placement,
                        const ParallelConfig& parallel, Listener& listener) {
  const std::string preset = arguments.choice("preset", {"exact", "fast", "fastest"});
  Shortcuts& s = settings.shortcuts;
  if (preset != "exact")
    s = shortcuts_of(preset == "fast" ? Preset::fast : Preset::fastest, model, settings, placement, parallel);
  if (arguments.has("use_fp8_gemms")) s.quantize = DType::fp8;
  shared_options().in(groups::shortcuts).read(arguments, settings);
  require_option(s.quantize == DType::fp8 || !arguments.has("use_fp8_gemms"),
                 "{} cannot be used with {} {}. Leave one of them out", Field{"use_fp8_gemms"}, Field{"quantize"},
                 arguments.text("quantize", ""));
  if (arguments.has("quantize") && !arguments.has("attention_bits")) s.attention_bits = s.quantize ? 8 : 16;

  constexpr Field fbcache{"use_fbcache"};
  constexpr Field teacache{"use_teacache"};
  constexpr double usual_first_block_threshold = 0.08;
  require_option(s.has_adaptive_cache() || !s.cache_threshold, "{} {} needs a cache. Give {} or {} too",
                 Field{"cache_threshold"}, arguments.text("cache_threshold", ""), fbcache, teacache);
  if (s.has_adaptive_cache() && !arguments.has("computed_share")) s.computed_share = 1;
  if (s.has_adaptive_cache() && !s.cache_threshold)
    s.cache_threshold = s.use_teacache ? model.teacache().threshold : usual_first_block_threshold;
  require_valid(s);
  require_option(preset != "exact" || s.cache_order == 0 || s.has_adaptive_cache() || s.computed_share < 1,
                 "{} needs a cache. Give {}, {} or {} too", Field{"cache_order"}, Field{"computed_share"}, fbcache,
                 teacache);
  require_option(preset != "exact" || s.exact_attention_steps == 0 || s.has_lossy_attention(),
                 "{} needs lossy attention. Give {} 8 or {} too", Field{"exact_attention_steps"},
                 Field{"attention_bits"}, Field{"attention_share"});
  s = useful_shortcuts(model, settings, placement, parallel, listener);
  if (preset != "exact") {
    listener.note(fmt::format("--preset {} is {} here", preset, s == Shortcuts() ? "exact" : flags_for(s)));
  }
  if (const auto stored = stored_product_type(model, placement); stored && !s.quantize && !arguments.has("quantize")) {
    listener.note(
        fmt::format("The transformer's file is in {0}. --quantize {0} runs it on its own codes, which is faster but "
                    "rounds the activations too",
                    *stored));
  }
  return settings;
}

}  // namespace upslope

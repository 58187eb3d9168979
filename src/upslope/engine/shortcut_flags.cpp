#include "upslope/engine/shortcut_flags.h"

#include "upslope/engine/magcache_file.h"
#include "upslope/planning/presets.h"
#include "upslope/sampling/magcache.h"

namespace upslope {
namespace {

Flag magcache_flag() {
  return {"magcache", "FILE", "MagCache with a table from `upslope calibrate`", Flag::Takes::one, groups::shortcuts};
}

/// Drops a preset's step cache, with its settings, if the flags choose another.
void drop_replaced_cache(const Arguments& arguments, Shortcuts& s) {
  const bool is_adaptive = arguments.has("use_fbcache") || arguments.has("use_teacache");
  if (s.use_magcache ? is_adaptive || arguments.has("computed_share") : arguments.has("use_magcache")) {
    s.cache_order = s.use_magcache ? 1 : 0;
    s.use_magcache = false;
    s.cache_threshold = s.retention_ratio = std::nullopt;
    s.max_skip_steps = 0;
  }
  if (is_adaptive || arguments.has("use_magcache")) s.computed_share = 1;
  if (arguments.has("computed_share")) s.retention_ratio.reset();
}

/// Refuses the flags that only adjust a shortcut that is off. A preset may have left its own out, for this job.
void refuse_idle_flags(const Arguments& arguments, const Shortcuts& s) {
  const bool is_by_hand = arguments.text("preset", "exact") == "exact";
  constexpr Field fbcache{"use_fbcache"};
  constexpr Field teacache{"use_teacache"};
  constexpr Field magcache{"use_magcache"};
  require_option(s.has_adaptive_cache() || s.use_magcache || !s.cache_threshold,
                 "{} {} needs a cache. Give {}, {} or {} too", Field{"cache_threshold"},
                 arguments.text("cache_threshold", ""), fbcache, teacache, magcache);
  require_option(s.use_magcache || s.max_skip_steps == 0, "{} needs MagCache. Give {} too", Field{"max_skip_steps"},
                 magcache);
  if (!is_by_hand) return;
  require_option(s.has_step_cache() || (s.cache_order == 0 && !s.retention_ratio),
                 "{} needs a cache. Give {}, {}, {} or {} too",
                 Field{s.cache_order == 0 ? "retention_ratio" : "cache_order"}, Field{"computed_share"}, fbcache,
                 teacache, magcache);
  require_option(s.exact_attention_steps == 0 || s.has_lossy_attention(),
                 "{} needs lossy attention. Give {} 8 or {} too", Field{"exact_attention_steps"},
                 Field{"attention_bits"}, Field{"attention_share"});
  const Shortcuts usual;
  require_option(s.attention_share < 1 || (s.dense_ratio == usual.dense_ratio && s.dense_blocks == usual.dense_blocks),
                 "{} needs sparse attention. Give {} too",
                 Field{s.dense_ratio == usual.dense_ratio ? "dense_blocks" : "dense_ratio"}, Field{"attention_share"});
}

/// Keeps what refuse_idle_flags() would refuse out of the record, so that the job can be repeated from it.
void reset_idle_settings(Shortcuts& s) {
  const Shortcuts usual;
  if (!s.has_step_cache()) {
    s.cache_order = usual.cache_order;
    s.retention_ratio = usual.retention_ratio;
  }
  if (s.attention_share == 1) {
    s.dense_ratio = usual.dense_ratio;
    s.dense_blocks = usual.dense_blocks;
  }
}

}  // namespace

Flags shortcut_flags() {
  const Flag preset{"preset", "exact|fast|fastest",
                    "exact (the default), fast or fastest: a choice of the flags below"};
  const Flag fp8_gemms{"use_fp8_gemms", "", "xDiT's name for --quantize fp8 --attention_bits 16", Flag::Takes::nothing};
  return in_group(groups::shortcuts,
                  Flags{preset} + shared_options().in(groups::shortcuts).flags() + Flags{magcache_flag(), fp8_gemms});
}

Flags skipped_step_flags() {
  return shared_options()
             .named({"computed_share", "use_magcache", "max_skip_steps", "retention_ratio", "cache_threshold"})
             .flags() +
         Flags{magcache_flag()};
}

Arguments with_magcache_ratios(const Arguments& arguments, const Model& model) {
  if (!arguments.has("magcache")) return arguments;
  require_option(!arguments.has("mag_ratios") && !arguments.has("negative_mag_ratios"),
                 "{} and {} each give a table. Give one of them", Field{"magcache"}, Field{"mag_ratios"});
  const MagCacheTable table = read_magcache_file(arguments.text("magcache", ""), model);
  Arguments::Values values = arguments.values();
  values.erase("magcache");
  for (const float ratio : table.ratios) values["mag_ratios"].push_back(fmt::to_string(ratio));
  for (const float ratio : table.negative_ratios) values["negative_mag_ratios"].push_back(fmt::to_string(ratio));
  return Arguments(std::move(values));
}

Settings with_given_shortcuts(const Arguments& arguments, const Model& model, Settings settings) {
  Shortcuts& s = settings.shortcuts;
  drop_replaced_cache(arguments, s);
  if (arguments.has("use_fp8_gemms")) s.quantize = DType::fp8;
  shared_options().in(groups::shortcuts).read(with_magcache_ratios(arguments, model), settings);
  require_option(s.quantize == DType::fp8 || !arguments.has("use_fp8_gemms"),
                 "{} cannot be used with {} {}. Leave one of them out", Field{"use_fp8_gemms"}, Field{"quantize"},
                 arguments.text("quantize", ""));
  if (arguments.has("quantize") && !arguments.has("attention_bits")) s.attention_bits = s.quantize ? 8 : 16;
  if (!s.mag_ratios.empty()) s.use_magcache = true;
  require_valid(s);
  refuse_idle_flags(arguments, s);

  // The record holds the defaults too, so that it still gives the same job if they change.
  constexpr double usual_first_block_threshold = 0.08;
  if (s.has_adaptive_cache() && !s.cache_threshold)
    s.cache_threshold = s.use_teacache ? model.teacache().threshold : usual_first_block_threshold;
  if (s.use_magcache) {
    const MagCacheTable table = magcache_table(model, settings);
    s.cache_threshold = table.threshold;
    s.retention_ratio = table.retention_ratio;
    s.max_skip_steps = table.max_skip_steps;
  }
  return settings;
}

Settings with_shortcuts(const Arguments& given, const Model& model, Settings settings, Placement placement,
                        const ParallelConfig& parallel, Listener& listener) {
  const Arguments arguments = with_magcache_ratios(given, model);
  const std::string preset = arguments.choice("preset", {"exact", "fast", "fastest"});
  if (preset != "exact") {
    shared_options().named({"mag_ratios"}).read(arguments, settings);
    settings.shortcuts =
        shortcuts_of(preset == "fast" ? Preset::fast : Preset::fastest, model, settings, placement, parallel);
  }
  settings = with_given_shortcuts(arguments, model, settings);
  Shortcuts& s = settings.shortcuts = useful_shortcuts(model, settings, placement, parallel, listener);
  reset_idle_settings(s);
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

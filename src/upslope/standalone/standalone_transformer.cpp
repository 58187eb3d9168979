#include "upslope/standalone/standalone_transformer.h"

#include "upslope/core/error.h"
#include "upslope/engine/shortcut_flags.h"

namespace upslope {

StandaloneTransformer::StandaloneTransformer(const StoredTransformer& stored, Options options)
    : options_(std::move(options)), model_(stored.as_model()) {
  // The caller runs the negative prompt's passes. TeaCache's polynomial and MagCache's tables belong to a whole model.
  const Flags taken = without(shortcut_flags(), {"negative_every", "use_teacache", "use_magcache", "magcache",
                                                 "mag_ratios", "negative_mag_ratios", "max_skip_steps"});
  for (const auto& [name, values] : options_.shortcuts.values()) {
    require_option(has_flag(taken, name),
                   "{} cannot be used with a transformer that another program's sampler calls. Leave it out",
                   Field{name});
  }
  require_between("resident_share", options_.resident_share, 0.0, 1.0);

  Listener nobody;
  loaded_ =
      std::make_unique<LoadedTransformer>(model_, 0, options_.placement,
                                          nn::BlockOffloader::Options{.share = options_.resident_share,
                                                                      .group = &options_.mesh.tensor(),
                                                                      .quantized = shortcuts_for({}, nobody).quantize});
  if (options_.resident_share == 1) model_->weights("transformer").require_all_taken({});
}

bool StandaloneTransformer::swap_loras(const StoredTransformer& stored) {
  return loaded_->swap_to(stored.as_model(model_)) != nn::Swap::refused;
}

Shortcuts StandaloneTransformer::shortcuts_for(Settings settings, Listener& listener) const {
  if (settings.timesteps.empty()) settings.timesteps = {1000};
  settings.num_inference_steps = std::ssize(settings.timesteps);
  return with_shortcuts(options_.shortcuts, *model_, settings, options_.placement, options_.mesh.parallel(), listener)
      .shortcuts;
}

}  // namespace upslope

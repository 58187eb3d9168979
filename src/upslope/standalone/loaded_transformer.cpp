#include "upslope/standalone/loaded_transformer.h"

#include "upslope/core/error.h"
#include "upslope/engine/shortcut_flags.h"

namespace upslope {

LoadedTransformer::LoadedTransformer(const StoredTransformer& stored, Options options)
    : options_(std::move(options)), model_(stored.as_model()) {
  // The caller runs the negative prompt's passes, and TeaCache's polynomial belongs to a whole model.
  const Flags taken = without(shortcut_flags(), {"negative_every", "use_teacache"});
  for (const auto& [name, values] : options_.shortcuts.values()) {
    require_option(has_flag(taken, name),
                   "{} cannot be used with a transformer that another program's sampler calls. Leave it out",
                   Field{name});
  }
  require_between("resident_share", options_.resident_share, 0.0, 1.0);

  Listener nobody;
  offloader_ = std::make_unique<nn::BlockOffloader>(
      nn::BlockOffloader::Options{.share = options_.resident_share,
                                  .group = &options_.mesh.tensor(),
                                  .quantized = shortcuts_for({}, nobody).quantize});
  WeightSource& weights = model_->weights("transformer");
  const nn::Parameters parameters(weights, options_.placement);
  transformer_ = model_->load(0, parameters, *offloader_);
  if (offloader_->keeps_all()) weights.require_all_taken({});
  bytes_ = parameters.kept_bytes();
}

Shortcuts LoadedTransformer::shortcuts_for(Settings settings, Listener& listener) const {
  if (settings.timesteps.empty()) settings.timesteps = {1000};
  settings.num_inference_steps = std::ssize(settings.timesteps);
  return with_shortcuts(options_.shortcuts, *model_, settings, options_.placement, options_.mesh.parallel(), listener)
      .shortcuts;
}

}  // namespace upslope

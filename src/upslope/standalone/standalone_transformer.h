#pragma once

#include "upslope/models/loaded_transformer.h"
#include "upslope/options/arguments.h"
#include "upslope/parallel/mesh.h"
#include "upslope/standalone/stored_transformer.h"

namespace upslope {

/// A StoredTransformer on a device. Callers with a sampler of their own run it through a BoundTransformer.
class StandaloneTransformer {
 public:
  struct Options {
    Placement placement;
    Arguments shortcuts;        // These are --preset, --quantize and the other flags of shortcut_flags().
    double resident_share = 1;  // This share of the blocks stays on the device. The rest stream from the host.
    Mesh mesh = Mesh();         // It may have tensor and sequence parallelism.
  };

  StandaloneTransformer(const StoredTransformer& stored, Options options);

  /// Takes the LoRAs of `stored`, which must be this transformer otherwise. Nothing may be bound to it meanwhile. If
  /// this returns false or throws, the transformer must be loaded again.
  bool swap_loras(const StoredTransformer& stored);

  /// Returns the bytes of the weights that stay on the device.
  size_t bytes() const { return loaded_->parameter_bytes(); }
  const Options& options() const { return options_; }
  const Model& model() const { return *model_; }
  const TransformerModel& transformer() const { return loaded_->get(); }

  /// Returns the shortcuts that the flags give to a job of this size and these `timesteps`.
  Shortcuts shortcuts_for(Settings settings, Listener& listener) const;

 private:
  Options options_;
  std::shared_ptr<const Model> model_;
  std::unique_ptr<LoadedTransformer> loaded_;
};

}  // namespace upslope

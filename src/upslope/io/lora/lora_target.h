#pragma once

#include "upslope/io/layouts/component.h"
#include "upslope/io/lora/lora_file.h"

namespace upslope {

/// A component to which one LoRA is being applied. It finds the component's weights by their names in any layout.
class LoraTarget {
 public:
  explicit LoraTarget(Component& component);

  /// Adds an update, and returns an empty string. If the update does not fit, it changes nothing and returns the
  /// reason, as the rest of a sentence whose subject is the layer.
  std::string add(const LoraUpdate& update, float strength);

  /// Returns whether the update is for one of the architecture's optional modules, which this model lacks.
  bool is_for_missing_module(const LoraUpdate& update) const;

 private:
  /// The weights whose rows, in order, make up one layer of the LoRA. A fused layer has several.
  struct Layer {
    std::vector<ComponentWeight*> pieces;
    bool swaps_halves = false;
    /// Unless `rows` is 0, the layer is only these rows of its one weight, which the model keeps fused.
    int64_t first_row = 0;
    int64_t rows = 0;

    int64_t rows_of(const ComponentWeight& piece) const { return rows > 0 ? rows : piece.base.shape[0]; }
  };

  void add_parts(const std::string& name, ComponentWeight& fused);
  ComponentWeight* weight_named(const std::string& name) const;
  Layer layer_of(const LoraUpdate& update) const;
  static bool add_full_rank(const Layer& layer, const LoraUpdate& update, float strength);
  static bool add_factored(const Layer& layer, const LoraUpdate& update, float strength);

  const Component* component_;
  std::vector<RenameRules> tables_;
  std::map<std::string, ComponentWeight*> weights_;
  std::map<std::string, Layer> parts_;  // of the fused weights
  /// The LoRA's layer that changed each weight from each first row.
  std::map<std::pair<const ComponentWeight*, int64_t>, std::string> changed_by_;
};

}  // namespace upslope

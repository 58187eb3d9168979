#pragma once

#include "upslope/io/config.h"
#include "upslope/models/conditioning.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/norm.h"

namespace upslope::clip {

/// The sizes that CLIP's text and vision towers have in common.
struct TowerConfig {
  int64_t width;
  int64_t ffn_dim;
  int64_t heads;
  int64_t layers;
  bool has_quick_gelu;
  float epsilon;

  /// `width` and `heads` are transformers' defaults for the tower.
  static TowerConfig read(const Config& config, int64_t width, int64_t heads);
};

class Layer {
 public:
  Layer(const TowerConfig& config, const nn::Parameters& parameters);
  /// Returns one of a tower's layers on the device.
  static std::shared_ptr<const Layer> of(const TowerConfig& config, const nn::Parameters& tower, int64_t index,
                                         const EncodeContext& context);

  /// x is [1, tokens, width]. The mask, which may be absent, is added to the attention scores.
  Tensor operator()(Tensor x, const Tensor& mask) const;

 private:
  TowerConfig config_;
  nn::LayerNorm attention_norm_;
  nn::Projections<3> qkv_;
  nn::Linear out_;
  nn::LayerNorm ffn_norm_;
  nn::Linear up_;
  nn::Linear down_;
};

}  // namespace upslope::clip

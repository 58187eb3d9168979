#pragma once

#include "upslope/ops/attention.h"

namespace upslope {

/// How a rank's queries meet the keys of the whole sequence. Models hand it q, k and v for the tokens that they hold,
/// as [batch, tokens, heads, dim], already turned by their global positions, and perhaps a place for the result.
class AttentionStrategy {
 public:
  virtual ~AttentionStrategy() = default;
  virtual Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& into) = 0;
};

/// Every token is here.
class LocalAttention final : public AttentionStrategy {
 public:
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& into) override {
    return attention(q, k, v, {.into = into});
  }
};

}  // namespace upslope

#pragma once

// What each query sees, in the forms that the flash operators take.

#include <optional>

#include "upslope/core/tensor.h"
#include "upslope/core/training_attributes.h"

namespace upslope::ascend {

/// Query i sees the keys from i - before to i + after.
struct Band {
  int64_t queries;
  int64_t keys;
  int64_t before;
  int64_t after;

  static Band of(const op::Window& window, int64_t queries, int64_t keys);

  bool hides() const { return before < queries - 1 || after < keys - 1; }
  /// The operators make no promise of zeros for a query that sees no key.
  bool serves_every_query() const { return keys > 0 && after >= 0 && before >= std::max<int64_t>(queries - keys, 0); }

  /// [queries, keys]: 0 inside and `outside` elsewhere.
  Tensor marked(float outside, DType dtype, Device& device) const;
};

struct Sparsity {
  enum Mode : uint8_t { by_mask = 0, causal_from_top = 2, causal_from_bottom = 3, band_from_bottom = 4 };

  Sparsity() = default;
  Sparsity(const Band& band, Device& device);
  /// Also hides where `bias` is minus infinity. None if the mask would be too large.
  static std::optional<Sparsity> of_bias(const Band& band, const Tensor& bias);

  Tensor mask;
  int64_t before = INT32_MAX;
  int64_t after = INT32_MAX;
  Mode mode = by_mask;
  /// fp32, broadcasting to [batch, heads, queries], and only with a bias: 1 for a query that sees no key. The mask
  /// shows such a query its whole band, so the caller must discard what it gets.
  Tensor blind;
};

}  // namespace upslope::ascend

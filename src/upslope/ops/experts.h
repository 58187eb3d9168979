#pragma once

// One device's part of an expert layer. parallel/dispatch_ffn_combine.h puts these together.

#include <vector>

#include "upslope/core/expert_attributes.h"

namespace upslope {

/// Each token's experts, and their weights in its sum.
struct ExpertChoice {
  Tensor ids;            // int32 [tokens, slots]
  Tensor probabilities;  // fp32, the same
};

/// The largest of the softmax of logits [tokens, experts], scaled to add up to 1 if it `renormalizes`.
ExpertChoice top_experts(const Tensor& logits, int64_t slots, bool renormalizes);

/// Stands for values * scales, or for floating values alone.
struct ScaledRows {
  Tensor values;    // [rows, width]
  Tensor scales{};  // fp32 [rows]
};

ScaledRows quantize_tokens(const Tensor& x);
ScaledRows take_rows(const ScaledRows& x, const Tensor& indices);

/// Floating weights [experts, depth, width] as int8, with a scale for each column.
op::ExpertStack quantize_experts(const Tensor& weights);

/// As op::RouteTokens states them.
struct DeviceRoutes {
  Tensor places;
  Tensor sources;
  Tensor counts;
  Tensor ends;
  Tensor report;
};

DeviceRoutes route_tokens(const Tensor& ids, const Tensor& active, int64_t experts, int64_t rows);

/// Some experts' SwiGLU networks.
struct Experts {
  std::vector<op::ExpertStack> first;   // width to twice hidden
  std::vector<op::ExpertStack> second;  // hidden to width
  int64_t hidden = 0;
  float limit = 0;

  int64_t count() const { return std::ssize(first) * first.front().experts(); }
  bool is_quantized() const { return first.front().weights.dtype() == DType::i8; }
  Experts part(int64_t start, int64_t length) const;

  /// Runs each expert on its rows of x. `ends` and `known_ends` are as op::ExpertProduct takes them.
  void run(const ScaledRows& x, const Tensor& ends, std::span<const int32_t> known_ends, const Tensor& y) const;

  bool can_be_fused(int64_t width) const;
  /// op::FusedExperts on its three inputs, into `y` unless that is absent.
  Tensor run_fused(const std::array<Tensor, 3>& tokens, const std::string& group, int64_t most_rows,
                   const Tensor& y) const;
};

/// op::CombineRows, into `y` unless that is absent.
Tensor combine_rows(const Tensor& rows, const Tensor& places, const Tensor& weights, int64_t blank, const Tensor& y);

/// The elements in row-major order, of a tensor whose type is as wide as T. Waits for the current stream.
template <class T>
std::vector<T> downloaded(const Tensor& x);

}  // namespace upslope

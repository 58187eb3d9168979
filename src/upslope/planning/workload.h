#pragma once

#include "upslope/models/model.h"

namespace upslope {

/// What one pass of a model costs on one device, as a dry run with shapes alone counts it.
struct Workload {
  static Workload of(const std::shared_ptr<const Model>& model, const Settings& settings, const Inputs& inputs,
                     DType dtype);

  SequenceLayout sequence;
  int64_t depth = 0;
  int64_t width = 0;
  int64_t head_dim = 0;
  double element_bytes = 0;
  /// Self-attention's calls are counted by the range of tokens that they cover.
  std::map<Range, int64_t> attention_calls;
  /// The keys of a cached prefix that those calls attend to as well, summed over the calls.
  int64_t prefix_keys = 0;
  double prefill_flops = 0;  // Filling that cache takes this many, once for each prompt.

  double other_flops = 0;     // This counts every op but self-attention.
  double streamed_bytes = 0;  // Ops with no matrix product read and write this much.
  int64_t ops = 0;
  double summed_bytes = 0;  // Tensor parallelism all-reduces this much.
  double hidden_bytes = 0;  // The hidden states between blocks have this size.
  double velocity_bytes = 0;
  double weight_bytes = 0;
  double activation_bytes = 0;  // This leaves out the cached prefix.

  int64_t steps = 0;
  int64_t skipped_steps = 0;  // A step cache with a known schedule skips the blocks in this many of them.
  int64_t prompts = 0;
  bool is_guided = false;

  int64_t heads() const { return width / head_dim; }
  /// Returns the size of the cached prefix's keys and values.
  double prefix_bytes() const { return 2 * static_cast<double>(prefix_keys * width) * element_bytes; }
};

}  // namespace upslope

#pragma once

#include <cstddef>

namespace upslope::train {

/// What stays on the device during a step. The rest moves from and to the host as it is used, which changes no result.
struct Residency {
  double blocks = 1;  // This share of the frozen blocks stays.
  /// The layers that run before the first block, such as all modulation, have no compute to hide their transfer.
  bool rarely_used = true;
  size_t activations = 0;  // This many bytes stay, of the activations that selective recomputation keeps.
  bool products = false;   // It also keeps the products that a model marks as costly, and does not repeat them.
  bool is_dry_run = false;
  /// The pool takes this much before loading, in whole segments. If it grew as needed, clips of many sizes would leave
  /// gaps that no plan can count.
  struct Reserved {
    size_t weights = 0;  // The optimiser's state is part of this.
    size_t step = 0;
    size_t on_copy_stream = 0;

    size_t total() const { return weights + step + on_copy_stream; }
  } reserved{};
};

}  // namespace upslope::train

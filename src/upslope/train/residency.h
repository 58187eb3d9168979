#pragma once

namespace upslope::train {

/// What stays on the device during a step. The rest moves from and to the host as it is used, which changes no result.
struct Residency {
  double blocks = 1;  // This share of the frozen blocks stays.
  /// The layers that run before the first block, such as all modulation, have no compute to hide their transfer.
  bool rarely_used = true;
  bool activations = false;  // These are the ones that selective recomputation keeps.
  bool is_dry_run = false;
};

}  // namespace upslope::train

#pragma once

#include "upslope/core/communicator.h"
#include "upslope/parallel/range.h"

namespace upslope::nn {

/// One rank's rows of a picture that a group decodes, as they climb through a decoder's resolutions.
///
/// A rank also holds a margin of its neighbours' rows. Each 3x3 convolution spoils one more row of that, so a margin as
/// deep as the convolutions to come keeps its own rows exact, and no pixels travel.
class Strip {
 public:
  /// At first it holds the whole picture, of this height.
  Strip(Communicator& group, int64_t height)
      : group_(&group), held_{0, height}, own_(held_.share(group.rank(), group.size())) {}

  /// The margin for a resolution with this many convolutions, and then `doublings` more like it, each opened by a
  /// further one. The last ends in a further one too.
  static int64_t margin(int64_t convolutions, int64_t doublings) {
    return convolutions + (doublings == 0 ? 1 : divide_up(1 + margin(convolutions, doublings - 1), 2));
  }

  /// Null while no other rank holds other rows.
  Communicator* sharers() const { return is_cropped_ && group_->size() > 1 ? group_ : nullptr; }

  /// x is [1, 1, rows held, width, channels].
  Tensor own_rows(const Tensor& x) const { return own_.within(held_).of(x, 2); }
  /// Lets go of all but this deep a margin.
  Tensor crop(const Tensor& x, int64_t margin) {
    const Range kept = Range{own_.first - margin, own_.count + (2 * margin)}.within(held_);
    held_ = {held_.first + kept.first, kept.count};
    is_cropped_ = true;
    return kept.of(x, 2);
  }

  Strip doubled() const {
    Strip larger = *this;
    larger.held_ = {2 * held_.first, 2 * held_.count};
    larger.own_ = {2 * own_.first, 2 * own_.count};
    return larger;
  }

 private:
  Communicator* group_;
  Range held_;
  Range own_;
  bool is_cropped_ = false;
};

}  // namespace upslope::nn

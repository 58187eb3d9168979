#pragma once

#include "upslope/core/device.h"
#include "upslope/core/op_attributes.h"

namespace upslope {

namespace op {

/// A question: may a graph that is being captured fork to another stream, and join it again?
struct OffersForks {
  static constexpr std::string_view name = "offers_forks";
  using Tensors = Arity<0, 0>;
};

}  // namespace op

/// Queues `minor` on the stream `beside`, if there is one, and `major` on the current one. Both follow what came
/// before, and what comes next follows both. `minor` must write its results to tensors that were made before.
template <class Minor, class Major>
void side_by_side(Device& device, Stream* beside, const Minor& minor, const Major& major) {
  Stream& own = device.stream();
  if (beside != nullptr) beside->wait_for(*own.record());
  {
    const StreamScope scope(device, beside != nullptr ? *beside : own);
    minor();
  }
  major();
  if (beside != nullptr) own.wait_for(*beside->record());
}

}  // namespace upslope

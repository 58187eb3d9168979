#pragma once

#include <vector>

#include "upslope/core/communicator.h"
#include "upslope/parallel/range.h"

namespace upslope {

/// The fp32 gradients of many tensors, laid end to end in a few buckets. A bucket is summed over the ranks as soon as
/// all in it are final, behind the rest of the backward pass. Each rank gets an equal share of each sum, so an
/// optimiser that works on the shares holds only its part of the state (Rajbhandari et al. 2020).
class GradientBuckets {
 public:
  struct Bucket {
    Range members;
    Tensor whole;  // with zeros between the members
    Tensor share;  // this rank's, of the sum
  };

  /// `shapes` are best given in the order in which they become final, since the buckets go in that order.
  GradientBuckets(std::span<const Shape> shapes, Communicator& group, Device& device);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  /// A member's place in its bucket's `whole`.
  const Tensor& member(int64_t index) const { return members_[index].place; }

  /// Sets all to zero, for the next step.
  void clear();
  void mark_final(int64_t index);
  /// Takes the rest for final. Later work sees the shares.
  void finish();

  // Between steps, the buckets can carry other values that are laid out as they are.

  /// This rank's run of what the bucket's members now hold.
  Tensor own_part(const Bucket& bucket) const;
  /// Fills its members from each rank's `share`.
  void gather(const Bucket& bucket, const Tensor& share) const;

 private:
  struct Member {
    Tensor place;
    bool is_final = false;
  };

  void start_those_ready();

  Communicator* group_;
  std::vector<Bucket> buckets_;
  std::vector<Member> members_;
  int64_t finals_ = 0;            // all members before this one are final
  std::vector<Pending> started_;  // one for each of the first buckets
};

}  // namespace upslope

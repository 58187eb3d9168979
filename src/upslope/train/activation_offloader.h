#pragma once

#include <memory>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/train/offload_buffers.h"
#include "upslope/train/residency.h"

namespace upslope::train {

/// A stack of the activations that blocks save for the backward pass. The first entries stay on the device as far as
/// there is room, and so does the top one. The others are offloaded to host memory. Each transfer starts just after a
/// block's work is queued, so the two overlap.
class ActivationOffloader {
 public:
  /// A dry run has the same tensors on the device, but copies nothing.
  ActivationOffloader(Device& device, Residency residency)
      : device_(&device),
        room_(device.traits().maps_weights ? SIZE_MAX : residency.activations),
        is_dry_run_(residency.is_dry_run),
        host_(device) {}

  void push(std::vector<Tensor> tensors);
  std::vector<Tensor> pop();
  void clear() { levels_.clear(); }

 private:
  struct Level {
    std::vector<Tensor> tensors;
    std::unique_ptr<Event> ready;  // The copy stream may use the tensors after this event.
    std::vector<Spec> on_host{};
  };

  size_t bytes_on_device() const;
  void move_top_to_host();

  Device* device_;
  size_t room_;
  bool is_dry_run_;
  std::vector<Level> levels_;
  OffloadBuffers host_;
};

}  // namespace upslope::train

#include "upslope/train/activation_offloader.h"

#include "upslope/core/copy.h"

namespace upslope::train {

size_t ActivationOffloader::bytes_on_device() const {
  size_t bytes = 0;
  for (const Level& level : levels_) {
    for (const Tensor& x : level.tensors) bytes += x.bytes();
  }
  return bytes;
}

void ActivationOffloader::move_top_to_host() {
  Level& top = levels_.back();
  const std::vector<Tensor> tensors = std::exchange(top.tensors, {});
  for (const Tensor& x : tensors) top.on_host.push_back(x.spec());
  if (is_dry_run_) return;
  Stream& copying = device_->copy_stream();
  copying.wait_for(*top.ready);
  host_.store(levels_.size() - 1, tensors);
  device_->stream().wait_for(*copying.record());  // The next block may reuse the tensors' memory.
}

void ActivationOffloader::push(std::vector<Tensor> tensors) {
  for (Tensor& x : tensors) x = contiguous(x);
  if (bytes_on_device() > room_) move_top_to_host();
  levels_.push_back({std::move(tensors), device_->stream().record()});
}

std::vector<Tensor> ActivationOffloader::pop() {
  Level top = std::move(levels_.back());
  levels_.pop_back();
  if (!top.on_host.empty() && !is_dry_run_) {
    Stream& copying = device_->copy_stream();
    copying.wait_for(*top.ready);
    host_.load(levels_.size(), top.tensors);
    device_->stream().wait_for(*copying.record());
  }
  if (!levels_.empty()) {
    Level& next = levels_.back();
    for (const Spec& spec : next.on_host) next.tensors.emplace_back(spec, *device_);
    next.ready = device_->stream().record();
  }
  return std::move(top.tensors);
}

}  // namespace upslope::train

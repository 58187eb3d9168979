#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "upslope/nn/parameters.h"

namespace upslope::nn {

/// Decides which of a model's blocks a rank has, and in what form. An offloaded block is loaded for each use, on the
/// copy stream. The host runs ahead of the device, so that load overlaps the compute of the blocks before it.
class BlockOffloader {
 public:
  struct Options {
    double share = 1;               // The fraction of the blocks that stays on the device.
    Range stage{0, INT64_MAX};      // The blocks of this rank's pipeline stage.
    Communicator* group = nullptr;  // The tensor-parallel group across which each block is sharded.
    std::optional<DType> quantized{};
    std::function<void()> on_block = nullptr;  // Is called as each block is first built or skipped.
    double unpacked_share = 0;       // The fraction whose packed weights are dequantised once, not at each use.
    Communicator* stages = nullptr;  // The pipeline-parallel group, if there is one.
    bool keeps_rarely_used = false;  // Those blocks stay whatever the share.
  };

  explicit BlockOffloader(Options options) : options_(std::move(options)) {}

  bool has(int64_t index) const { return options_.stage.contains(index); }
  /// Returns `all` with the sharding and quantisation that a block is to be built with.
  Parameters for_blocks(const Parameters& all, bool rarely_used) const;
  bool keeps_rarely_used() const { return options_.share >= 1 || options_.keeps_rarely_used; }
  /// Returns whether a block stays on the device. Such blocks are spread evenly, starting with the first.
  bool keeps(int64_t index) const;
  /// Returns whether a block that stays has its packed weights dequantised once. These too are spread evenly.
  bool unpacks(int64_t index) const;
  void count_block() const;
  /// Gives `work` the result of the previous pipeline stage's `work`, or x on the first stage. The shape must stay.
  void in_stage_order(const Tensor& x, const std::function<Tensor(const Tensor&)>& work) const;

  /// Runs `make` on the copy stream. Its result stays valid until the second fetch after this one.
  const void* fetch(Device& device, const std::function<std::shared_ptr<const void>()>& make);

 private:
  Options options_;
  std::array<std::shared_ptr<const void>, 2> fetched_;  // The older block comes first.
  std::unique_ptr<Event> older_done_;
};

template <class Block>
class Blocks {
 public:
  using Make = std::function<Block(const Parameters& all, int64_t index)>;

  /// `places` gives these blocks' indices among all of the model's blocks, though this list counts from 0. Blocks that
  /// are `rarely_used` are the first to be offloaded, and are never quantised or unpacked.
  Blocks(const Parameters& all, Range places, Make make, BlockOffloader& offloader, bool rarely_used = false)
      : all_(offloader.for_blocks(all, rarely_used)),
        first_(places.first),
        make_(std::move(make)),
        offloader_(&offloader) {
    for (int64_t i = 0; i < places.count; ++i) {
      const bool stays = has(i) && (rarely_used ? offloader.keeps_rarely_used() : offloader.keeps(i));
      const bool unpacks = !rarely_used && offloader.unpacks(i);
      kept_.push_back(stays ? std::make_unique<Block>(make_(unpacks ? all_.unpacked() : all_, i)) : nullptr);
      if (!rarely_used) offloader.count_block();
    }
  }

  int64_t size() const { return std::ssize(kept_); }
  bool has(int64_t index) const { return offloader_->has(first_ + index); }
  Communicator* group() const { return all_.group(); }

  /// Queue all of a block's work before asking for another block.
  const Block& operator[](int64_t index) const {
    if (kept_[index]) return *kept_[index];
    const auto make = [&] { return std::make_shared<Block>(make_(all_.streamed(), index)); };
    return *static_cast<const Block*>(offloader_->fetch(all_.device(), make));
  }

  /// Passes x through every block in order, across the pipeline stages, as the prefill of a KV cache does. `run` gets a
  /// block's index and input, and returns its output. All stages must call this together.
  void prefill(const Tensor& x, const std::function<Tensor(int64_t, const Tensor&)>& run) const {
    offloader_->in_stage_order(x, [&](Tensor hidden) {
      for (int64_t i = 0; i < size(); ++i) {
        if (has(i)) hidden = run(i, hidden);
      }
      return hidden;
    });
  }

 private:
  Parameters all_;
  int64_t first_;
  Make make_;
  BlockOffloader* offloader_;
  std::vector<std::unique_ptr<const Block>> kept_;
};

}  // namespace upslope::nn

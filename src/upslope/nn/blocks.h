#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "upslope/nn/parameters.h"

namespace upslope::nn {

/// Which of a network's blocks live on the device. The others are loaded for each use, on the copy stream. The host
/// runs ahead of the device, so that load hides behind the blocks before it.
class Residency {
 public:
  /// `on_block` is called as each block is first made or passed over.
  explicit Residency(double share = 1, std::function<void()> on_block = nullptr)
      : share_(share), on_block_(std::move(on_block)) {}

  bool keeps_all() const { return share_ >= 1; }
  /// The kept ones are spread evenly, from the first on.
  bool keeps(int64_t index) const;
  void count_block() const;

  /// What `make` gives, which stays until the second fetch after this one.
  const void* fetch(Device& device, const std::function<std::shared_ptr<const void>()>& make);

 private:
  double share_;
  std::function<void()> on_block_;
  std::array<std::shared_ptr<const void>, 2> fetched_;  // the older first
  std::unique_ptr<Event> older_done_;
};

template <class Block>
class Blocks {
 public:
  using Make = std::function<Block(const Parameters& all, int64_t index)>;

  /// Blocks that are `rarely_used` give up their room to others.
  Blocks(Parameters all, int64_t count, Make make, Residency& residency, bool rarely_used = false)
      : all_(std::move(all)), make_(std::move(make)), residency_(&residency) {
    for (int64_t i = 0; i < count; ++i) {
      const bool stays = rarely_used ? residency.keeps_all() : residency.keeps(i);
      kept_.push_back(stays ? std::make_unique<Block>(make_(all_, i)) : nullptr);
      if (!rarely_used) residency.count_block();
    }
  }

  int64_t size() const { return std::ssize(kept_); }

  /// Queue all of its work before asking for another.
  const Block& operator[](int64_t index) const {
    if (kept_[index]) return *kept_[index];
    const auto make = [&] { return std::make_shared<Block>(make_(all_.streamed(), index)); };
    return *static_cast<const Block*>(residency_->fetch(all_.device(), make));
  }

 private:
  Parameters all_;
  Make make_;
  Residency* residency_;
  std::vector<std::unique_ptr<const Block>> kept_;
};

}  // namespace upslope::nn

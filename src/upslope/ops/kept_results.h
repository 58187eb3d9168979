#pragma once

#include <utility>
#include <vector>

#include "upslope/core/tensor.h"

namespace upslope {

/// The results that a block's first run keeps under selective recomputation. Its second run takes them in the same
/// order, and does not compute them again.
class KeptResults {
 public:
  /// While it lives, this thread's linear layers keep their `is_costly` products in `results`, unless that is null.
  class ForProducts {
   public:
    explicit ForProducts(KeptResults* results) : outer_(std::exchange(current(), results)) {}
    ForProducts(const ForProducts&) = delete;
    ForProducts& operator=(const ForProducts&) = delete;
    ~ForProducts() { current() = outer_; }

   private:
    KeptResults* outer_;
  };

  static KeptResults* of_products() { return current(); }

  void add(const Tensor& result) { results_.push_back(result); }
  Tensor take_next() {
    Tensor next = std::move(results_.at(0));
    results_.erase(results_.begin());
    return next;
  }

  /// These let a caller hold the results between the two runs.
  std::vector<Tensor> take_all() { return std::exchange(results_, {}); }
  void restore(std::vector<Tensor> results) { results_ = std::move(results); }

 private:
  static KeptResults*& current() {
    thread_local KeptResults* results = nullptr;
    return results;
  }

  std::vector<Tensor> results_;
};

}  // namespace upslope

#pragma once

#include <functional>

namespace upslope {

/// Lets a thread's work be cancelled inside a long kernel on the host. Unlike an interrupt, it reaches no other thread.
class CancellationScope {
 public:
  /// `check` throws to cancel. It is called on this thread, often.
  explicit CancellationScope(std::function<void()> check);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

  /// For a kernel, between pieces of its work: throws Interrupted, or whatever this thread's check does.
  static void poll();

 private:
  std::function<void()> check_;
  const CancellationScope* outer_;
};

}  // namespace upslope

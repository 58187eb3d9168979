#pragma once

#include <future>

#include "upslope/engine/output.h"
#include "upslope/io/host_threads.h"

namespace upslope {

/// An Output that finishes each prompt's file in another thread, while the device goes on to the next prompt or job.
/// That work includes the last frame, which is all of a picture. The decoder's own work hides a clip's other frames.
class BackgroundOutput {
 public:
  /// Takes the arguments of Output.
  BackgroundOutput(const JobPlan& plan, const std::optional<Shape>& latent_row)
      : output_(plan, latent_row), pieces_(latent_row ? 1 : plan.settings.num_frames) {}

  void add(std::span<const float> values);
  void finish_prompt();

  /// Throws what the other thread has thrown by now, if anything.
  void poll();
  /// Waits for the other thread, and throws what it threw. Each failure is thrown once.
  const Output& wait();

 private:
  Output output_;
  int64_t pieces_;  // A prompt's result comes in this many calls of add().
  int64_t added_ = 0;
  HostBuffer<float> last_;
  std::future<void> finishing_;  // This member is last, since its destructor joins the thread.
};

}  // namespace upslope

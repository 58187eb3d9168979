#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "upslope/core/device.h"
#include "upslope/core/profiler.h"
#include "upslope/core/stopwatch.h"
#include "upslope/io/json.h"
#include "upslope/options/arguments.h"
#include "upslope/options/listener.h"

namespace upslope::cli {

inline double teraflops(double flops, double seconds) { return flops / seconds / 1e12; }

inline Json counts_between(KernelCounts before, const KernelCounts& after) {
  Json kernels = Json::object();
  KernelCount total;
  for (const auto& [name, count] : after) {
    const KernelCount more{count.launches - before[name].launches, count.bytes - before[name].bytes};
    if (more.launches > 0) kernels[name] = {{"launches", more.launches}, {"bytes", more.bytes}};
    total = {total.launches + more.launches, total.bytes + more.bytes};
  }
  return {{"launches", total.launches}, {"bytes", total.bytes}, {"kernels", kernels}};
}

/// Times the runs between calls of steps_done(): the warm-ups, the repeats, and on an accelerator two more for the
/// profile, since timing each op slows the whole. The first of those warms up the ops that otherwise share a launch.
class Timer final : public Listener {
 public:
  Timer(const Arguments& arguments, Device& device)
      : device_(&device),
        warmups_(arguments.whole("warmups", 1, 0, 1000)),
        timed_until_(warmups_ + arguments.whole("repeats", 3, 1, 1000)) {}

  int64_t runs() const { return timed_until_ + (device_->traits().maps_weights ? 0 : 2); }

  void steps_done(int64_t count) override {
    device_->stream().synchronize();
    if (count > warmups_ && count <= timed_until_) seconds_.push_back(clock_.seconds());
    if (count <= timed_until_) kernels_before_ = std::exchange(kernels_, device_->diagnostics().kernels);
    if (profiler_) rows_ = profiler_->rows();
    count < runs() && count >= std::min(timed_until_, runs() - 1) ? static_cast<void>(profiler_.emplace())
                                                                  : profiler_.reset();
    clock_ = {};
  }

  Json of(const std::function<void()>& work) {
    steps_done(0);
    for (int64_t i = 1; i <= runs(); ++i) {
      work();
      steps_done(i);
    }
    return result();
  }

  Json result() const {
    std::vector<double> sorted = seconds_;
    std::ranges::sort(sorted);
    const double median = sorted[sorted.size() / 2];
    Json ops = Json::array();
    double flops = 0;
    for (const Profiler::Row& row : rows_) {
      flops += row.flops;
      ops.push_back({{"op", row.op},
                     {"composed", row.composed},
                     {"calls", row.calls},
                     {"seconds", row.seconds},
                     {"tflops", teraflops(row.flops, row.seconds)}});
    }
    Json result{{"seconds", median},
                {"runs", seconds_},
                {"tflops", teraflops(flops, median)},
                {"peak_memory_bytes", device_->peak_memory()},
                {"ops", ops}};
    if (kernels_) result["emulated"] = counts_between(kernels_before_.value_or(KernelCounts()), *kernels_);
    return result;
  }

 private:
  Device* device_;
  int64_t warmups_;
  int64_t timed_until_;
  Stopwatch clock_;
  std::vector<double> seconds_;
  std::optional<Profiler> profiler_;
  std::vector<Profiler::Row> rows_;
  std::optional<KernelCounts> kernels_before_;  // These are the counts before the last timed run.
  std::optional<KernelCounts> kernels_;
};

}  // namespace upslope::cli

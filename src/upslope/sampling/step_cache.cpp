#include "upslope/sampling/step_cache.h"

#include <cfloat>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/sampling/magcache.h"

namespace upslope {
namespace {

Tensor sum_of_magnitudes(const Tensor& x) {
  if (x.count() == 0) return zeros({{1}, DType::f32}, x.device());
  return row_sum(row_sum(clamp(x, 0, FLT_MAX) - clamp(x, -FLT_MAX, 0)).flatten(0, -1));
}

double relative_change(const Tensor& now, const Tensor& before, Communicator& group) {
  const Tensor old = cast(before, DType::f32);
  const Tensor sums =
      concatenate(std::array{sum_of_magnitudes(cast(now, DType::f32) - old), sum_of_magnitudes(old)}, 0);
  group.all_reduce(sums).wait();
  const std::vector<float> both = sums.to_host();
  return both[1] == 0 ? HUGE_VAL : double{both[0]} / both[1];
}

}  // namespace

int64_t steps_in_share(double share, int64_t steps) {
  return std::llround(std::ceil((share * static_cast<double>(steps)) - 1e-9));
}

bool is_scheduled(int64_t step, int64_t steps, double share, double retention_ratio) {
  const int64_t retained = steps_in_share(retention_ratio, steps);
  const int64_t computed = std::max({steps_in_share(share, steps), retained + 1, int64_t{2}});
  const int64_t lead = std::max({computed / 4, retained, int64_t{1}});
  if (step < lead || computed >= steps) return true;
  const auto due_by = [&](int64_t index) { return (index + 1 - lead) * (computed - lead) / (steps - lead); };
  return due_by(step) > due_by(step - 1);
}

int64_t computed_steps(const Model& model, const Settings& settings) {
  const Shortcuts& s = settings.shortcuts;
  if (s.use_magcache) return std::ranges::count(magcache_schedule(model, settings, conditional), true);
  const int64_t steps = std::ssize(model.schedule(settings).timesteps);
  int64_t count = 0;
  for (int64_t step = 0; step < steps; ++step) {
    count += is_scheduled(step, steps, s.computed_share, s.retention_ratio.value_or(0)) ? 1 : 0;
  }
  return count;
}

StepCache::StepCache(Shortcuts shortcuts, TeaCacheFit fit, std::vector<bool> magcache, int64_t steps)
    : shortcuts_(std::move(shortcuts)), fit_(std::move(fit)), magcache_(std::move(magcache)), steps_(steps) {
  require(!shortcuts_.use_magcache || std::ssize(magcache_) == steps,
          "MagCache's schedule has {} steps, but the job {}", magcache_.size(), steps);
}

bool StepCache::is_due(int64_t step) const {
  if (!residual_) return true;
  if (shortcuts_.use_magcache) return magcache_[step];
  return is_scheduled(step, steps_, shortcuts_.computed_share, shortcuts_.retention_ratio.value_or(0));
}

bool StepCache::is_due(int64_t step, const Tensor& signal, Communicator& group) {
  const bool is_forced =
      !residual_ || step + 1 == steps_ || step < steps_in_share(shortcuts_.retention_ratio.value_or(0), steps_);
  if (!is_forced && shortcuts_.use_teacache) {
    const double change = relative_change(signal, signal_, group);
    double fitted = 0;
    for (const double coefficient : fit_.polynomial) fitted = (fitted * change) + coefficient;
    drift_ += fitted;
  } else if (!is_forced) {
    drift_ = relative_change(signal, signal_, group);
  }
  const bool is_close = drift_ < shortcuts_.cache_threshold.value_or(0);  // A NaN is not close.
  const bool due = is_forced || !is_close;
  // TeaCache sums the changes from step to step. The first-block cache compares with the last computed step.
  if (due || shortcuts_.use_teacache) signal_ = signal;
  if (due) drift_ = 0;
  return due;
}

void StepCache::store(int64_t step, const Tensor& residual) {
  if (residual_ && shortcuts_.cache_order == 1)
    slope_ = (1 / static_cast<float>(step - step_)) * (residual - residual_);
  residual_ = residual;
  step_ = step;
}

Tensor StepCache::predict(int64_t step) const {
  return slope_ ? residual_ + static_cast<float>(step - step_) * slope_ : residual_;
}

}  // namespace upslope

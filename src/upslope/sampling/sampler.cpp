#include "upslope/sampling/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "upslope/ops/elementwise.h"

namespace upslope {
namespace {

Tensor times(double factor, const Tensor& x) { return static_cast<float>(factor) * x; }

class Euler final : public Sampler {
 public:
  using Sampler::Sampler;

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    return latents + (sigmas_[index + 1] - sigmas_[index]) * velocity;
  }
};

/// The sampler of distilled models: each step predicts the clean sample, and adds new noise to it.
class Lcm final : public Sampler {
 public:
  Lcm(const Schedule& schedule, std::function<Tensor()> fresh_noise)
      : Sampler(schedule), fresh_noise_(std::move(fresh_noise)) {}

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    Tensor clean = latents - sigmas_[index] * velocity;
    const float next = sigmas_[index + 1];
    return next == 0 ? clean : (1 - next) * clean + next * fresh_noise_();
  }

 private:
  std::function<Tensor()> fresh_noise_;
};

/// A solver that extrapolates its last few predictions of the clean sample, along the log signal-to-noise ratio.
class Multistep : public Sampler {
 public:
  Multistep(const Schedule& schedule, int64_t order) : Sampler(schedule), order_(static_cast<size_t>(order)) {}

 protected:
  size_t order() const { return order_; }
  size_t steps() const { return sigmas_.size() - 1; }
  double log_ratio(size_t i) const { return std::log(1.0 - sigmas_[i]) - std::log(double{sigmas_[i]}); }
  double span(size_t i) const { return log_ratio(i + 1) - log_ratio(i); }
  /// Returns where step i - back began, relative to the start of step i and in units of its span.
  double lag(size_t i, size_t back = 1) const { return -(log_ratio(i) - log_ratio(i - back)) / span(i); }

  Tensor first_order_step(size_t i, const Tensor& x, const Tensor& clean) const {
    return times(double{sigmas_[i + 1]} / sigmas_[i], x) - times((1.0 - sigmas_[i + 1]) * std::expm1(-span(i)), clean);
  }

  /// Returns the divided differences between `clean`, which is step i's prediction, and each of the last `count`
  /// predictions. It keeps `clean` for later steps.
  std::vector<Tensor> slopes_to(size_t i, const Tensor& clean, size_t count) {
    std::vector<Tensor> slopes;
    for (size_t back = 1; back <= count; ++back) slopes.push_back(times(1 / lag(i, back), cleans_[back - 1] - clean));
    cleans_.push_front(clean);
    if (cleans_.size() > std::max<size_t>(order_ - 1, 1)) cleans_.pop_back();
    return slopes;
  }

  const Tensor& last_clean() const { return cleans_.front(); }

 private:
  size_t order_;
  std::deque<Tensor> cleans_;  // The latest prediction comes first.
};

/// UniPC (Zhao et al. 2023), with B(h) = e^h - 1.
class UniPc final : public Multistep {
 public:
  using Multistep::Multistep;

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    Tensor clean = latents - sigmas_[index] * velocity;
    if (index + 1 == steps()) return clean;  // A first-order step to sigma 0 lands on the prediction.

    first_order_ = first_order_step(index, index > 0 ? corrected(index - 1, clean) : latents, clean);
    slopes_ = slopes_to(index, clean, std::min({order(), index + 1, steps() - index}) - 1);
    if (slopes_.empty()) return first_order_;
    const auto [scale, b1, b2, b3] = moments(index);
    if (slopes_.size() == 1) return first_order_ - times(scale / 2, slopes_[0]);
    // The two weights solve [1 1; lag1 lag2] w = b.
    const double older = (b2 - (lag(index) * b1)) / (lag(index, 2) - lag(index));
    return first_order_ - times(scale * (b1 - older), slopes_[0]) - times(scale * older, slopes_[1]);
  }

 private:
  /// Returns the factor of step i's higher-order terms, and then the paper's vector b.
  std::array<double, 4> moments(size_t i) const {
    const double h = -span(i);
    const double phi = std::expm1(h);
    const double phi2 = (phi / h) - 1;
    const double phi3 = (phi2 / h) - 0.5;
    return {(1.0 - sigmas_[i + 1]) * phi, phi2 / phi, 2 * phi3 / phi, ((6 * phi3 / h) - 1) / phi};
  }

  /// UniPC's corrector: recomputes step `i`, now that the prediction at its end is known.
  Tensor corrected(size_t i, const Tensor& clean) const {
    const auto [scale, b1, b2, b3] = moments(i);
    const Tensor change = clean - last_clean();
    if (slopes_.empty()) return first_order_ - times(scale / 2, change);
    // The weights solve Vandermonde's system at the lags and at 1.
    const double near = lag(i);
    if (slopes_.size() == 1) {
      const double older = (b1 - b2) / (1 - near);
      return first_order_ - times(scale * older, slopes_[0]) - times(scale * (b1 - older), change);
    }
    const double far = lag(i, 2);
    const double older = (b3 - ((far + 1) * b2) + (far * b1)) / ((near - far) * (near - 1));
    const double oldest = (b3 - ((near + 1) * b2) + (near * b1)) / ((far - near) * (far - 1));
    return first_order_ - times(scale * older, slopes_[0]) - times(scale * oldest, slopes_[1]) -
           times(scale * (b1 - older - oldest), change);
  }

  // The corrector reuses these two results of the last step.
  Tensor first_order_;
  std::vector<Tensor> slopes_;
};

/// DPM-Solver++ (Lu et al. 2022) in its multistep form, with the midpoint rule at the second order.
class DpmSolver final : public Multistep {
 public:
  DpmSolver(const Schedule& schedule, int64_t order)
      : Multistep(schedule, order), skipped_steps_(static_cast<size_t>(schedule.skipped_steps)) {}

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    constexpr size_t few_steps = 15;  // With fewer steps, diffusers lowers the order of the penultimate one.
    Tensor clean = latents - sigmas_[index] * velocity;
    if (index + 1 == steps()) return clean;

    Tensor first_order = first_order_step(index, latents, clean);
    const size_t most = skipped_steps_ + steps() < few_steps ? steps() - index : order();
    const std::vector<Tensor> slopes = slopes_to(index, clean, std::min({order(), index + 1, most}) - 1);
    if (slopes.empty()) return first_order;
    const double h = span(index);
    const double phi = std::expm1(-h);
    const double alpha = 1.0 - sigmas_[index + 1];
    if (slopes.size() == 1) return first_order - times(alpha * phi / 2, slopes[0]);
    // The first and second derivatives of the parabola through the three predictions, the second one halved.
    const Tensor second = times(1 / (lag(index) - lag(index, 2)), slopes[0] - slopes[1]);
    const Tensor first = slopes[0] - times(lag(index), second);
    return first_order + times(alpha * ((phi / h) + 1), first) - times(alpha * (((phi + h) / (h * h)) - 0.5), second);
  }

 private:
  size_t skipped_steps_;
};

}  // namespace

std::unique_ptr<Sampler> Sampler::make(const SchedulerConfig& config, const Schedule& schedule,
                                       std::function<Tensor()> fresh_noise) {
  if (config.solver == Solver::euler) return std::make_unique<Euler>(schedule);
  if (config.solver == Solver::lcm) return std::make_unique<Lcm>(schedule, std::move(fresh_noise));
  if (config.solver == Solver::dpm) return std::make_unique<DpmSolver>(schedule, config.order);
  return std::make_unique<UniPc>(schedule, config.order);
}

}  // namespace upslope

#include "upslope/pipelines/sampler.h"

#include <algorithm>
#include <cmath>

#include "upslope/ops/elementwise.h"

namespace upslope {
namespace {

constexpr double margin = 1e-6;  // keeps UniPC's first log signal-to-noise ratio finite

double shifted(double sigma, double shift) { return shift * sigma / (1 + ((shift - 1) * sigma)); }

Tensor times(double factor, const Tensor& x) { return static_cast<float>(factor) * x; }

class Euler final : public Sampler {
 public:
  using Sampler::Sampler;

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    return latents + (sigmas_[index + 1] - sigmas_[index]) * velocity;
  }
};

/// As distilled models are trained: each step predicts the clean sample, and adds new noise to that.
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

/// UniPC (Zhao et al. 2023) on predictions of the clean sample, with B(h) = e^h - 1.
class UniPc final : public Sampler {
 public:
  UniPc(const Schedule& schedule, int64_t order) : Sampler(schedule), second_order_(order == 2) {}

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    Tensor clean = latents - sigmas_[index] * velocity;
    if (index + 2 == sigmas_.size()) return clean;  // where a first-order step to sigma 0 lands

    const Tensor x = index > 0 ? corrected(index - 1, clean) : latents;
    const double phi = std::expm1(-span(index));
    const double alpha = 1.0 - sigmas_[index + 1];
    first_order_ = times(double{sigmas_[index + 1]} / sigmas_[index], x) - times(alpha * phi, clean);
    slope_ = second_order_ && index > 0 ? times(1 / lag(index), last_clean_ - clean) : Tensor();
    last_clean_ = clean;
    return slope_ ? first_order_ - times(alpha * phi / 2, slope_) : first_order_;
  }

 private:
  double log_ratio(size_t i) const { return std::log(1.0 - sigmas_[i]) - std::log(double{sigmas_[i]}); }
  double span(size_t i) const { return log_ratio(i + 1) - log_ratio(i); }
  /// Where the step before `i` began, in units of step i's span.
  double lag(size_t i) const { return -span(i - 1) / span(i); }

  /// Step `i` again, now that the prediction at its end is known.
  Tensor corrected(size_t i, const Tensor& clean) const {
    const double h = -span(i);
    const double phi = std::expm1(h);
    const double scale = (1.0 - sigmas_[i + 1]) * phi;
    const Tensor change = clean - last_clean_;
    if (!slope_) return first_order_ - times(scale / 2, change);
    // The two weights solve [1 1; lag 1] w = b.
    const double phi2 = (phi / h) - 1;
    const double b1 = phi2 / phi;
    const double b2 = 2 * ((phi2 / h) - 0.5) / phi;
    const double older = (b1 - b2) / (1 - lag(i));
    return first_order_ - times(scale * older, slope_) - times(scale * (b1 - older), change);
  }

  bool second_order_;
  // Of the last step:
  Tensor first_order_;
  Tensor slope_;
  Tensor last_clean_;
};

}  // namespace

Schedule Schedule::of(const SamplerConfig& config, int64_t steps) {
  const auto range = static_cast<double>(config.train_timesteps);
  const auto count = static_cast<double>(steps);
  const bool is_unipc = config.solver == Solver::unipc;
  double spacing = 1 / count;
  if (is_unipc) {
    spacing = (1 - (1 / range)) / count;
  } else if (!config.has_even_steps) {
    spacing = (1 - shifted(1 / range, config.shift)) / std::max(count - 1, 1.0);  // diffusers shifts this end twice
  }
  Schedule schedule;
  for (int64_t i = 0; i < steps; ++i) {
    const double sigma =
        shifted(1 - (static_cast<double>(i) * spacing), config.shift) - (is_unipc && i == 0 ? margin : 0);
    schedule.sigmas.push_back(static_cast<float>(sigma));
    schedule.timesteps.push_back(is_unipc ? static_cast<float>(std::trunc(sigma * range))
                                          : schedule.sigmas.back() * static_cast<float>(range));
  }
  schedule.sigmas.push_back(0);
  return schedule;
}

Schedule Schedule::through(const SamplerConfig& config, std::vector<float> timesteps) {
  const double highest = config.solver == Solver::unipc ? 1 - margin : 1;
  std::vector<float> sigmas(timesteps.size() + 1);
  std::ranges::transform(timesteps, sigmas.begin(), [&](double timestep) {
    return static_cast<float>(std::min(timestep / static_cast<double>(config.train_timesteps), highest));
  });
  return {std::move(timesteps), sigmas};
}

std::unique_ptr<Sampler> Sampler::make(const SamplerConfig& config, const Schedule& schedule,
                                       std::function<Tensor()> fresh_noise) {
  if (config.solver == Solver::euler) return std::make_unique<Euler>(schedule);
  if (config.solver == Solver::lcm) return std::make_unique<Lcm>(schedule, std::move(fresh_noise));
  return std::make_unique<UniPc>(schedule, config.order);
}

}  // namespace upslope

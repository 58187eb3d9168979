#include "upslope/pipelines/sampler.h"

#include <cmath>

#include "upslope/ops/elementwise.h"

namespace upslope {
namespace {

double shifted(double sigma, double shift) { return shift * sigma / (1 + ((shift - 1) * sigma)); }

Tensor times(double factor, const Tensor& x) { return static_cast<float>(factor) * x; }

class Euler final : public Sampler {
 public:
  Euler(const SamplerConfig& config, int64_t steps) {
    const auto range = static_cast<double>(config.train_timesteps);
    const double last = shifted(1 / range, config.shift);  // diffusers shifts this end twice
    for (int64_t i = 0; i < steps; ++i) {
      const double share = steps == 1 ? 0 : static_cast<double>(i) / static_cast<double>(steps - 1);
      sigmas_.push_back(static_cast<float>(shifted(1 + (share * (last - 1)), config.shift)));
      timesteps_.push_back(sigmas_.back() * static_cast<float>(range));
    }
    sigmas_.push_back(0);
  }

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    return latents + (sigmas_[index + 1] - sigmas_[index]) * velocity;
  }
};

/// UniPC (Zhao et al. 2023) on predictions of the clean sample, with B(h) = e^h - 1.
class UniPc final : public Sampler {
 public:
  UniPc(const SamplerConfig& config, int64_t steps) : second_order_(config.order == 2) {
    constexpr double margin = 1e-6;  // keeps the first log signal-to-noise ratio finite
    const auto range = static_cast<double>(config.train_timesteps);
    const double spacing = ((1 / range) - 1) / static_cast<double>(steps);
    for (int64_t i = 0; i < steps; ++i) {
      double sigma = shifted((static_cast<double>(i) * spacing) + 1, config.shift);
      if (i == 0) sigma -= margin;
      sigmas_.push_back(static_cast<float>(sigma));
      timesteps_.push_back(static_cast<float>(std::trunc(sigma * range)));
    }
    sigmas_.push_back(0);
  }

  Tensor step(size_t index, const Tensor& latents, const Tensor& velocity) override {
    Tensor clean = latents - sigmas_[index] * velocity;
    if (index + 1 == timesteps_.size()) return clean;  // where a first-order step to sigma 0 lands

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

SamplerConfig SamplerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("UniPCMultistepScheduler")", R"("FlowMatchEulerDiscreteScheduler")"});
  for (const char* key : {"use_dynamic_shifting", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas",
                          "thresholding", "invert_sigmas", "stochastic_sampling"}) {
    config.require_one_of(key, {"false"});
  }
  config.require_one_of("shift_terminal", {"null"});
  const int64_t train_timesteps = config.size("num_train_timesteps", 1000);
  config.require(train_timesteps > 1, "num_train_timesteps", "above 1");
  if (config.text("_class_name", "") == "FlowMatchEulerDiscreteScheduler") {
    return {.solver = Solver::euler, .shift = config.positive("shift", 1), .train_timesteps = train_timesteps};
  }

  config.require(config.text("prediction_type", "") == "flow_prediction", "prediction_type", "flow_prediction");
  config.require(config.flag("use_flow_sigmas", false), "use_flow_sigmas", "true");
  config.require_one_of("solver_order", {"1", "2"});
  config.require_one_of("solver_type", {R"("bh2")"});
  config.require_one_of("solver_p", {"null"});
  config.require_one_of("predict_x0", {"true"});
  config.require_one_of("lower_order_final", {"true"});
  config.require_one_of("disable_corrector", {"[]"});
  config.require_one_of("final_sigmas_type", {R"("zero")"});
  return {.solver = Solver::unipc,
          .shift = config.positive("flow_shift", 1),
          .train_timesteps = train_timesteps,
          .order = config.size("solver_order", 2)};
}

std::unique_ptr<Sampler> Sampler::make(const SamplerConfig& config, int64_t steps) {
  if (config.solver == Solver::euler) return std::make_unique<Euler>(config, steps);
  return std::make_unique<UniPc>(config, steps);
}

}  // namespace upslope

#include "upslope/models/scheduler_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"

namespace upslope {
namespace {

SchedulerConfig::ShiftByTokens read_shift_by_tokens(const Config& config) {
  config.require_one_of("time_shift_type", {R"("exponential")"});
  const int64_t few = config.size("base_image_seq_len", 256);
  const int64_t many = config.size("max_image_seq_len", 4096);
  config.require(many != few, "max_image_seq_len", "other than base_image_seq_len");
  return {{static_cast<double>(few), static_cast<double>(many)},
          {config.number("base_shift", 0.5), config.number("max_shift", 1.15)}};
}

Solver read_multistep_solver(const Config& config) {
  if (config.text("_class_name", "") == "DPMSolverMultistepScheduler") {
    config.require_one_of("algorithm_type", {R"("dpmsolver++")"});
    // In diffusers, DPM-Solver++ and UniPC each replace the other's solver types with their own default.
    config.require_one_of("solver_type", {R"("midpoint")", R"("bh1")", R"("bh2")"});
    config.require_one_of("use_lu_lambdas", {"false"});
    config.require_one_of("variance_type", {"null"});
    return Solver::dpm;
  }
  config.require_one_of("solver_type", {R"("bh2")", R"("midpoint")", R"("heun")"});
  config.require_one_of("solver_p", {"null"});
  config.require_one_of("predict_x0", {"true"});
  config.require_one_of("disable_corrector", {"[]"});
  return Solver::unipc;
}

}  // namespace

SchedulerConfig SchedulerConfig::read(const Config& config) {
  config.require_one_of("_class_name", {R"("UniPCMultistepScheduler")", R"("FlowMatchEulerDiscreteScheduler")",
                                        R"("DPMSolverMultistepScheduler")"});
  for (const char* key :
       {"use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "thresholding", "invert_sigmas"}) {
    config.require_one_of(key, {"false"});
  }
  const int64_t train_timesteps = config.size("num_train_timesteps", 1000);
  config.require(train_timesteps > 1, "num_train_timesteps", "above 1");
  if (config.text("_class_name", "") == "FlowMatchEulerDiscreteScheduler") {
    SchedulerConfig euler{.solver = config.flag("stochastic_sampling", false) ? Solver::lcm : Solver::euler,
                          .shift = config.positive("shift", 1),
                          .train_timesteps = train_timesteps};
    if (config.flag("use_dynamic_shifting", false)) euler.dynamic = read_shift_by_tokens(config);
    if (const double last = config.number("shift_terminal", 0); last != 0) {
      config.require(last > 0 && last < 1, "shift_terminal", "between 0 and 1");
      euler.shift_terminal = last;
    }
    return euler;
  }

  config.require_one_of("shift_terminal", {"null"});
  const std::string flow = fmt::format("Upslope runs {:.80} only on flows", config.text("_class_name", "UniPC"));
  config.require(config.text("prediction_type", "") == "flow_prediction", "prediction_type",
                 "flow_prediction, since " + flow);
  config.require(config.flag("use_flow_sigmas", false), "use_flow_sigmas", "true, since " + flow);
  config.require_one_of("use_dynamic_shifting", {"false"});
  config.require_one_of("solver_order", {"1", "2", "3"});
  config.require_one_of("lower_order_final", {"true"});
  config.require_one_of("final_sigmas_type", {R"("zero")"});
  SchedulerConfig multistep{.solver = read_multistep_solver(config),
                            .shift = config.positive("flow_shift", 1),
                            .train_timesteps = train_timesteps,
                            .order = config.size("solver_order", 2)};
  // This key is ours, not diffusers'. It is for a model whose own script shifts by the resolution.
  if (config.has("flow_shift_above_480p")) multistep.shift_above_480p = config.positive("flow_shift_above_480p", 1);
  return multistep;
}

double SchedulerConfig::shift_for(int64_t tokens, int64_t pixels_in_frame) const {
  if (shift_above_480p && pixels_in_frame > 832 * 480) return *shift_above_480p;
  if (!dynamic) return shift;
  const auto& [at, log_shifts] = *dynamic;
  return std::exp(std::lerp(log_shifts[0], log_shifts[1], (static_cast<double>(tokens) - at[0]) / (at[1] - at[0])));
}

}  // namespace upslope

#pragma once

// The job that measures a model on its real weights, over a few prompts.

#include "console.h"
#include "upslope/engine/job_plan.h"

namespace upslope::cli {

/// The flags that describe such a job, apart from its model and its device.
Flags trial_job_flags();

/// Reads a job that stops at the latents and has no shortcuts. It has built-in prompts unless the flags give some.
JobPlan read_trial_job(const Arguments& arguments, const Model& model, Console& console);

}  // namespace upslope::cli

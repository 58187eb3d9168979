#pragma once

// The flags that name a job's pictures and clips. Each is the name of an input that some family takes.

#include "upslope/engine/job_plan.h"

namespace upslope {

Flags input_flags();

/// Throws an OptionError unless the model takes `count` pictures or clips for this input. The message quotes any
/// `file`.
void require_taken(const std::string& name, size_t count, const Model& model, const std::string& file = "");

/// Reads the input flags' files into the plan, beside any pictures that it already has, and removes the alpha that the
/// model does not take. Throws an OptionError if an input is missing, or is one that the model cannot use.
void read_inputs(const Arguments& arguments, const Model& model, Listener& listener, JobPlan& plan);

/// Throws an OptionError if the plan has a strength and nothing to start from, or an input that only a strength uses.
void require_usable_strength(const JobPlan& plan, const Model& model);

}  // namespace upslope

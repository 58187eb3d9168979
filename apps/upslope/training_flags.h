#pragma once

#include "command.h"
#include "upslope/train/recipe.h"

namespace upslope::cli {

/// `flags`, and then those of a train::Recipe.
std::vector<Flag> with_recipe_flags(std::vector<Flag> flags);
/// `flow_shift` is the model's own.
train::Recipe read_recipe(const Arguments& arguments, double flow_shift);

/// Shared flags, less those that have no meaning for a command.
std::vector<Flag> without_flags(std::vector<Flag> flags, const std::vector<std::string>& names);
std::string needed_folder(const Arguments& arguments, const std::string& flag);

}  // namespace upslope::cli

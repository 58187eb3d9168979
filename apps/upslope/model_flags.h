#pragma once

#include "command.h"
#include "console.h"
#include "upslope/models/model.h"

namespace upslope::cli {

/// `flags`, and then those that say where a model's parts and LoRAs are. `--model` is among the caller's.
std::vector<Flag> with_model_flags(std::vector<Flag> flags);

/// The model that `--model` and those flags name; the bundled one by default.
std::shared_ptr<const Model> read_model(const Arguments& arguments, Console& console);

}  // namespace upslope::cli

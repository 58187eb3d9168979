#pragma once

#include "command.h"
#include "console.h"
#include "ranks.h"
#include "upslope/io/model_files.h"
#include "upslope/train/data/clips.h"

namespace upslope::cli {

/// Opens the dataset that --data names. If that is a raw folder, the first rank encodes what has changed in it first.
/// All ranks call this.
std::unique_ptr<train::Clips> open_training_data(const Arguments& arguments, const ModelRequest& request,
                                                 const Model& model, const Ranks& ranks, Console& console);

}  // namespace upslope::cli

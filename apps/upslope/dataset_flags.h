#pragma once

// The flags that turn a folder of clips into a dataset, which `preprocess` and `train` share.

#include "command.h"
#include "console.h"
#include "upslope/io/model_files.h"
#include "upslope/train/data/preprocess.h"

namespace upslope::cli {

Flags dataset_flags();

/// Reads all but where the dataset goes. Its progress is drawn on the console.
train::Preprocessing read_preprocessing(const Arguments& arguments, const ModelRequest& request, const Model& model,
                                        Console& console);

/// Returns the sizes that clips will get, such as "832x480, 81 frames at 16 fps".
std::string sizes_text(const train::Preprocessing& work);

/// Prints what was done to the files, and the buckets and repeats that they have.
void describe_dataset(const train::Preprocessed& made, Console& console);

std::vector<std::string> skipped_files(const train::Preprocessed& made);

}  // namespace upslope::cli

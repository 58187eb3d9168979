#pragma once

#include "command.h"
#include "upslope/io/model_files.h"
#include "upslope/train/training_config.h"

namespace upslope::cli {

/// With `--seed random`, each rank draws a seed of its own.
train::TrainingConfig read_training_config(const Arguments& arguments, const Model& model);

/// Sets the config's rank, alpha and target modules from `loras`, and returns the file of each of the model's
/// transformers. Throws an InputError unless each has one LoRA, which can be continued.
std::vector<std::filesystem::path> adopt_loras(const Arguments& arguments, std::span<const ModelRequest::Lora> loras,
                                               const Model& model, train::TrainingConfig& config);

std::string needed_folder(const Arguments& arguments, const std::string& flag);

}  // namespace upslope::cli

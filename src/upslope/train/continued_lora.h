#pragma once

#include <filesystem>

#include "upslope/io/weight_source.h"

namespace upslope::train {

/// A LoRA whose factors a run starts from.
struct ContinuedLora {
  std::filesystem::path file;
  /// The transformer with it applied, whose updates tell which layer each factor is for, whatever the file calls it.
  WeightSource* adapted;
};

struct LoraSize {
  int64_t rank;  // the highest of its layers'
  double alpha;
};

/// An InputError names a key that is no plain factor of one of the transformer's layers.
LoraSize size_of_continuable(const std::filesystem::path& lora);

/// An InputError names a key for another part than the transformer, which is all that a run's result holds.
void require_transformer_alone(const std::filesystem::path& lora);

}  // namespace upslope::train

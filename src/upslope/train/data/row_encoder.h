#pragma once

#include "upslope/train/data/latent_statistics.h"
#include "upslope/train/data/samples.h"
#include "upslope/train/data/table.h"

namespace upslope::train {

/// Runs a model's encoders on samples, and gives their rows in the order of schema_of().
class RowEncoder {
 public:
  RowEncoder(const Model& model, Settings settings, const EncodeContext& context);

  /// `next_captions` returns the captions of the following rows, which may then be encoded together with this one.
  std::vector<Cell> row_of(const Sample& sample, const SampleFrames& frames,
                           const std::function<std::vector<std::string>()>& next_captions);

 private:
  Conditioning encode_caption(const std::string& caption, const std::function<std::vector<std::string>()>& others);

  const Model* model_;
  Settings settings_;
  EncodeContext context_;
  LatentStatistics statistics_;
  std::map<std::string, Conditioning> texts_;
};

}  // namespace upslope::train

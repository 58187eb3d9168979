#pragma once

// Made-up inputs, for the commands that time or check a model.

#include "upslope/pipelines/pipeline.h"

namespace upslope::cli {

/// With a random model's tokenizer, this many tokens.
inline std::string sample_prompt(size_t tokens) {
  std::string text;
  while (text.size() < tokens) text += "a red ball moving left in the snow ";
  return text.substr(0, tokens - 1);
}

inline Picture sample_picture() { return {2, 2, {200, 30, 30, 30, 200, 30, 30, 30, 200, 250, 250, 250}}; }

inline Pipeline::Inputs sample_inputs(Pipeline& pipeline, const Model& model, const Settings& settings) {
  const Parked prompt = pipeline.encode(settings.prompt, settings)[0];
  return {prompt, prompt,
          model.image_use() == ImageUse::needed ? pipeline.encode(sample_picture(), settings) : Parked()};
}

}  // namespace upslope::cli

#pragma once

// Reads a tokenizer that is embedded in a file of weights. ComfyUI stores T5's spiece.model as a tensor of bytes, and
// llama.cpp lists the pieces of T5 or Qwen in GGUF's metadata.

#include <filesystem>

#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// Returns false for a folder or an index of shards.
bool has_embedded_tokenizer(const std::filesystem::path& weights);

Tokenizer::Vocabulary read_embedded_tokenizer(const std::filesystem::path& weights);

}  // namespace upslope

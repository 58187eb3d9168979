#pragma once

// T5's tokenizer inside a file of weights: ComfyUI keeps spiece.model as a tensor of bytes, and llama.cpp lists its
// pieces in GGUF's metadata.

#include <filesystem>

#include "upslope/io/text/tokenizer.h"

namespace upslope {

/// False of a folder or an index of shards.
bool has_embedded_tokenizer(const std::filesystem::path& weights);

Tokenizer::Vocabulary read_embedded_tokenizer(const std::filesystem::path& weights);

}  // namespace upslope

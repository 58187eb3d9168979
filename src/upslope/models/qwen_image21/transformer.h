#pragma once

#include "upslope/io/config.h"
#include "upslope/models/mmdit/joint_block.h"
#include "upslope/models/transformer.h"
#include "upslope/nn/blocks.h"

namespace upslope::qwen_image21 {

struct TransformerConfig {
  mmdit::Sizes sizes;
  int64_t layers;
  int64_t channels;
  int64_t text_dim;
  int64_t ffn_dim;
  Shape rotary_widths;

  static TransformerConfig read(const Config& config);
};

// The prefix is text 0, picture 0, text 1 and so on, and ends with a text. These are their keys in the Conditioning. A
// text is the encoder's states [1, tokens, text_dim], and a picture is its latents.
inline std::string text_key(size_t index) { return "text_" + std::to_string(index); }
inline std::string picture_key(size_t index) { return "picture_" + std::to_string(index); }

/// In one of diffusers' batches, this many masked tokens follow a shorter prompt. They move the target's position on.
inline constexpr FamilySetting<int64_t> text_padding{"text_padding"};

std::unique_ptr<TransformerModel> load_transformer(const TransformerConfig& config, const nn::Parameters& parameters,
                                                   nn::BlockOffloader& offloader);

}  // namespace upslope::qwen_image21

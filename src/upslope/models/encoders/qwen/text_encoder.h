#pragma once

#include <optional>
#include <span>
#include <vector>

#include "upslope/io/media/picture.h"
#include "upslope/io/model_files.h"
#include "upslope/models/conditioning.h"
#include "upslope/models/encoders/qwen/config.h"
#include "upslope/options/settings.h"
#include "upslope/parallel/range.h"

namespace upslope::qwen {

/// The fixed text that a pipeline puts around a prompt.
struct PromptTemplate {
  std::string before;
  std::string after;
};

struct EncodeOptions {
  /// Indices into transformers' `hidden_states`: 0 is the embedding, and n the output of layer n, counted from 1. A
  /// negative index counts from the end.
  std::vector<int64_t> hidden_states{-1};
  /// Whether the last layer's state has the final norm, as in transformers. No other state has it.
  bool final_norm = true;
  /// Pad tokens fill each text to this length. They take positions and attend to the text, but are not attended to.
  int64_t padded_length = 0;
  /// This many rows are dropped from the start of the result.
  int64_t dropped = 0;
  /// If this is set, even to no pictures, each text must have one <|image_pad|> for each, which the picture's tokens
  /// replace. Otherwise that is a token like any other.
  std::optional<std::span<const Picture>> pictures{};
};

struct EncodedText {
  Tensor states;                // [1, rows, hidden states * width], with the states side by side
  std::vector<Range> pictures;  // each picture's rows
};

/// Qwen3, Qwen2.5-VL or Qwen3-VL as a text encoder, with its tokenizer and image processor.
class TextEncoder {
 public:
  /// Takes the model's text_encoder, tokenizer and processor.
  TextEncoder(const ModelFiles& files, WeightSource& weights);
  /// `processor` is the image processor's config, and may be empty.
  TextEncoder(Tokenizer tokenizer, const Config& config, Config processor, WeightSource& weights);

  int64_t width() const { return config_.width; }
  int64_t layers() const { return config_.uncut_layers; }
  /// Returns the number of layers that texts pass through for these hidden states. Refuses a state that there is not.
  int64_t layers_for(std::span<const int64_t> hidden_states) const;
  /// Returns the number of layers that pictures pass through first.
  int64_t vision_layers() const { return config_.vision ? config_.vision->layers : 0; }

  /// A special token's text, such as <|im_end|>, becomes that token even inside a prompt, as in transformers.
  Tokens tokenize(std::string_view text) const { return tokenizer_.encode(text); }
  /// Tokenizes a prompt in its template, and cuts the whole to `most` tokens with a warning that names `limit`.
  Tokens tokenize(const PromptTemplate& around, std::string_view prompt, int64_t most, std::string_view limit,
                  Listener& listener) const;
  /// Returns the number of tokens in a job's longest prompt, which may be the negative one.
  int64_t longest_prompt(const Settings& settings) const;

  /// Encodes each text. The states have the context's type, but are fp32 in place of fp16.
  std::vector<EncodedText> operator()(std::span<const Tokens> texts, const EncodeOptions& options,
                                      const EncodeContext& context) const;

 private:
  int64_t layer_of(int64_t hidden_state) const;
  void require_known_tokens(const Tokens& text) const;
  const VisionConfig& vision() const;
  void require_places(const Tokens& text, int64_t pictures) const;
  void require_all_taken(int64_t depth, bool has_pictures) const;

  Tokenizer tokenizer_;
  Config source_;
  EncoderConfig config_;
  Config processor_;
  WeightSource* weights_;
};

}  // namespace upslope::qwen

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "upslope/core/error.h"
#include "upslope/parallel/attention_strategy.h"

namespace upslope {

/// A named range of a transformer's tokens, such as the text, a reference picture, the video or its audio.
struct Segment {
  std::string name;
  int64_t tokens;
  int64_t patch_dim = 0;      // The latent values in each token, or 0 if the segment is not denoised.
  bool is_of_prompt = false;  // The length differs from prompt to prompt.

  /// Returns the segment of a text whose length depends on the prompt.
  static Segment text(int64_t tokens) { return {"text", tokens, 0, true}; }
};

/// A transformer's sequence: its segments, one after another.
struct SequenceLayout {
  std::vector<Segment> segments;
  int64_t grain = 1;  // The sequence is best split at multiples of this.

  Range all() const {
    Range all;
    for (const Segment& segment : segments) all.count += segment.tokens;
    return all;
  }

  /// Returns a rank's tokens, or with `parts` above 1, one part of them. A segment whose length depends on the prompt
  /// stays whole, so that a rank has the same latents for the prompt as for the negative prompt.
  Range share(int rank, int ranks, int part = 0, int parts = 1) const;

  /// Returns a segment's range in the sequence.
  Range of(std::string_view name) const {
    Range place;
    for (const Segment& segment : segments) {
      place = {place.end(), segment.tokens};
      if (segment.name == name) return place;
    }
    throw ArgumentError("the sequence has no segment called {}", name);
  }
};

/// The range of the sequence that one call of a model works on. On a single rank it is the whole sequence.
struct SequenceShard {
  const SequenceLayout* layout;
  Range tokens;
  /// Returns the attention among the tokens of `scope`, which may reach into other shards.
  std::function<AttentionStrategy&(Range scope)> attention_among{};

  /// Returns the shard's tokens of a segment, counted from the segment's first token.
  Range of(std::string_view segment) const { return tokens.within(layout->of(segment)); }
  /// Returns the same tokens as rows of the shard's hidden states.
  Range rows_of(std::string_view segment) const { return layout->of(segment).within(tokens); }

  AttentionStrategy& attention() const { return attention_among(layout->all()); }
  AttentionStrategy& attention_within(std::string_view segment) const { return attention_among(layout->of(segment)); }
};

}  // namespace upslope

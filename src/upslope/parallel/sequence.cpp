#include "upslope/parallel/sequence.h"

namespace upslope {

Range SequenceLayout::share(int rank, int ranks, int part, int parts) const {
  Range fixed;
  for (const Segment& segment : segments) fixed.count += segment.is_of_prompt ? 0 : segment.tokens;
  const auto in_sequence = [&](int64_t boundary) {
    if (boundary == 0) return boundary;
    int64_t place = 0;
    for (const Segment& segment : segments) {
      if (!segment.is_of_prompt && boundary < segment.tokens) return place + boundary;
      place += segment.tokens;
      boundary -= segment.is_of_prompt ? 0 : segment.tokens;
    }
    return place;
  };
  const Range own = fixed.share(rank, ranks, grain).share(part, parts, grain);
  return {in_sequence(own.first), in_sequence(own.end()) - in_sequence(own.first)};
}

}  // namespace upslope

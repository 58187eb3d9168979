#pragma once

// Sequences that lie one after another on an axis of tokens.

#include "upslope/layers/sight.h"
#include "upslope/ops/packed_attention.h"

namespace upslope::layers {

struct PackedSequence {
  int64_t start;   // on this rank
  int64_t room;    // on this rank, with its padding
  int64_t length;  // over all context ranks, without
};

/// cu_seqlens_q and cu_seqlens_q_padded, or the keys' where `side` is not `queries`.
Packing packing_of(const Given& given, KeySide side);

/// The same on the host. Waits for the device.
std::vector<PackedSequence> packed_sequences(const Given& given, KeySide side, int64_t tokens);

/// Each of this rank's `room` tokens' place in its sequence.
std::vector<int32_t> positions_in(int64_t room, const Given& given);

}  // namespace upslope::layers

#include "upslope/layers/packing.h"

#include <numeric>

#include "upslope/parallel/context.h"

namespace upslope::layers {
namespace {

std::vector<int64_t> offsets_on_host(const Tensor& offsets) {
  require(offsets.dtype() == DType::i32 && offsets.rank() == 1 && offsets.count() > 1,
          "cu_seqlens is {} {}, but must be int32 [sequences + 1]", offsets.dtype(), offsets.shape());
  std::vector<int64_t> whole;
  for (const float offset : offsets.to_host()) {
    require(offset < 0x1p24F, "cu_seqlens reaches {}, but the limit is 2^24 tokens", offset);
    whole.push_back(static_cast<int64_t>(offset));
  }
  require(whole[0] == 0, "cu_seqlens begins with {}, but must begin with 0", whole[0]);
  return whole;
}

}  // namespace

Packing packing_of(const Given& given, KeySide side) {
  const Tensor offsets = find_for_keys(given, side, "cu_seqlens_q", "cu_seqlens_kv");
  require(static_cast<bool>(offsets), "cu_seqlens_q or cu_seqlens_kv is absent, but the thd format needs it");
  const Tensor padded = find_for_keys(given, side, "cu_seqlens_q_padded", "cu_seqlens_kv_padded");
  return {offsets, padded ? padded : offsets};
}

std::vector<PackedSequence> packed_sequences(const Given& given, KeySide side, int64_t tokens) {
  const Packing packing = packing_of(given, side);
  const std::vector<int64_t> ends = offsets_on_host(packing.cu_seqlens);
  const std::vector<int64_t> starts = offsets_on_host(packing.padded);
  require(starts.size() == ends.size(), "cu_seqlens has {} entries, but its padded form has {}", ends.size(),
          starts.size());

  const int64_t ranks = given.context_group() ? given.context_group()->size() : 1;
  require(starts.back() <= tokens * ranks, "cu_seqlens ends at {}, but there are {} tokens", starts.back(),
          tokens * ranks);
  std::vector<PackedSequence> sequences;
  for (size_t i = 0; i + 1 < ends.size(); ++i) {
    const int64_t room = starts[i + 1] - starts[i];
    const int64_t length = ends[i + 1] - ends[i];
    require(length >= 0 && length <= room, "cu_seqlens gives sequence {} a length of {} in a room of {}", i, length,
            room);
    require(ranks == 1 || room % (2 * ranks) == 0,
            "sequence {} takes {} tokens, but {} context ranks need a multiple of {}", i, room, ranks, 2 * ranks);
    sequences.push_back({starts[i] / ranks, room / ranks, length});
  }
  return sequences;
}

std::vector<int32_t> positions_in(int64_t room, const Given& given) {
  if (const Communicator* group = given.context_group()) {
    return balanced_positions(room * group->size(), group->rank(), group->size());
  }
  std::vector<int32_t> positions(room);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace upslope::layers

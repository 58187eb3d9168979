#include "upslope/parallel/ulysses.h"

#include <numeric>

#include "upslope/core/copy.h"
#include "upslope/ops/tape.h"

namespace upslope {
namespace {

/// Starts an all-to-all whose backward is the reverse all-to-all.
Pending differentiable_all_to_all(Communicator& group, const Tensor& sent, const std::vector<int64_t>& sent_counts,
                                  const Tensor& arrived, const std::vector<int64_t>& received_counts) {
  if (Tape* tape = Tape::following({sent})) {
    tape->record({&sent, 1}, {&arrived, 1}, 0, [&group, sent_counts, received_counts](BackwardContext& ctx) {
      const Tensor returned(ctx.input(0).spec(), ctx.input(0).device());
      group.all_to_all(contiguous(ctx.gradient()), received_counts, returned, sent_counts).wait();
      ctx.give(0, returned);
    });
  }
  const Tape::Pause pause;
  return group.all_to_all(sent, sent_counts, arrived, received_counts);
}

/// The transfers of one round's share of the heads. Each token has `parts` rows for each head: three for q, k and v, or
/// one for the result.
class Round {
 public:
  Round(Communicator& group, std::span<const int64_t> lengths, const Tensor& q, int64_t index, int64_t rounds)
      : group_(&group), lengths_(lengths), like_(q) {
    for (int rank = 0; rank < group.size(); ++rank) {
      heads_.push_back(Range{0, q.size(2)}.share(rank, group.size()).share(index, rounds));
    }
  }

  void send(const Qkv& qkv) {
    const std::vector<int64_t> sent_counts = for_each_peer(3);
    const Tensor sent = buffer(sent_counts);
    for_each_run(sent, 3, [&](const Range& heads, const Tensor& run) {
      for (int part = 0; part < 3; ++part) copy(heads.of(qkv[part], 2), run.select(2, part));
    });
    const std::vector<int64_t> counts = from_each_peer(3);
    arrived_ = buffer(counts);
    pending_ = differentiable_all_to_all(*group_, sent, sent_counts, arrived_, counts);
  }

  void attend_and_return(const AttendHeads& attend) {
    pending_.wait();
    const int64_t tokens = std::reduce(lengths_.begin(), lengths_.end());
    const Tensor all = arrived_.reshape({1, tokens, 3, own_heads(), like_.size(3)});
    const Tensor results =
        contiguous(attend({all.select(2, 0), all.select(2, 1), all.select(2, 2)}, heads_[group_->rank()]));
    const std::vector<int64_t> counts = for_each_peer(1);
    arrived_ = buffer(counts);
    pending_ = differentiable_all_to_all(*group_, results, from_each_peer(1), arrived_, counts);
  }

  void collect(const Tensor& y) {
    pending_.wait();
    for_each_run(arrived_, 1, [&](const Range& heads, const Tensor& run) { copy(run.select(2, 0), heads.of(y, 2)); });
  }

 private:
  int64_t own_heads() const { return heads_[group_->rank()].count; }

  /// Returns, for each peer, the number of elements that this rank's tokens have in that peer's heads.
  std::vector<int64_t> for_each_peer(int64_t parts) const {
    std::vector<int64_t> counts(heads_.size());
    for (size_t i = 0; i < counts.size(); ++i) counts[i] = like_.size(1) * parts * heads_[i].count * like_.size(3);
    return counts;
  }

  /// Returns, for each peer, the number of elements that its tokens have in this rank's heads.
  std::vector<int64_t> from_each_peer(int64_t parts) const {
    std::vector<int64_t> counts(lengths_.begin(), lengths_.end());
    for (int64_t& count : counts) count *= parts * own_heads() * like_.size(3);
    return counts;
  }

  Tensor buffer(std::span<const int64_t> counts) const {
    return {{{std::reduce(counts.begin(), counts.end())}, like_.dtype()}, like_.device()};
  }

  template <class Visit>
  void for_each_run(const Tensor& runs, int64_t parts, const Visit& visit) const {
    int64_t start = 0;
    for (const Range& heads : heads_) {
      const Shape shape{1, like_.size(1), parts, heads.count, like_.size(3)};
      visit(heads, runs.narrow(0, start, shape.count()).reshape(shape));
      start += shape.count();
    }
  }

  Communicator* group_;
  std::span<const int64_t> lengths_;
  Tensor like_;
  std::vector<Range> heads_;
  Tensor arrived_;
  Pending pending_;
};

}  // namespace

Tensor ulysses_attention(Communicator& group, std::span<const int64_t> lengths, const Qkv& qkv, const Tensor& into,
                         const AttendHeads& attend) {
  const Tensor& q = qkv[0];
  const int64_t count = ulysses_rounds(q.size(2), group.size());
  std::vector<Round> rounds;
  for (int64_t i = 0; i < count; ++i) rounds.emplace_back(group, lengths, q, i, count).send(qkv);
  for (Round& round : rounds) round.attend_and_return(attend);
  Tensor y = into ? into : Tensor(q.spec(), q.device());
  for (Round& round : rounds) round.collect(y);
  return y;
}

}  // namespace upslope

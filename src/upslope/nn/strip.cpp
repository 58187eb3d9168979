#include "upslope/nn/strip.h"

#include "upslope/core/copy.h"

namespace upslope::nn {

Tensor StripJoiner::add(const Tensor& rows, int64_t strip, int64_t strips) {
  if (strips == 1) return rows;
  earlier_.resize(static_cast<size_t>(strips - 1));
  if (strip + 1 < strips) {
    earlier_[strip].push_back({rows.shape(), rows.to_host()});
    return {};
  }
  std::vector<Tensor> parts;
  for (std::deque<Waiting>& frames : earlier_) {
    parts.push_back(cast(Tensor::from_host(frames.front().values, frames.front().shape, rows.device()), rows.dtype()));
    frames.pop_front();
  }
  parts.push_back(rows);
  return concatenate(parts, rows.rank() - 3);
}

}  // namespace upslope::nn

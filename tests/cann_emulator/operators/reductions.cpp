// Reductions over a list of axes. An empty list means all of them.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "cann_emulator/base/call.h"

using namespace cann_emulator;

namespace {

using Row = std::span<const double>;

class Reduction {
 public:
  Reduction(Call& call, const aclTensor* self, const aclIntArray* axes, bool keep) {
    const View x = call.input("self", self, {.types = numbers});
    Shape reduced;
    for (const int64_t axis : call.array("dim", axes)) {
      reduced.push_back(check_axis(x, axis));
      check(std::ranges::count(reduced, reduced.back()) == 1, "dim names axis ", reduced.back(), " twice");
    }
    Shape order;
    Shape last;
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const bool gone = reduced.empty() || std::ranges::count(reduced, axis) > 0;
      (gone ? last : order).push_back(axis);
      if (gone) width_ *= x.shape[axis];
      if (!gone || keep) shape_.push_back(gone ? 1 : x.shape[axis]);
    }
    for (const int64_t axis : last) order.push_back(axis);
    rows_ = x.permuted(order);
    call.reserve(1024);
  }

  aclDataType type() const { return rows_.type; }
  int64_t width() const { return width_; }

  /// The input is converted to `working_type` before it is reduced.
  Work into(Call& call, const aclTensor* out, Types types, aclDataType working_type, double (*reduce)(Row)) const {
    const View y = call.output("out", out, shape_, {.types = types});
    call.cast(rows_, working_type);
    return [y, working_type, reduce, rows = rows_, width = width_] {
      auto values = read<double>(rows);
      round_to(working_type, values);
      std::vector<double> results(y.count());
      for (int64_t i = 0; i < y.count(); ++i) results[i] = reduce(Row(values).subspan(i * width, width));
      write(y, results);
    };
  }

 private:
  View rows_;  // The input with the reduced axes last.
  Shape shape_;
  int64_t width_ = 1;
};

double sum(Row row) { return std::accumulate(row.begin(), row.end(), 0.0); }

double maximum(Row row) {
  double max = -std::numeric_limits<double>::infinity();
  for (const double value : row)
    if (value > max || std::isnan(value)) max = value;
  return max;
}

double log_sum_exp(Row row) {
  const double max = maximum(row);
  if (!std::isfinite(max)) return max;
  double total = 0;
  for (const double value : row) total += std::exp(value - max);
  return max + std::log(total);
}

}  // namespace

aclnnStatus aclnnReduceSumGetWorkspaceSize(const aclTensor* self, const aclIntArray* axes, bool keep, aclDataType type,
                                           aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnReduceSum", size, executor, [&](Call& call) {
    check(size_of(type) > 0 && type != ACL_DOUBLE, "dtype is ", type, ", which is not emulated");
    return Reduction(call, self, axes, keep).into(call, out, only(type), type, sum);
  });
}
CANN_SECOND_PHASE(aclnnReduceSum)

aclnnStatus aclnnAmaxGetWorkspaceSize(const aclTensor* self, const aclIntArray* axes, bool keep, aclTensor* out,
                                      uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnAmax", size, executor, [&](Call& call) {
    const Reduction reduction(call, self, axes, keep);
    check(reduction.width() > 0, "self is empty along a reduced axis");
    return reduction.into(call, out, only(reduction.type()), reduction.type(), maximum);
  });
}
CANN_SECOND_PHASE(aclnnAmax)

aclnnStatus aclnnLogSumExpGetWorkspaceSize(const aclTensor* self, const aclIntArray* axes, bool keep, aclTensor* out,
                                           uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnLogSumExp", size, executor, [&](Call& call) {
    return Reduction(call, self, axes, keep).into(call, out, floats, ACL_FLOAT, log_sum_exp);
  });
}
CANN_SECOND_PHASE(aclnnLogSumExp)

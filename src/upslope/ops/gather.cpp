#include "upslope/ops/gather.h"

#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"

namespace upslope {
namespace op {

static Spec infer(const Gather& /*op*/, const Tensor& table, const Tensor& indices) {
  require_rank("table", table, 2, "rows, width");
  require(indices.dtype() == DType::i32, "indices are {}, but must be int32", indices.dtype());
  Shape shape = indices.shape();
  shape.push_back(table.size(1));
  return {shape, table.dtype()};
}

}  // namespace op

Tensor gather(const Tensor& table, const Tensor& indices) { return dispatch(op::Gather{}, table, indices); }

}  // namespace upslope

#include "upslope/ops/rotate.h"

#include "upslope/core/copy.h"
#include "upslope/core/dispatch.h"
#include "upslope/ops/checks.h"
#include "upslope/ops/elementwise.h"

namespace upslope {
namespace op {

static Spec infer(const Rotate& /*op*/, const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  require_spec("sines", sines, cosines.spec(), x);
  require(2 * cosines.size(2) <= x.size(3), "the tables {} turn more channels than x {} has", cosines.shape(),
          x.shape());
  return x.spec();
}

static Tensor compose(const Rotate& op, const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  const int64_t pairs = cosines.size(2);
  const auto halves = [&](const Tensor& all) {
    const Tensor turned = all.narrow(3, 0, 2 * pairs);
    return (op.interleaved ? turned.unflatten(3, {pairs, 2}).transpose(3, 4) : turned.unflatten(3, {2, pairs}));
  };
  const Tensor wide = halves(cast(x, DType::f32));
  const Tensor a = wide.select(3, 0);
  const Tensor b = wide.select(3, 1);
  const Tensor cosine = cosines.unsqueeze(2);
  const Tensor sine = (op.backwards ? -1 * sines : sines).unsqueeze(2);
  Tensor y(x.spec(), x.device());
  copy(a * cosine - b * sine, halves(y).select(3, 0));
  copy(a * sine + b * cosine, halves(y).select(3, 1));
  if (const int64_t rest = x.size(3) - (2 * pairs); rest > 0)
    copy(x.narrow(3, 2 * pairs, rest), y.narrow(3, 2 * pairs, rest));
  return y;
}

static uint32_t saved(Saves<Rotate> /*op*/) { return 0b110; }

static void backward(const Rotate& op, Flow& flow) {
  if (flow.wants(0))
    flow.give(0, rotate(flow.gradient(), flow.input(1), flow.input(2), {op.interleaved, !op.backwards}));
}

}  // namespace op

Tensor rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines, const op::Rotate& how) {
  require(x && x.rank() == 4 && is_floating(x.dtype()),
          "rotate: x is {} {}, but must be floating [batch, tokens, heads, dim]", x.dtype(), x.shape());
  const auto table = [&](const Tensor& given) {
    const bool is_table = given && given.rank() > 0 && is_floating(given.dtype());
    const Shape wanted{x.size(0), x.size(1), is_table ? given.size(-1) : x.size(3) / 2};
    require(is_table && broadcasts_to(given.shape(), wanted), "rotate: a table is {} {}, but x {} needs floating {}",
            given.dtype(), given.shape(), x.shape(), wanted);
    return cast(given, DType::f32).expand(wanted);
  };
  return dispatch(how, x, table(cosines), table(sines));
}

}  // namespace upslope

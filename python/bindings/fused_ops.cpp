// Norms, the rotary embedding and gated activations, as Liger-Kernel has them. Weights come in any floating type.

#include "module.h"
#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/rotate.h"

namespace upslope::python {
namespace {

/// offset + weight in fp32, or ones where there is no weight.
Tensor norm_gain(const Tensor& x, const Tensor& weight, float offset) {
  if (weight) return offset == 0 ? cast(weight, DType::f32) : cast(weight, DType::f32) + offset;
  Tensor ones({{x.size(-1)}, DType::f32}, x.device());
  fill(ones, 1);
  return ones;
}

/// Each row of the scale and the shift serves a run of the rows of x.
Tensor modulated_rms_norm(const Tensors& in, float epsilon, float offset) {
  const Tensor& x = in.at(0);
  const Tensor& scale = in.at(2);
  const Tensor& shift = in.at(3);
  const int64_t width = x.size(-1);
  require(scale.count() > 0 && scale.size(-1) == width && x.count() % scale.count() == 0,
          "rms_modulate: scale is {}, but x {} needs rows of {} whose number divides its own", scale.shape(), x.shape(),
          width);
  require(!shift || shift.count() == scale.count(), "rms_modulate: shift is {}, but scale is {}", shift.shape(),
          scale.shape());
  require(!in[1] || in[1].shape() == Shape{width}, "rms_modulate: weight is {}, but x {} needs [{}]", in[1].shape(),
          x.shape(), width);
  const Shape runs{scale.count() / width, 1, width};
  Tensor gain = cast(scale, DType::f32).reshape(runs) + 1;
  if (in[1]) gain = gain * norm_gain(x, in[1], offset);
  const Tensor added = shift ? cast(shift, DType::f32).reshape(runs) : zeros({runs, DType::f32}, x.device());
  return rms_modulate(x.reshape(runs.with(1, x.count() / scale.count())), gain, added, epsilon).reshape(x.shape());
}

/// x is [batch, channels, ...].
Tensor channels_first_group_norm(const Tensors& in, int64_t groups, float epsilon) {
  const Tensor& x = in.at(0);
  require(x.rank() >= 3, "group_norm: x is {}, but must be [batch, channels, ...]", x.shape());
  const Tensor y = group_norm(x.flatten(2, -1).transpose(1, 2), cast(in.at(1), DType::f32), cast(in.at(2), DType::f32),
                              groups, epsilon, Activation::none);
  return contiguous(y.transpose(1, 2)).reshape(x.shape());
}

/// q and k are [batch, heads, tokens, dim], and the tables [batch or 1, tokens, pairs or more].
Tensors rotate_heads_first(const Tensors& in, int64_t pairs) {
  const Tensor cosines = cast(in.at(2).narrow(-1, 0, pairs), DType::f32);
  const Tensor sines = cast(in.at(3).narrow(-1, 0, pairs), DType::f32);
  const auto turned = [&](const Tensor& x) {
    require(x.rank() == 4, "rotate: q or k is {}, but must be [batch, heads, tokens, dim]", x.shape());
    return rotate(x.transpose(1, 2), cosines, sines, {.interleaved = false, .backwards = false}).transpose(1, 2);
  };
  return {turned(in[0]), turned(in[1])};
}

void add_fused_ops(nb::module_& module) {
  module.def("plain_rms_norm", [](float epsilon, float offset) {
    return Function{"rms_norm", [=](const Tensors& in) {
                      return Tensors{rms_norm(in.at(0), norm_gain(in[0], in.at(1), offset), epsilon)};
                    }};
  });
  module.def("add_rms_norm", [](float epsilon, float offset) {
    return Function{"add_rms_norm", [=](const Tensors& in) {
                      const auto [y, sum] =
                          add_rms_norm(in.at(0), in.at(1), norm_gain(in[0], in.at(2), offset), epsilon);
                      return Tensors{y, sum};
                    }};
  });
  module.def("modulated_rms_norm", [](float epsilon, float offset) {
    return Function{"rms_modulate",
                    [=](const Tensors& in) { return Tensors{modulated_rms_norm(in, epsilon, offset)}; }};
  });
  module.def("plain_layer_norm", [](float epsilon) {
    return Function{
        "layer_norm", [=](const Tensors& in) {
          return Tensors{layer_norm(in.at(0), cast(in.at(1), DType::f32), cast(in.at(2), DType::f32), epsilon)};
        }};
  });
  module.def("group_norm", [](int64_t groups, float epsilon) {
    return Function{"group_norm",
                    [=](const Tensors& in) { return Tensors{channels_first_group_norm(in, groups, epsilon)}; }};
  });
  module.def("rotate_heads_first", [](int64_t pairs) {
    return Function{"rotate", [=](const Tensors& in) { return rotate_heads_first(in, pairs); }};
  });
  for (const auto& [name, curve] : {std::pair("swiglu", op::Curve::silu), std::pair("geglu", op::Curve::gelu_tanh)}) {
    module.def(name, [label = name, how = op::Activate{curve}] {
      return Function{label, [=](const Tensors& in) { return Tensors{activate(in.at(0), in.at(1), how)}; }};
    });
  }
}

const Bindings fused_op_bindings(add_fused_ops);

}  // namespace
}  // namespace upslope::python

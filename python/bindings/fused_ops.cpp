// Norms, the rotary embedding and gated activations, as Liger-Kernel has them. Weights come in any floating type.

#include "module.h"
#include "upslope/core/copy.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/masked_attention.h"
#include "upslope/ops/mlp.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/rotate.h"
#include "upslope/torch_modules/liger.h"

namespace upslope::python {
namespace {

void bind_fused_ops(nb::module_& module) {
  module.def(
      "plain_rms_norm",
      [](float epsilon, float offset) {
        return Function{"rms_norm", [=](const Tensors& in) {
                          return Tensors{rms_norm(in.at(0), layers::norm_gain(in[0], in.at(1), offset), epsilon)};
                        }};
      },
      "epsilon"_a, "offset"_a);
  module.def(
      "add_rms_norm",
      [](float epsilon, float offset) {
        return Function{"add_rms_norm", [=](const Tensors& in) {
                          const auto [y, sum] =
                              add_rms_norm(in.at(0), in.at(1), layers::norm_gain(in[0], in.at(2), offset), epsilon);
                          return Tensors{y, sum};
                        }};
      },
      "epsilon"_a, "offset"_a);
  module.def(
      "modulated_rms_norm",
      [](float epsilon, float offset) {
        return Function{
            "rms_modulate", [=](const Tensors& in) {
              return Tensors{layers::modulated_rms_norm(in.at(0), in.at(1), in.at(2), in.at(3), epsilon, offset)};
            }};
      },
      "epsilon"_a, "offset"_a);
  module.def(
      "plain_layer_norm",
      [](float epsilon) {
        return Function{
            "layer_norm", [=](const Tensors& in) {
              return Tensors{layer_norm(in.at(0), cast(in.at(1), DType::f32), cast(in.at(2), DType::f32), epsilon)};
            }};
      },
      "epsilon"_a);
  module.def(
      "group_norm",
      [](int64_t groups, float epsilon) {
        return Function{
            "group_norm", [=](const Tensors& in) {
              return Tensors{layers::channels_first_group_norm(in.at(0), in.at(1), in.at(2), groups, epsilon)};
            }};
      },
      "groups"_a, "epsilon"_a);
  module.def("rotate", [] {
    return Function{
        "rotate", [](const Tensors& in) {
          const auto widened = [](const Tensor& x) { return is_floating(x.dtype()) ? cast(x, DType::f32) : x; };
          const std::array tables{widened(in.at(2)), widened(in.at(3))};  // q and k share one cast.
          return Tensors{rotate_halves(in.at(0), tables[0], tables[1]), rotate_halves(in.at(1), tables[0], tables[1])};
        }};
  });
  module.def(
      "rotate_pairs",
      [](bool interleaved) {
        return Function{
            "rotate", [=](const Tensors& in) {
              return Tensors{rotate(in.at(0), in.at(1), in.at(2), {.interleaved = interleaved, .backwards = false})};
            }};
      },
      "interleaved"_a);
  for (const auto& [name, curve] : {std::pair("swiglu", op::Curve::silu), std::pair("geglu", op::Curve::gelu_tanh)}) {
    module.def(name, [label = name, how = op::Activate{curve}] {
      return Function{label, [=](const Tensors& in) { return Tensors{activate(in.at(0), in.at(1), how)}; }};
    });
  }
  module.def(
      "gated_mlp",
      [](bool is_gelu) {
        return Function{"gated_mlp", [curve = is_gelu ? op::Curve::gelu_tanh : op::Curve::silu](const Tensors& in) {
                          return Tensors{gated_mlp(in.at(0), in.at(1), in.at(2), in.at(3), curve)};
                        }};
      },
      "is_gelu"_a);
  module.def(
      "causal_attention",
      [](float scale) {
        return Function{"causal_attention", [how = op::MaskedAttention{scale, {.after = 0}}](const Tensors& in) {
                          return Tensors{masked_attention(in.at(0), in.at(1), in.at(2), {}, how)[0]};
                        }};
      },
      "scale"_a);
}

const Bindings fused_op_bindings(bind_fused_ops);

}  // namespace
}  // namespace upslope::python

#include "module.h"
#include "upslope/ops/divergences.h"
#include "upslope/ops/linear_cross_entropy.h"

namespace upslope::python {
namespace {

void bind_losses(nb::module_& module) {
  module.def(
      "cross_entropy",
      [](float smoothing, float softcap) {
        return Function{"cross_entropy", [=](const Tensors& in) {
                          const auto [losses, lse] = cross_entropy(in.at(0), in.at(1), {in.at(2), smoothing, softcap});
                          return Tensors{losses, lse};
                        }};
      },
      "smoothing"_a, "softcap"_a);
  // x, weight, bias, targets, class weights, lse factor -> losses, lse, best classes, total
  module.def(
      "linear_cross_entropy",
      [](float smoothing, float softcap, bool gives_total, bool predicts, int64_t chunk_rows, bool keeps_logits) {
        return Function{"linear_cross_entropy", [=](const Tensors& in) {
                          const LinearCrossEntropyOptions options{
                              {in.at(4), smoothing, softcap}, predicts, chunk_rows, keeps_logits};
                          const LinearLosses all =
                              gives_total ? linear_cross_entropy_total(in[0], in[1], in[2], in[3], in.at(5), options)
                                          : linear_cross_entropy(in[0], in[1], in[2], in[3], options);
                          return Tensors{all.losses, all.lse, all.best_classes, all.total};
                        }};
      },
      "smoothing"_a, "softcap"_a, "gives_total"_a, "predicts"_a, "chunk_rows"_a, "keeps_logits"_a);
  module.def(
      "kl_divergence",
      [](bool target_is_log, float epsilon, bool sums_rows) {
        return Function{"kl_divergence", [=](const Tensors& in) {
                          return Tensors{kl_divergence(in.at(0), in.at(1), {target_is_log, epsilon, sums_rows})};
                        }};
      },
      "target_is_log"_a, "epsilon"_a, "sums_rows"_a);
  module.def(
      "js_divergence",
      [](float beta) {
        return Function{"js_divergence",
                        [=](const Tensors& in) { return Tensors{js_divergence(in.at(0), in.at(1), beta)}; }};
      },
      "beta"_a);
}

const Bindings loss_bindings(bind_losses);

}  // namespace
}  // namespace upslope::python

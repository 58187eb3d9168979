#pragma once

// Each file here adds one subject to the private module upslope._core, which the package's Python files wrap:
//
//   void bind_norms(nb::module_& module) {
//     module.def("rms_norm", [](float epsilon) {
//       return Function{"rms_norm", [=](const Tensors& in) { return Tensors{rms_norm(in.at(0), in.at(1), epsilon)}; }};
//     }, "epsilon"_a);
//   }
//   const Bindings norm_bindings(bind_norms);
//
// upslope.torch._function.function gives such a Function gradients, and a form for torch.compile.
//
// InputError and ArgumentError reach Python as ValueError, OutOfMemory as MemoryError, Interrupted as
// KeyboardInterrupt, and the rest as RuntimeError.

#include <nanobind/nanobind.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "upslope/core/tensor.h"

namespace upslope::python {

namespace nb = nanobind;
using namespace nb::literals;

/// A static one adds to the module as that is imported. Their order is not fixed.
class Bindings {
 public:
  using Add = void (*)(nb::module_&);

  explicit Bindings(Add add) noexcept : add_(add), next_(std::exchange(last(), this)) {}
  static void add_all(nb::module_& module);

 private:
  static const Bindings*& last() noexcept;

  Add add_;
  const Bindings* next_;
};

/// None is an absent tensor, both ways.
using Tensors = std::vector<Tensor>;

/// Ops on tensors, which it does not write to. The body runs without the GIL, and under a tape if gradients are wanted.
/// It is kept until the backward has run. Calling it from Python gives a tuple, with no gradients.
struct Function {
  std::string name;  // for errors
  std::function<Tensors(const Tensors&)> body;
};

}  // namespace upslope::python

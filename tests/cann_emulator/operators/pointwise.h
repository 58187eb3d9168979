#pragma once

#include "cann_emulator/base/call.h"

namespace cann_emulator {

/// The card computes in the inputs' promoted `type` and converts afterwards, so a wider output gains no precision.
template <class T, class Function, class... Views>
void apply_to_elements(const View& out, aclDataType type, const Function& function, const Views&... inputs) {
  std::vector<T> values(out.count());
  const auto fill = [&](const auto&... operands) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<T>(function(operands[i]...));
  };
  fill(read<T>(inputs.expanded(out.shape))...);
  if (type != out.type) round_to(type, values);
  write(out, values);
}

template <class Function, class... Views>
Work pointwise(const View& out, aclDataType type, Function function, const Views&... inputs) {
  return [=] {
    if (is_integer(type)) {
      apply_to_elements<double>(out, type, function, inputs...);
    } else {
      apply_to_elements<float>(out, type, function, inputs...);
    }
  };
}

}  // namespace cann_emulator

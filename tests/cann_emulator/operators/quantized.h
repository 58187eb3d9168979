#pragma once

// Products of 8-bit matrices, with a scale for each token and each column. Their other forms are not emulated.

#include "cann_emulator/base/arithmetic.h"

namespace cann_emulator {

/// Quantises each row so that its largest value is the type's, and writes the codes and the rows' scales.
void write_quantized(std::vector<float> values, const View& codes, const View& scales);

struct QuantizedProduct {
  const aclTensor* x1;
  const aclTensor* x2;
  const aclTensor* row_scales;
  const aclTensor* column_scales;
  const aclTensor* bias;
  const aclTensor* out;
  bool has_unemulated;  // offsets, groups, or a scale for the result
  bool transposes_x1 = false;
  bool transposes_x2 = false;
  bool is_fractal = false;
  Types types = only(ACL_INT8);
  float (*activation)(float) = nullptr;

  Work describe(Call& call) const;
};

}  // namespace cann_emulator

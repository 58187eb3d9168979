#pragma once

// Turns a stored matrix [out, in] into the weight of an 8-bit product.

#include "upslope/nn/parameters.h"
#include "upslope/ops/quantized.h"

namespace upslope::nn {

/// Chooses how a layer's factors are rotated, if at all. `usual_rotation` is that of the file's other layers.
Quantization quantization_for(const Weight& weight, DType type, int64_t usual_rotation);

/// Returns the file's own codes and scales if they have this form and no LoRA changes them, and otherwise new ones.
Quantized load_quantized(const Weight& weight, Quantization form, const Parameters& parameters);

}  // namespace upslope::nn

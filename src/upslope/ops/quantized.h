#pragma once

// 8-bit GEMMs, with per-token scales for activations and per-channel scales for weights.

#include "upslope/core/device.h"
#include "upslope/ops/linear.h"

namespace upslope {

/// Represents values * scales.
struct Quantized {
  Tensor values{};  // i8 or fp8 [..., n]
  Tensor scales{};  // fp32 [..., 1]

  Quantized reshape(const Shape& shape) const { return {values.reshape(shape), scales.reshape(shape.with(-1, 1))}; }
};

/// Whether the device has fast GEMMs of `type`, i8 or fp8, for a model of the placement's dtype. If not, the functions
/// below throw, since they have no fallback.
bool can_quantize(Placement placement, DType type);

/// Whether a layer of these widths can be quantised: both must be multiples of 16.
bool fits_quantized(int64_t in, int64_t out);

/// Quantises each row, of activations or of a weight [out, in], mapping its amax to the type's largest value.
Quantized quantize(const Tensor& x, Quantization to);

/// Quantises a matrix whose rows lie close to codes of that same form, as a file's do once a LoRA is merged into them.
/// quantize() would round a weak LoRA away, by finding those codes again. This gives each row a somewhat larger scale.
Quantized quantize_to_new_levels(const Tensor& matrix, Quantization to);

/// These fuse quantisation into layer_norm, norm_modulate and rms_modulate.
Quantized layer_norm_quantized(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon,
                               Quantization to);
Quantized norm_modulate_quantized(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon,
                                  Quantization to);
Quantized rms_modulate_quantized(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon,
                                 Quantization to);

/// x [..., in], weight [out, in], and a floating bias [out] that may be absent.
Tensor linear(const Quantized& x, const Quantized& weight, const Tensor& bias, const Epilogue& epilogue, DType output);

// fp8 has the same relative precision over 14 binades, so a scale that is a few hundred times too large does no harm. A
// kernel that never sees a whole row can therefore write fp8, using scales from a bound known in advance.

/// Returns what bounding_scales needs of an fp8 layer: its largest row norm and its largest bias.
Tensor output_bound_of(const Quantized& weight, const Tensor& bias);

/// Returns scales large enough for any output of that layer for x, activated or not: |w x + b| <= |w| |x| + |b|.
Tensor bounding_scales(const Quantized& x, const Tensor& reach);

/// Returns the output in fp8 with the scales of `place`, written to its values if they are given.
Quantized linear_in_fp8(const Quantized& x, const Quantized& weight, const Tensor& bias, Activation activation,
                        const Quantized& place);

/// The output tensor and minimum scales for an fp8 result that shares its rows with a later one. Both are optional.
struct Fp8Place {
  Tensor values{};
  Tensor least_scales{};
};

Quantized quantize_to_fp8(const Tensor& x, const Fp8Place& place);

}  // namespace upslope

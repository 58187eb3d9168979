#pragma once

// Products of 8-bit factors, with a scale for each token and for each row of a weight.

#include "upslope/core/device.h"
#include "upslope/ops/linear.h"

namespace upslope {

/// Stands for values * scales.
struct Quantized {
  Tensor values{};  // i8 or fp8 [..., n]
  Tensor scales{};  // fp32 [..., 1]

  Quantized reshape(const Shape& shape) const { return {values.reshape(shape), scales.reshape(shape.with(-1, 1))}; }
};

/// Whether the device has fast products of `type`, i8 or fp8, for a model of the placement's type. The functions below
/// have no slow form, and throw where it has not.
bool can_quantize(Placement placement, DType type);

/// Whether a layer of these widths can be quantised: both must be multiples of 16.
bool fits_quantized(int64_t in, int64_t out);

/// Scales each row, of activations or of a weight [out, in], so that its largest magnitude is the type's.
Quantized quantize(const Tensor& x, DType type);

/// These quantise what the norms of the same names give, in the same pass.
Quantized layer_norm_quantized(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon, DType type);
Quantized norm_modulate_quantized(const Tensor& x, const Tensor& scale, const Tensor& shift, float epsilon, DType type);

/// x [..., in], weight [out, in], and a floating bias [out] that may be absent.
Tensor linear(const Quantized& x, const Quantized& weight, const Tensor& bias, const Epilogue& epilogue, DType output);

// fp8 rounds to the same share of a value over 14 octaves, so a scale that is some hundred times too large does no
// harm. A kernel that never sees a whole row can therefore write it, with scales from a bound that is known beforehand.

/// What bounding_scales needs of an fp8 layer: its longest row and its largest bias.
Tensor reach_of(const Quantized& weight, const Tensor& bias);

/// Scales that hold every result of such a layer for x, activated or not: |w x + b| <= |w| |x| + |b|.
Tensor bounding_scales(const Quantized& x, const Tensor& reach);

/// In fp8, with the scales of `place`, and in its values unless they are absent.
Quantized linear_in_fp8(const Quantized& x, const Quantized& weight, const Tensor& bias, Activation activation,
                        const Quantized& place);

/// For a result in fp8 that shares its rows with one that is yet to come. Either may be absent.
struct Fp8Place {
  Tensor values{};
  Tensor least_scales{};
};

Quantized quantize_to_fp8(const Tensor& x, const Fp8Place& place);

}  // namespace upslope

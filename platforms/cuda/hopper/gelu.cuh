#pragma once

// GELU's tanh form for a product's epilogue, on the card's own tanh, which is within 2^-11.

namespace upslope::cuda::hopper {

__device__ inline float tanh_in_gelu(float x) {
  float y = x * (0.79788456F + (0.035677408F * x * x));
  asm("tanh.approx.f32 %0, %0;" : "+f"(y));
  return y;
}

__device__ inline float fast_gelu_tanh(float x) { return fmaf(x / 2, tanh_in_gelu(x), x / 2); }

__device__ inline float gelu_slope(float x) {
  const float tanh = tanh_in_gelu(x);
  return fmaf(x * (1 - (tanh * tanh)), 0.39894228F + (0.053516112F * x * x), fmaf(tanh, 0.5F, 0.5F));
}

}  // namespace upslope::cuda::hopper

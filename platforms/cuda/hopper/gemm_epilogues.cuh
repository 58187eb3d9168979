#pragma once

// What a GEMM does with its rounded products. An epilogue writes two vectors of one token at a time. It fetches its own
// inputs for them while a step is issued, and brings them into L2 some turns before.

#include "cuda/hopper/gelu.cuh"
#include "cuda/hopper/gemm_mainloop.cuh"
#include "cuda/norm_and_rotate.cuh"
#include "cuda/strided_rows.cuh"
#include "upslope/core/training_attributes.h"

namespace upslope::cuda::hopper::gemm {

using Bf16 = __nv_bfloat16;
using Products = Vec8Of<Bf16>[2];

constexpr int head_dim = 128;

/// A Gemm as the kernel reads it. A member that it has no use for is null.
struct Layer {
  Factors factors;
  const float* x_scales;
  const float* weight_scales;
  Elements bias;
  const float* gates;
  StridedRows<const Bf16> others[2];
  const float* norm_weights[2];
  const float* rotation;
  const float* y_scales;
  StridedRows<Bf16> y;  // If y is in fp8, its strides still count elements.
  StridedRows<Bf16> extras[2];
  float* x_sums;  // These are partial sums, as [tiles across * warpgroup_warps, tiles down * block_tokens].
  float epsilon;
  bool has_gelu;
  int tokens;
  int outputs;
};

/// Where a thread's first vector of a tile lies.
struct Place {
  int sample;
  int token;
  int output;
  int tile_output;  // Branches depend on this, which the compiler knows to be the same in all threads.
};

/// One of a thread's rows, counted from its first. The second vector is half a tile further on, but a GLU's two are of
/// the same outputs.
struct Row {
  int index;
  bool is_inside[2];
};

/// A thread's vectors of one tensor, which may be absent.
template <class T>
class Vectors {
 public:
  Vectors() = default;
  __device__ Vectors(T* first, int64_t stride, bool is_present = true)
      : first_(first), stride_(static_cast<int>(stride)), is_present_(is_present) {}
  __device__ Vectors(const StridedRows<T>& rows, const Place& place)
      : Vectors(rows.at(place.sample, place.token) + place.output, rows.strides[1], rows.data != nullptr) {}

  __device__ explicit operator bool() const { return is_present_; }
  __device__ T* at(const Row& row, int half = 0) const {
    return first_ + (int64_t{row.index} * stride_) + (half * half_width);
  }

  __device__ void prefetch(const Row& row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row.is_inside[half]) cuda::prefetch(at(row, half));
    }
  }

  __device__ void fetch(const Row& row, Products& values) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) values[half] = fetch_vec8(at(row, half), is_present_ && row.is_inside[half]);
  }

  __device__ void store(const Row& row, int half, const Vec8Of<Bf16>& values) const {
    store_if(row.is_inside[half], at(row, half), device_bit_cast<uint4>(values));
  }

  /// Stores value(i) for each of the vector's elements.
  template <class Value>
  __device__ void store_each(const Row& row, int half, Value value) const {
    Vec8 values;
#pragma unroll
    for (int i = 0; i < vec8_size; ++i) values.at[i] = value(i);
    store(row, half, narrowed<Bf16>(values));
  }

 private:
  T* first_;
  int stride_;
  bool is_present_;
};

using Input = Vectors<const Bf16>;
using Output = Vectors<Bf16>;

struct Plain {
  static constexpr bool is_gated = false;
  using Fetched = Products;
  Output y;
  Output before_gelu;
  Input residual;
  bool has_gelu;

  __device__ static Plain of(const Layer& layer, const Place& place) {
    return {{layer.y, place}, {layer.extras[0], place}, {layer.others[0], place}, layer.has_gelu};
  }

  __device__ void prefetch(const Row& row) const {
    if (residual) residual.prefetch(row);
  }

  __device__ void fetch(const Row& row, Fetched& residuals) const { residual.fetch(row, residuals); }

  __device__ void write(const Row& row, const Products& products, const Fetched& residuals) const {
    if (residual) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Vec8 x = widened(products[half]);
        const Vec8 added = widened(residuals[half]);
        y.store_each(row, half, [&](int i) { return x.at[i] + added.at[i]; });
      }
      return;
    }
    if (const Output plain = has_gelu ? before_gelu : y) {
      plain.store(row, 0, products[0]);
      plain.store(row, 1, products[1]);
    }
    if (!has_gelu) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vec8 x = widened(products[half]);
      y.store_each(row, half, [&](int i) { return fast_gelu_tanh(x.at[i]); });
    }
  }
};

/// Rounding to bf16 first would often miss the nearest fp8 value. So the products come in fp16, divided by y's scale.
struct ToFp8 {
  static constexpr bool is_gated = false;
  using Fetched = float;
  Vectors<uint8_t> y;
  Vectors<const float> scales;
  bool has_gelu;

  __device__ static ToFp8 of(const Layer& layer, const Place& place) {
    const int64_t offset = layer.y.offset(place.sample, place.token, 0) + place.output;
    return {{reinterpret_cast<uint8_t*>(layer.y.data) + offset, layer.y.strides[1]},
            {layer.y_scales + (int64_t{place.sample} * layer.tokens) + place.token, 1},
            layer.has_gelu};
  }

  __device__ void prefetch(const Row& /*row*/) const {}
  __device__ void fetch(const Row& row, float& scale) const { scale = row.is_inside[0] ? *scales.at(row) : 1; }

  __device__ void write(const Row& row, const Products& products, float scale) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec8 x = widened(device_bit_cast<Vec8Of<__half>>(products[half]));
      if (has_gelu) {
        for (float& value : x.at) value = fmaf(value / 2, tanh_in_gelu(value * scale), value / 2);
      }
      const auto pair = [&](int i) { return to_fp8_pair(x.at[i], x.at[i + 1]); };
      store_if(row.is_inside[half], y.at(row, half),
               device_bit_cast<uint2>(ushort4{pair(0), pair(2), pair(4), pair(6)}));
    }
  }
};

/// Sixteen neighbouring threads hold a token's two heads.
struct Rotary {
  static constexpr bool is_gated = false;
  static_assert(head_dim == half_width);
  struct Fetched {
    Vec8 turns;
    Vec8 weights;  // These are the first head's.
  };
  Output y;
  Vectors<const float> rotation;
  const float* norm_weights[2];
  int rotated_heads;  // Any others are values.
  float epsilon;

  __device__ static Rotary of(const Layer& layer, const Place& place) {
    const auto weights_of = [&](int output) {
      return 3 * output < layer.outputs ? layer.norm_weights[0] : layer.norm_weights[1];
    };
    return {{layer.y, place},
            {layer.rotation + (int64_t{place.token} * head_dim) + channel(), head_dim},
            {weights_of(place.tile_output), weights_of(place.tile_output + head_dim)},
            ((layer.outputs / 3 * 2) - place.tile_output) / head_dim,
            layer.epsilon};
  }

  __device__ static uint32_t channel() { return threadIdx.x * vec8_size % head_dim; }

  __device__ void prefetch(const Row& /*row*/) const {}
  __device__ void fetch(const Row& row, Fetched& fetched) const {
    fetched = {fetch_vec8(rotation.at(row), rotated_heads > 0 && row.is_inside[0]),
               load_vec8(norm_weights[0] + channel())};
  }

  __device__ void write(const Row& row, const Products& products, const Fetched& fetched) const {
    if (rotated_heads < 2) y.store(row, 1, products[1]);
    if (rotated_heads < 1) {
      y.store(row, 0, products[0]);
      return;
    }
    Vec8 own = fetched.weights;
    float squares[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (const float x : widened(products[half]).at) squares[half] = fmaf(x, x, squares[half]);
    }
    group_sum_each(squares, head_dim / vec8_size);
    const Row rotated{row.index, {row.is_inside[0], row.is_inside[1] && rotated_heads >= 2}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && norm_weights[1] != norm_weights[0]) own = load_vec8(norm_weights[1] + channel());
      const float inverse = rsqrtf((squares[half] / head_dim) + epsilon);
      y.store(rotated, half, narrowed<Bf16>(norm_and_rotate(widened(products[half]), inverse, own, fetched.turns)));
    }
  }
};

template <op::Curve C>
__device__ float value_at(float a) {
  return C == op::Curve::silu ? silu(a) : fast_gelu_tanh(a);
}

template <op::Curve C>
__device__ float slope_at(float a) {
  if constexpr (C != op::Curve::silu) return gelu_slope(a);
  const float share = gated(1, a);
  return share * fmaf(a, 1 - share, 1);
}

template <op::Curve C>
struct Glu {
  static constexpr bool is_gated = true;
  struct Fetched {};
  Output y;
  Output saved[2];

  __device__ static Glu of(const Layer& layer, const Place& place) {
    return {{layer.y, place}, {{layer.extras[0], place}, {layer.extras[1], place}}};
  }

  __device__ void prefetch(const Row& /*row*/) const {}
  __device__ void fetch(const Row& /*row*/, Fetched& /*none*/) const {}

  __device__ void write(const Row& row, const Products& products, Fetched /*none*/) const {
    if (saved[0]) {
      saved[0].store(row, 0, products[0]);
      saved[1].store(row, 0, products[1]);
    }
    const Vec8 a = widened(products[0]);
    const Vec8 b = widened(products[1]);
    y.store_each(row, 0, [&](int i) { return value_at<C>(a.at[i]) * b.at[i]; });
  }
};

/// Stores the gradients of a and of b, given that of h = curve(a) * b.
template <op::Curve C>
__device__ void store_glu_gradients(const Output (&to)[2], const Row& row, int half, const Vec8& dh, const Vec8& a,
                                    const Vec8& b) {
  to[0].store_each(row, half, [&](int i) { return dh.at[i] * slope_at<C>(a.at[i]) * b.at[i]; });
  to[1].store_each(row, half, [&](int i) { return dh.at[i] * value_at<C>(a.at[i]); });
}

struct SwiGluGradient {
  static constexpr bool is_gated = true;
  using Fetched = Vec8Of<Bf16>;
  Input input;
  Output gradients[2];

  __device__ static SwiGluGradient of(const Layer& layer, const Place& place) {
    return {{layer.others[0], place}, {{layer.y, place}, {layer.extras[0], place}}};
  }

  __device__ void prefetch(const Row& row) const { input.prefetch(row); }
  __device__ void fetch(const Row& row, Fetched& fetched) const {
    fetched = fetch_vec8(input.at(row), row.is_inside[0]);
  }

  __device__ void write(const Row& row, const Products& products, const Fetched& fetched) const {
    store_glu_gradients<op::Curve::silu>(gradients, row, 0, widened(fetched), widened(products[0]),
                                         widened(products[1]));
  }
};

template <op::Curve C, bool HasUp>
struct ActivationGradient {
  static constexpr bool is_gated = false;
  using Fetched = Products[2];
  Input inputs[2];
  Output gradients[2];
  Output activated;

  __device__ static ActivationGradient of(const Layer& layer, const Place& place) {
    return {{{layer.others[0], place}, {layer.others[1], place}},
            {{layer.y, place}, {layer.extras[0], place}},
            {layer.extras[1], place}};
  }

  __device__ void prefetch(const Row& row) const {
    inputs[0].prefetch(row);
    if constexpr (HasUp) inputs[1].prefetch(row);
  }

  __device__ void fetch(const Row& row, Fetched& fetched) const {
    inputs[0].fetch(row, fetched[0]);
    if constexpr (HasUp) inputs[1].fetch(row, fetched[1]);
  }

  __device__ void write(const Row& row, const Products& products, const Fetched& fetched) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vec8 dh = widened(products[half]);
      const Vec8 a = widened(fetched[0][half]);
      if constexpr (HasUp) {
        const Vec8 b = widened(fetched[1][half]);
        store_glu_gradients<C>(gradients, row, half, dh, a, b);
        activated.store_each(row, half, [&](int i) { return value_at<C>(a.at[i]) * b.at[i]; });
      } else {
        gradients[0].store_each(row, half, [&](int i) { return dh.at[i] * slope_at<C>(a.at[i]); });
      }
    }
  }
};

/// A gradient has no bias and no gate, and needs the registers that allowing for them would take.
template <class Epilogue>
constexpr bool takes_bias = true;
template <op::Curve C, bool HasUp>
constexpr bool takes_bias<ActivationGradient<C, HasUp>> = false;

}  // namespace upslope::cuda::hopper::gemm

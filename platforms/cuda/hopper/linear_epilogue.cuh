#pragma once

// What a linear layer's kernel does with a tile's sums: dequantisation, the bias, and one of several fused ops.

#include "cuda/hopper/gelu.cuh"
#include "cuda/hopper/linear_mainloop.cuh"
#include "cuda/quantized.cuh"
#include "cuda/runtime.h"
#include "cuda/strided_rows.cuh"

namespace upslope::cuda::hopper::linear_mainloop {

enum class Fusion : uint8_t {
  plain,   // There may be a GELU, or a gated residual.
  to_fp8,  // There may be a GELU.
  swiglu,  // The first half of a tile is of the gate, and the second half of the same rows of the up projection.
  rotary,  // The outputs are q, k and v, and the first two get a QK norm and RoPE.
};

constexpr int head_dim = 128;

/// A member that the layer has no use for is null.
struct Layer {
  Factors factors;
  const float* x_scales;
  const float* weight_scales;
  Elements bias;
  const float* gates;
  StridedRows<const __nv_bfloat16> residual;
  const float* norm_weights[2];
  const float* rotation;
  const float* y_scales;
  StridedRows<uint8_t> y;  // Its strides count elements.
  float epsilon;
  bool has_gelu;
  int tokens;
  int outputs;
};

/// What the epilogue needs of a tile's columns.
struct alignas(vector_bytes) Columns {
  float scales[tile_outputs];
  float biases[tile_outputs];
  float factors[tile_outputs];  // These are the gates, or the QK norm's weights.
};

/// A thread's part of a tile's epilogue. The constructor issues all loads, whose latency the mainloop hides.
template <DType Type, Fusion Kind>
class Epilogue {
 public:
  __device__ Epilogue(const Layer& layer, const Job& job)
      : layer_(layer), job_(job), quads_((layer.outputs - job.output) / quad_outputs) {
#pragma unroll
    for (int half = 0; half < 2; ++half) own_columns_[half] = load_column(half);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = min(job.first_token() + (8 * row), layer.tokens - 1);
      if constexpr (is_scaled) token_scales_[row] = layer.x_scales[(int64_t{job.sample} * layer.tokens) + token];
      if constexpr (Kind == Fusion::to_fp8)
        y_scales_[row] = layer.y_scales[(int64_t{job.sample} * layer.tokens) + token];
      load_others(row, token);
    }
  }

  __device__ void share(Columns& columns, int warpgroup) {
    if constexpr (Kind == Fusion::rotary) narrow_rotation();
    sync_warpgroup(1 + warpgroup);  // Wait for the previous job's readers.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      columns.scales[(half * half_outputs) + thread()] = own_columns_[half].x;
      columns.biases[(half * half_outputs) + thread()] = own_columns_[half].y;
      columns.factors[(half * half_outputs) + thread()] = own_columns_[half].z;
    }
    sync_warpgroup(1 + warpgroup);
  }

  __device__ void write(uint32_t (&sums)[128], const Columns& columns) const {
    if constexpr (Kind == Fusion::swiglu) {
      write_swiglu(sums, columns);
    } else if constexpr (Kind == Fusion::rotary) {
      write_head<0>(sums, columns);
      write_head<half_quads>(sums, columns);
    } else if (has_residual()) {
      write_each(sums, columns, [](float x, float gate, float added) { return fmaf(x, gate, added); });
    } else if (layer_.has_gelu) {
      write_each(sums, columns, [](float x, float /*gate*/, float /*added*/) { return fast_gelu_tanh(x); });
    } else {
      write_each(sums, columns, [](float x, float /*gate*/, float /*added*/) { return x; });
    }
  }

 private:
  static constexpr bool is_scaled = Type != DType::bf16;
  static constexpr int half_outputs = tile_outputs / 2;
  static constexpr int half_quads = tile_quads / 2;
  static_assert(half_outputs == warpgroup_threads && half_outputs == head_dim);

  __device__ static int thread() { return static_cast<int>(threadIdx.x % warpgroup_threads); }
  __device__ static int column_in(int quad) { return (quad * quad_outputs) + Job::first_column(); }
  __device__ bool has_residual() const { return Kind == Fusion::plain && layer_.residual.data != nullptr; }
  __device__ bool is_rotated(int output) const { return 3 * output < 2 * layer_.outputs; }

  /// Loads the scale, the bias and the factor of this thread's column in one half of the tile.
  __device__ float3 load_column(int half) const {
    const int output = Kind == Fusion::swiglu
                           ? min(job_.output + thread(), layer_.outputs - 1) + (half * layer_.outputs)
                           : min(job_.output + (half * half_outputs) + thread(), layer_.outputs - 1);
    float3 column{1, 0, 1};
    if constexpr (is_scaled) column.x = layer_.weight_scales[output];
    if (layer_.bias.data != nullptr) column.y = layer_.bias.load(output);
    if constexpr (Kind == Fusion::rotary) {
      column.z = (3 * output < layer_.outputs ? layer_.norm_weights[0] : layer_.norm_weights[1])[thread()];
    } else if (layer_.gates != nullptr) {
      column.z = layer_.gates[(job_.sample * layer_.outputs) + output];
    }
    return column;
  }

  /// Loads a row's residual, or its rotation, which both heads of a tile share.
  __device__ void load_others(int row, int token) {
    if (has_residual()) {
      const __nv_bfloat16* from = layer_.residual.at(job_.sample, token) + job_.output;
#pragma unroll
      for (int quad = 0; quad < tile_quads; ++quad)
        others_[row][quad] = *reinterpret_cast<const uint4*>(from + column_in(min(quad, quads_ - 1)));
    } else if (Kind == Fusion::rotary && is_rotated(job_.output)) {
      const float* from = layer_.rotation + (int64_t{token} * head_dim);
#pragma unroll
      for (int i = 0; i < tile_quads; ++i)
        others_[row][i] = reinterpret_cast<const uint4*>(from + column_in(i / 2))[i % 2];
    }
  }

  /// The norm needs the registers that this frees. fp16 keeps three more bits of a cosine than the result has.
  __device__ void narrow_rotation() {
    const auto pair = [](uint32_t cosine, uint32_t sine) {
      return device_bit_cast<uint32_t>(__floats2half2_rn(__uint_as_float(cosine), __uint_as_float(sine)));
    };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < tile_quads; ++i) {
        turns_[row][2 * i] = pair(others_[row][i].x, others_[row][i].y);
        turns_[row][(2 * i) + 1] = pair(others_[row][i].z, others_[row][i].w);
      }
      fence_operand(turns_[row]);
    }
  }

  /// Returns a vector of the layer's products, with their bias.
  __device__ Vec8 product(const uint32_t (&sums)[128], const Columns& columns, int quad, int row) const {
    const Vec8 scales = load_vec8(columns.scales + column_in(quad));
    const Vec8 biases = load_vec8(columns.biases + column_in(quad));
    Vec8 y;
#pragma unroll
    for (int i = 0; i < vec8_size; ++i) {
      const uint32_t bits = sums[place_of(quad, row, i)];
      y.at[i] = Type == DType::i8 ? static_cast<float>(static_cast<int32_t>(bits)) : __uint_as_float(bits);
      if constexpr (Kind == Fusion::swiglu) {
        if constexpr (is_scaled) y.at[i] *= token_scales_[row] * scales.at[i];
      } else {
        y.at[i] = is_scaled ? fmaf(y.at[i] * token_scales_[row], scales.at[i], biases.at[i]) : y.at[i] + biases.at[i];
      }
    }
    return y;
  }

  /// Stores a quad's vector for each of the thread's two rows.
  __device__ void store(const Vec8 (&y)[2], int quad) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = job_.first_token() + (8 * row);
      const bool is_inside = token < layer_.tokens && quad < quads_;
      const int64_t at = layer_.y.at(job_.sample, token) - layer_.y.data + job_.output + column_in(quad);
      if constexpr (Kind == Fusion::to_fp8) {
        const float inverse = inverse_of(y_scales_[row]);
        const auto pair = [&](int i) { return to_fp8_pair(y[row].at[i] * inverse, y[row].at[i + 1] * inverse); };
        store_if(is_inside, layer_.y.data + at, device_bit_cast<uint2>(ushort4{pair(0), pair(2), pair(4), pair(6)}));
      } else {
        store_if(is_inside, reinterpret_cast<__nv_bfloat16*>(layer_.y.data) + at,
                 device_bit_cast<uint4>(narrowed<__nv_bfloat16>(y[row])));
      }
    }
  }

  /// Stores change(x, gate, residual). With no branch inside it, the steps of this loop overlap.
  template <class Change>
  __device__ void write_each(const uint32_t (&sums)[128], const Columns& columns, Change change) const {
#pragma unroll
    for (int quad = 0; quad < tile_quads; ++quad) {
      const Vec8 gates = load_vec8(columns.factors + column_in(quad));
      Vec8 y[2] = {product(sums, columns, quad, 0), product(sums, columns, quad, 1)};
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 residual = others_[row][quad];
        const Vec8 added = load_vec8(reinterpret_cast<const __nv_bfloat16*>(&residual));
#pragma unroll
        for (int i = 0; i < vec8_size; ++i) y[row].at[i] = change(y[row].at[i], gates.at[i], added.at[i]);
      }
      store(y, quad);
    }
  }

  __device__ void write_swiglu(const uint32_t (&sums)[128], const Columns& columns) const {
#pragma unroll
    for (int quad = 0; quad < half_quads; ++quad) {
      Vec8 y[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Vec8 gate = product(sums, columns, quad, row);
        y[row] = product(sums, columns, half_quads + quad, row);
#pragma unroll
        for (int i = 0; i < vec8_size; ++i) y[row].at[i] *= fast_silu(gate.at[i]);
      }
      store(y, quad);
    }
  }

  /// Four neighbouring threads hold a row of a head.
  template <int FirstQuad>
  __device__ void write_head(uint32_t (&sums)[128], const Columns& columns) const {
    const bool is_value = !is_rotated(job_.output + (FirstQuad * quad_outputs));
    float inverses[2] = {};
#pragma unroll
    for (int quad = FirstQuad; quad < FirstQuad + half_quads; ++quad) {
      if (quad >= quads_) return;  // This also keeps later quads' loads from moving up, which would spill registers.
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Vec8 y = product(sums, columns, quad, row);
#pragma unroll
        for (int i = 0; i < vec8_size; ++i) {
          inverses[row] = fmaf(y.at[i], y.at[i], inverses[row]);
          sums[place_of(quad, row, i)] = __float_as_uint(y.at[i]);
        }
      }
    }
    for (float& inverse : inverses) inverse = rsqrtf((group_sum(inverse, 4) / head_dim) + layer_.epsilon);
#pragma unroll
    for (int quad = FirstQuad; quad < FirstQuad + half_quads; ++quad) {
      const Vec8 weights = load_vec8(columns.factors + column_in(quad));
      Vec8 y[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
#pragma unroll
        for (int i = 0; i < vec8_size; ++i) y[row].at[i] = __uint_as_float(sums[place_of(quad, row, i)]);
        if (!is_value) rotate(y[row], inverses[row], weights, &turns_[row][4 * (quad - FirstQuad)]);
      }
      store(y, quad);
    }
  }

  /// `turns` holds the cosine and the sine for each of the vector's four pairs.
  __device__ static void rotate(Vec8& x, float inverse, const Vec8& weights, const uint32_t* turns) {
#pragma unroll
    for (int i = 0; i < vec8_size; i += 2) {
      const auto [cosine, sine] = __half22float2(device_bit_cast<__half2>(turns[i / 2]));
      const float a = x.at[i] * inverse * weights.at[i];
      const float b = x.at[i + 1] * inverse * weights.at[i + 1];
      x.at[i] = (a * cosine) - (b * sine);
      x.at[i + 1] = (a * sine) + (b * cosine);
    }
  }

  const Layer& layer_;
  Job job_;
  int quads_;
  float3 own_columns_[2];
  float token_scales_[2] = {};
  float y_scales_[2] = {};
  uint4 others_[2][tile_quads] = {};
  uint32_t turns_[2][2 * tile_quads] = {};
};

}  // namespace upslope::cuda::hopper::linear_mainloop

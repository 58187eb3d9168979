// Quantisation kernels, and 8-bit GEMMs through cuBLASLt, whose 32-bit outputs a separate epilogue kernel scales.

#include <cuda_fp8.h>

#include <cmath>
#include <numbers>

#include "cuda/cublas.h"
#include "cuda/kernels.h"
#include "cuda/quantized.cuh"
#include "cuda/rows.cuh"

namespace upslope::cuda {
namespace {

/// A layer norm or an RMS norm, unless its scales are null.
struct Norm {
  Vectors scales;
  Vectors shifts;
  float scale_offset;
  float epsilon;
  bool centres;
};

/// ConvRot's rotation, unless the group is 0. A group lies in one warp, whose neighbouring threads hold its vectors.
struct Rotation {
  static constexpr int largest_group = warp_threads * vec8_size;

  int group = 0;
  float gain = 1;  // The rotation is what apply() gives, times this.

  static Rotation in_groups_of(int64_t size) {
    return {static_cast<int>(size), size == 0 ? 1 : 1 / std::sqrt(static_cast<float>(size))};
  }

  /// Each radix-4 stage is y[k] = (x[k] + x[k ^ 1]) + (x[k ^ 2] - x[k ^ 3]), which takes two exchanges.
  __device__ void apply(Vec8& x) const {
    const auto butterfly = [](float& low, float& high, float other) {
      const float sum = low + high;
      low = sum + other;
      high = sum - other;
    };
#pragma unroll
    for (int i = 0; i < vec8_size; i += 4) {
      const float first = x.at[i] - x.at[i + 1];
      butterfly(x.at[i], x.at[i + 1], x.at[i + 2] - x.at[i + 3]);
      butterfly(x.at[i + 2], x.at[i + 3], first);
    }
    if (group < 16) return;
    // At a stride of 4, a thread has two of the four values, and its neighbour has the others.
#pragma unroll
    for (int i = 0; i < 4; ++i)
      butterfly(x.at[i], x.at[i + 4], __shfl_xor_sync(full_warp_mask, x.at[i] - x.at[i + 4], 1));
#pragma unroll
    for (int lanes = 2; lanes < warp_threads; lanes *= 4) {
      if (lanes * vec8_size >= group) return;
#pragma unroll
      for (float& value : x.at) {
        const float next = __shfl_xor_sync(full_warp_mask, value, lanes);
        value = (value + next) + __shfl_xor_sync(full_warp_mask, value - next, 2 * lanes);
      }
    }
  }
};

template <class T, DType Type>
__global__ void __launch_bounds__(most_threads)
    quantize_kernel(Rows<T> rows, Norm norm, Rotation rotation, const float* least, uint2* values, float* scales) {
  Row<T> row(rows);
  const int64_t index = row.index();
  if (norm.scales.data != nullptr)
    row.layer_norm(norm.scales, norm.scale_offset, norm.shifts, norm.epsilon, norm.centres);
  if (Type == DType::i8 && rotation.group > 0) row.for_each_in_warps([&](Vec8& x) { rotation.apply(x); });
  float peak = least != nullptr && index < rows.count ? least[index] * op::largest_of(Type) : 0;
  row.for_each([&](int /*column*/, const Vec8& x) {
    for (const float value : x.at) peak = abs_max(peak, value);
  });
  const Quantizer<Type> quantizer(peak, rows.group);
  if (index < rows.count && (threadIdx.x & (rows.group - 1)) == 0) scales[index] = quantizer.scale() * rotation.gain;
  row.for_each(
      [&](int column, const Vec8& x) { values[((index * rows.width) + column) / vec8_size] = quantizer.words(x); });
}

bool quantize_rows(const Tensor& x, const Norm& norm, int64_t rotation, const Tensor& least, const Tensor& values,
                   const Tensor& scales) {
  if (rotation > Rotation::largest_group) return false;
  const RowLaunch launch(has_aligned_rows(x) ? x : packed(x, x.dtype()), values, rotation);
  if (!launch.is_possible()) return false;
  with_type(x.dtype(), [&]<class T>(T /*type*/) {
    const auto kernel = values.dtype() == DType::i8 ? quantize_kernel<T, DType::i8> : quantize_kernel<T, DType::fp8>;
    kernel<<<launch.blocks(), launch.threads(), 0, stream_of(x)>>>(
        launch.rows<T>(), norm, Rotation::in_groups_of(rotation), least.data<float>(), values.data<uint2>(),
        scales.data<float>());
  });
  return true;
}

bool quantize(const op::Quantize& /*op*/, const Tensor& x, const Tensor& values, const Tensor& scales) {
  return quantize_rows(x, {}, 0, {}, values, scales);
}

bool rotate_quantize(const op::RotateQuantize& op, const Tensor& x, const Tensor& values, const Tensor& scales) {
  return quantize_rows(x, {}, op.group, {}, values, scales);
}

bool quantize_above(const op::QuantizeAbove& /*op*/, const Tensor& x, const Tensor& least, const Tensor& values,
                    const Tensor& scales) {
  return quantize_rows(x, {}, 0, contiguous(least), values, scales);
}

bool norm_quantize(const op::NormQuantize& op, const Tensor& x, const Tensor& scale, const Tensor& shift,
                   const Tensor& values, const Tensor& scales) {
  if (!has_aligned_rows(scale) || !has_aligned_rows(shift)) return false;
  const auto vectors = [&](const Tensor& all) { return Vectors{all.data<float>(), all.stride(0), x.size(1)}; };
  return quantize_rows(x, {vectors(scale), vectors(shift), op.scale_offset, op.epsilon, op.centres}, op.rotation, {},
                       values, scales);
}

/// Returns the sum of squares of four e4m3 numbers, divided by 2^16. Each, shifted by one bit, is the high byte of an
/// fp16 number that is 256 times smaller.
__device__ float small_squares(uint32_t word) {
  const float2 odd = __half22float2(device_bit_cast<__half2>((word >> 1) & 0x3f803f80U));
  const float2 even = __half22float2(device_bit_cast<__half2>((word << 7) & 0x3f803f80U));
  return (odd.x * odd.x) + (odd.y * odd.y) + (even.x * even.x) + (even.y * even.y);
}

/// Each warp computes one row's L2 norm.
__global__ void lengths_kernel(const uint4* x, int64_t rows, int vectors, const float* scales, const float* line,
                               float* lengths) {
  const int64_t row = ((int64_t{blockIdx.x} * block_threads) + threadIdx.x) / warp_threads;
  if (row >= rows) return;
  float sum = 0;
#pragma unroll 3
  for (auto i = static_cast<int>(threadIdx.x % warp_threads); i < vectors; i += warp_threads) {
    const uint4 words = x[(row * vectors) + i];
    sum += small_squares(words.x) + small_squares(words.y) + small_squares(words.z) + small_squares(words.w);
  }
  const float length = 256 * sqrtf(group_sum(sum, warp_threads)) * scales[row];
  if (threadIdx.x % warp_threads == 0) lengths[row] = line != nullptr ? fmaf(length, line[0], line[1]) : length;
}

void row_lengths(const op::RowLengths& /*op*/, const Tensor& x, const Tensor& scales, const Tensor& line,
                 const Tensor& lengths) {
  const Tensor rows = packed(x, x.dtype());
  const Tensor row_scales = contiguous(scales);
  const Tensor terms = contiguous(line);
  lengths_kernel<<<divide_up(lengths.count() * warp_threads, block_threads), block_threads, 0, stream_of(x)>>>(
      rows.data<uint4>(), lengths.count(), static_cast<int>(x.size(-1) / vector_bytes), row_scales.data<float>(),
      terms.data<float>(), lengths.data<float>());
}

/// Every tensor is contiguous.
struct EpilogueParams {
  bool is_integer;
  const float* row_scales;
  const float* column_scales;
  Elements bias;
  Activation activation;
  const float* gates;
  Elements residual;
  const float* y_scales;  // This is set only if y is fp8.
  Elements y;
  int64_t tokens;
  int width;
};

/// Each block handles one row of a chunk that starts at `first_row`.
__global__ void epilogue_kernel(const int32_t* sums, int64_t first_row, EpilogueParams then) {
  const int64_t row = first_row + blockIdx.x;
  const int64_t sample = row / then.tokens;
  for (auto column = static_cast<int>(threadIdx.x); column < then.width; column += block_threads) {
    const int32_t sum = sums[(int64_t{blockIdx.x} * then.width) + column];
    float value = (then.is_integer ? static_cast<float>(sum) : __int_as_float(sum)) * then.row_scales[row] *
                  then.column_scales[column];
    if (then.bias.data != nullptr) value += then.bias.load(column);
    if (then.activation == Activation::silu) value = silu(value);
    if (then.activation == Activation::gelu_tanh) value = gelu_tanh(value);
    if (then.activation == Activation::gelu) value *= erfcf(-value / std::numbers::sqrt2_v<float>) / 2;
    if (then.gates != nullptr) value *= then.gates[(sample * then.width) + column];
    if (then.residual.data != nullptr) value += then.residual.load((row * then.width) + column);
    if (then.y_scales == nullptr) {
      then.y.store((row * then.width) + column, value);
    } else {
      static_cast<__nv_fp8_e4m3*>(then.y.data)[(row * then.width) + column] =
          __nv_fp8_e4m3(value * inverse_of(then.y_scales[row]));
    }
  }
}

bool quantized_linear(const op::QuantizedLinear& op, const Tensor& x, const Tensor& x_scales, const Tensor& weight,
                      const Tensor& weight_scales, const Tensor& bias, const Tensor& gate, const Tensor& residual,
                      const Tensor& y_scales, const Tensor& y) {
  constexpr int64_t most_sums = int64_t{1} << 24;
  const Tensor rows = as_rows(packed(x, x.dtype())).unsqueeze(0);
  const Tensor columns = packed(weight, x.dtype()).unsqueeze(0).transpose(1, 2);
  const Tensor row_scales = contiguous(x_scales);
  const Tensor column_scales = contiguous(weight_scales);
  const Tensor offsets = contiguous(bias);
  const Tensor gates = contiguous(gate);
  const Tensor added = contiguous(residual);
  const Tensor result_scales = contiguous(y_scales);
  const EpilogueParams then{.is_integer = x.dtype() == DType::i8,
                            .row_scales = row_scales.data<float>(),
                            .column_scales = column_scales.data<float>(),
                            .bias = Elements(offsets),
                            .activation = op.activation,
                            .gates = gates.data<float>(),
                            .residual = Elements(added),
                            .y_scales = result_scales.data<float>(),
                            .y = Elements(y),
                            .tokens = y.size(1),
                            .width = static_cast<int>(y.size(2))};
  const int64_t band = round_up(divide_up(most_sums, then.width), 256);
  for (int64_t first = 0; first < rows.size(1); first += band) {
    const int64_t count = std::min(band, rows.size(1) - first);
    const Tensor sums({{1, count, then.width}, then.is_integer ? DType::i32 : DType::f32}, y.device());
    if (!matrix_product(rows.narrow(1, first, count), columns, sums)) return false;
    epilogue_kernel<<<count, block_threads, 0, stream_of(y)>>>(sums.data<int32_t>(), first, then);
  }
  return true;
}

}  // namespace

void add_quantized_kernels(KernelTable& table, bool has_fp8) {
  using Question = op::OffersQuantized;
  table.add(has_fp8 ? +[](const Question& /*question*/) { return true; }
                    : +[](const Question& question) { return question.type == DType::i8; });
  table.add(quantize);
  table.add(rotate_quantize);
  table.add(quantize_above);
  table.add(norm_quantize);
  table.add(row_lengths);
  table.add(quantized_linear);
}

}  // namespace upslope::cuda

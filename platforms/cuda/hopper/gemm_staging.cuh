#pragma once

// How a warp's 16 x 256 sums reach their epilogue.
//
// All SMs finish a tile at the same moment, and their stores would then keep the tensor cores waiting for some of
// the time. So a warp only scales its sums and rounds them, and runs the epilogue during the next tile's mainloop.
// Eight rows wait in shared memory, which has no room for more, and eight in registers.

#include "cuda/hopper/gemm_epilogues.cuh"
#include "cuda/quantized.cuh"

namespace upslope::cuda::hopper::gemm {

constexpr int warp_rows = 16;
constexpr int staged_rows = warp_rows / 2;
constexpr uint32_t staged_row_bytes = tile_width * sizeof(Bf16);
constexpr uint32_t warp_staging_bytes = staged_rows * staged_row_bytes;
constexpr uint32_t staging_bytes = 2 * warpgroup_warps * warp_staging_bytes;

/// A thread's bf16 pairs of one row: pair j is of columns 8 j + column_of(0) and the next.
using RowPairs = uint32_t[tile_width / 8];

/// Applies the scales, the bias and the gate. The columns' terms lie in the warp's staging memory while that is free.
/// Reading them there is slow, so a lone bf16 bias waits in the registers that the lower rows will take.
template <DType Type, class Epilogue>
class Scaling {
 public:
  __device__ void load(const Layer& layer, const Job& job, uint32_t staging, RowPairs& lower) {
    has_terms_ = is_quantized || (takes_bias<Epilogue> && (layer.bias.data != nullptr || layer.gates != nullptr));
    if (!has_terms_) return;
    is_in_registers_ =
        !is_quantized && !Epilogue::is_gated && layer.gates == nullptr && layer.bias.dtype == DType::bf16;
    if (is_in_registers_) {
      const auto* const pairs = static_cast<const uint32_t*>(layer.bias.data) + ((job.output + column_of(0)) / 2);
#pragma unroll
      for (int j = 0; j < tile_width / 8; ++j) {
        if (8 * j < layer.outputs - job.output) lower[j] = pairs[4 * j];
      }
      return;
    }
    const int column = lane() * vec8_size;
    const int output = min(job.output + (Epilogue::is_gated ? column % half_width : column), layer.outputs - vec8_size);
    Vec8 scales{{1, 1, 1, 1, 1, 1, 1, 1}};
    Vec8 gates = scales;
    Vec8 biases{};
    if constexpr (is_quantized) {
      scales =
          load_vec8(layer.weight_scales + output + (Epilogue::is_gated && column >= half_width ? layer.outputs : 0));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int token = min(job.token + (warp_in_block() * warp_rows) + row_in_warp(row), layer.tokens - 1);
        token_scales_[row] = layer.x_scales[(int64_t{job.sample} * layer.tokens) + token];
        if constexpr (is_for_fp8)
          y_inverses_[row] = inverse_of(layer.y_scales[(int64_t{job.sample} * layer.tokens) + token]);
      }
    }
    if (layer.gates != nullptr) gates = load_vec8(layer.gates + (job.sample * layer.outputs) + output);
    if (layer.bias.data != nullptr) biases = layer.bias.load_vec8(output);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < vec8_size; i += 2) {
      shared_at<float4>(staging + (((lane() * vec8_size) + i) * sizeof(float2))) = {
          scales.at[i] * gates.at[i], scales.at[i + 1] * gates.at[i + 1], biases.at[i] * gates.at[i],
          biases.at[i + 1] * gates.at[i + 1]};
    }
    __syncwarp();
  }

  __device__ void round(const Sums& sums, uint32_t staging, RowPairs& upper, RowPairs& lower) const {
    const auto round_each = [&](auto pair_of) {
#pragma unroll
      for (int j = 0; j < tile_width / 8; ++j) {
        upper[j] = pair_of(j, 0);
        lower[j] = pair_of(j, 1);
      }
    };
    if (!is_quantized && !has_terms_) {
      round_each([&](int j, int row) { return to_pair(sum_at(sums, j, row, 0), sum_at(sums, j, row, 1)); });
      return;
    }
    if (is_in_registers_) {
      round_each([&](int j, int row) {
        return to_pair(sum_at(sums, j, row, 0) + low_of(lower[j]), sum_at(sums, j, row, 1) + high_of(lower[j]));
      });
      return;
    }
    round_each([&](int j, int row) {
      const float4 terms = shared_at<float4>(staging + (column_of(4 * j) * sizeof(float2)));
      const float low = fmaf(sum_at(sums, j, row, 0), terms.x, terms.z);
      const float high = fmaf(sum_at(sums, j, row, 1), terms.y, terms.w);
      return is_for_fp8 ? to_fp16_pair(low * y_inverses_[row], high * y_inverses_[row]) : to_pair(low, high);
    });
  }

 private:
  static constexpr bool is_quantized = Type != DType::bf16;
  static constexpr bool is_for_fp8 = std::is_same_v<Epilogue, ToFp8>;

  __device__ float sum_at(const Sums& sums, int j, int row, int second) const {
    const uint32_t bits = sums[(4 * j) + (2 * row) + second];
    const float sum = Type == DType::i8 ? static_cast<float>(static_cast<int32_t>(bits)) : __uint_as_float(bits);
    return is_quantized ? sum * token_scales_[row] : sum;
  }

  bool has_terms_ = false;
  bool is_in_registers_ = false;
  float token_scales_[2] = {};
  float y_inverses_[2] = {};
};

/// A warp's rounded tile, whose epilogue is run in turns. In a turn, each half of the warp writes a row.
template <class Epilogue>
class PendingTile {
 public:
  using Fetched = typename Epilogue::Fetched;
  static constexpr int turns = warp_rows / 2;

  __device__ PendingTile()
      : staging_(
            __shfl_sync(full_warp_mask, shared_start() + Tiles::bytes + (warp_in_block() * warp_staging_bytes), 0)) {}

  __device__ bool is_written() const { return row_ == warp_rows; }
  /// This memory and these registers are free once the tile is written.
  __device__ uint32_t staging() const { return staging_; }
  __device__ RowPairs& registers() { return lower_; }

  /// Says where the next tile goes. The one before must be written.
  __device__ void expect(const Layer& layer, const Job& job) {
    const int column = lane() % row_lanes * vec8_size;
    const Place place{job.sample, job.token + (warp_in_block() * warp_rows) + (lane() / row_lanes), job.output + column,
                      job.output};
    epilogue_ = Epilogue::of(layer, place);
    const auto rows_at = [&](int further) {
      const bool is_inside = place.output + further < layer.outputs;
      return is_inside ? min(layer.tokens - place.token, warp_rows) : 0;
    };
    ends_[0] = rows_at(0);
    ends_[1] = Epilogue::is_gated ? 0 : rows_at(half_width);
  }

  template <DType Type>
  __device__ void take(const Scaling<Type, Epilogue>& scaling, const Sums& sums) {
    for (int row = 0; row < lookahead; row += 2) epilogue_.prefetch(row_at(row));
    RowPairs upper;
    scaling.round(sums, staging_, upper, lower_);
    stage(upper);
    row_ = 0;
  }

  /// Frees the registers of the lower rows, when a job leaves no tile.
  __device__ void forget() {
#pragma unroll
    for (uint32_t& pair : lower_) pair = 0;
  }

  /// Starts to load a turn's inputs. A step earlier would be no use: ptxas waits for all loads at the mainloop's top.
  __device__ void fetch(Fetched& inputs) const {
    if (!is_written()) epilogue_.fetch(row_at(row_), inputs);
  }

  __device__ void take_turn(const Fetched& inputs) {
    if (row_ == staged_rows) stage(lower_);
    const uint32_t from = address_of((row_ % staged_rows) + (lane() / row_lanes), lane() % row_lanes);
    const Products products{fetch_vec8(&shared_at<Bf16>(from)), fetch_vec8(&shared_at<Bf16>(from) + half_width)};
    epilogue_.prefetch(row_at(row_ + lookahead));
    epilogue_.write(row_at(row_), products, inputs);
    row_ += 2;
  }

  /// Takes the remaining turns at once.
  __device__ void finish() {
    while (!is_written()) {
      Fetched inputs{};
      fetch(inputs);
      take_turn(inputs);
    }
  }

 private:
  static constexpr int row_lanes = warp_threads / 2;
  static constexpr int lookahead = 6;  // An epilogue's inputs are brought into L2 this many rows ahead.

  __device__ Row row_at(int index) const { return {index, {index < ends_[0], index < ends_[1]}}; }

  /// The vectors of a row are swizzled, so that eight rows of one column lie in different banks.
  __device__ uint32_t address_of(int row, int vector) const {
    return staging_ + (row * staged_row_bytes) + ((vector ^ row) * sizeof(uint4));
  }

  __device__ void stage(const RowPairs& pairs) const {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < tile_width / 8; j += 4)
      stmatrix(address_of(lane() % 8, (j % 8) + (lane() / 8)) + (j / 8 * 8 * sizeof(uint4)), &pairs[j]);
    __syncwarp();
  }

  uint32_t staging_;
  int row_ = warp_rows;
  int ends_[2] = {};  // The rows from these on lie outside the result, for each of the thread's vectors.
  Epilogue epilogue_{};
  RowPairs lower_ = {};
};

}  // namespace upslope::cuda::hopper::gemm

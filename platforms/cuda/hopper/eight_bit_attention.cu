// Attention with i8 scores and fp8 results, for heads of 128.
//
// At this rate the exponentials would take as long as the products, so there are none: an e4m3 number's bits are within
// 2% of eight times its logarithm, and a weight's bits are therefore a linear function of its score.
//
// Each tile's weights are scaled to its own peak, and its results join the totals in fp32. So many faint keys still
// count beside a strong one, which neither e4m3's range nor the tensor cores' short sums would allow.

#include <limits>
#include <numbers>

#include "cuda/hopper/byte_products.cuh"
#include "cuda/hopper/byte_tiles.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/quantized.cuh"

namespace upslope::cuda::hopper {
namespace {

constexpr int dim = ByteTile::dim;
constexpr int steps = dim / step_bytes;  // Both GEMMs have this many K steps.
using Tiles = TmaPipeline<4, round_up(sizeof(ByteTile), swizzle_period), cluster_blocks>;

constexpr float codes_per_octave = 8;
constexpr int top_code = 126;                      // This encodes 448, e4m3's largest value.
constexpr int score_bias = 1 << 22;                // makes every score positive, and leaves it below 2^23
constexpr float headroom = 24 * codes_per_octave;  // how far a tile may rise above the reference before that moves

struct Problem {
  Schedule schedule;
  const ByteTile* tiles;
  int head_tiles;
  float scale;  // from a score to codes
  float* log_sum_exp;
};

/// A thread's part of a warpgroup's 64 x 128 left operand.
using Bytes = uint32_t[4 * steps];

/// Quantises the thread's two queries to i8, and returns their scales.
__device__ float2 round_queries(uint32_t tile, Bytes& q) {
  float scales[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Vec8 values[steps];
    float peak = 0;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const int channel = (32 * step) + static_cast<int>(4 * (threadIdx.x % 4));
      alignas(16) const uint2 halves[2] = {query_channels<dim, uint2>(tile, row, channel),
                                           query_channels<dim, uint2>(tile, row, channel + 16)};
      values[step] = load_vec8(reinterpret_cast<const __nv_bfloat16*>(halves));
      for (const float value : values[step].at) peak = abs_max(peak, value);
    }
    const Quantizer<DType::i8> quantizer(peak, 4);
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const uint2 words = quantizer.words(values[step]);
      q[(4 * step) + row] = words.x;
      q[(4 * step) + row + 2] = words.y;
    }
    scales[row] = quantizer.scale();
  }
  return {scales[0], scales[1]};
}

/// Clamps two values to 0..255, and shifts them in below `above`.
__device__ uint32_t with_two_bytes(uint32_t above, int high, int low) {
  uint32_t word = 0;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(high), "r"(low), "r"(above));
  return word;
}

/// Turns one row's scores, times `slope`, into weights whose highest has the top code. Gives the level, in codes, that
/// this code then stands for.
__device__ float weigh(const uint32_t* scores, int row, float slope, Bytes& weights) {
  int tops[2] = {INT32_MIN, INT32_MIN};
#pragma unroll
  for (int i = 2 * row; i < 64; i += 4) {
    tops[i / 4 % 2] = __vimax3_s32(tops[i / 4 % 2], static_cast<int>(scores[i]), static_cast<int>(scores[i + 1]));
  }
  int top = max(tops[0], tops[1]);
  top = max(top, __shfl_xor_sync(full_warp_mask, top, 1));
  top = max(top, __shfl_xor_sync(full_warp_mask, top, 2));

  // A small integer's bits are a subnormal float, and subnormal results are rounded to integers: so nothing need be
  // converted. That holds up to a slope of 2, at which rounding the factors has long since scrambled the scores.
  const auto biased = [](uint32_t score) { return __uint_as_float(score + score_bias); };
  const float gentle = fminf(slope, 2);
  const float highest = __fmul_rn(biased(top), gentle);
  const float shift = __fsub_rn(__int_as_float(top_code), highest);
  const auto code = [&](int i) { return __float_as_int(__fmaf_rn(biased(scores[i]), gentle, shift)); };
#pragma unroll
  for (int word = row; word < 4 * steps; word += 2) {
    const int i = (word / 2 * 8) + (2 * row);
    weights[word] = with_two_bytes(with_two_bytes(0, code(i + 5), code(i + 4)), code(i + 1), code(i));
  }
  const float level = fmaf(-score_bias, gentle, static_cast<float>(__float_as_int(highest)));
  return fmaf(static_cast<float>(top), slope - gentle, level);
}

template <bool InFp8>
__device__ void compute(const Problem& problem, int index, Tiles& tiles) {
  float2 result_scales = Job<dim>(problem.schedule, index).choose_scales<InFp8>(problem.schedule);
  // Unless these are finished here, the main loop runs out of registers, and its wgmmas are serialised.
  asm volatile("" : "+f"(result_scales.x), "+f"(result_scales.y));
  Bytes q;
  const float2 query_scales = round_queries(tiles.consumer_wait(), q);
  __syncwarp();
  tiles.consumer_release();
  const float slopes[2] = {query_scales.x * problem.scale, query_scales.y * problem.scale};
  float references[2] = {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::lowest()};
  float totals[2] = {};
  Accumulator results = {};
  uint32_t sums[68] = {};  // a tile's scores, and then its results and totals
  Bytes weights;

  for (int turn = 0; turn < problem.schedule.tiles; ++turn) {
    const uint32_t tile = tiles.consumer_wait();
    const uint64_t keys = matrix_descriptor<dim>(tile);
    fence_operand(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step) wgmma_i8(sums, &q[4 * step], advanced(keys, step * step_bytes), step > 0);
    wgmma_commit();
    const float2 scales = shared_at<float2>(tile + offsetof(ByteTile, scales));
    wgmma_wait<0>();
    fence_operand(sums);

    const float levels[2] = {weigh(sums, 0, slopes[0] * scales.x, weights),
                             weigh(sums, 1, slopes[1] * scales.x, weights)};
    fence_operand(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      wgmma_fp8(sums, &weights[4 * step], advanced(keys, offsetof(ByteTile, values) + (step * step_bytes)), step > 0);
    }
    wgmma_commit();

    const bool is_high = levels[0] > references[0] + headroom || levels[1] > references[1] + headroom;
    if (__any_sync(full_warp_mask, is_high ? 1 : 0) != 0) {
      float decays[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float raised = fmaxf(references[row], levels[row]);
        decays[row] = fast_exp2((references[row] - raised) / codes_per_octave);
        references[row] = raised;
        totals[row] *= decays[row];
      }
#pragma unroll
      for (int i = 0; i < 64; ++i) results[i] *= decays[row_of(i)];
    }
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) factors[row] = fast_exp2((levels[row] - references[row]) / codes_per_octave);
    fence_operand(factors);
    wgmma_wait<0>();
    fence_operand(sums);
    fence_operand(weights);
    tiles.consumer_release();
#pragma unroll
    for (int i = 0; i < 64; ++i) results[i] = fmaf(__uint_as_float(sums[i]), factors[row_of(i)] * scales.y, results[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      totals[row] = fmaf(__uint_as_float(sums[64 + (2 * row)]), factors[row], totals[row]);
    fence_operand(results);
  }
  const auto job = Job<dim>::again(problem.schedule, index);
  job.write<InFp8>(problem.schedule, results, totals, result_scales, shared_start() + Tiles::bytes);
  if constexpr (!InFp8) {
    // On average, the other codes stand for their weights in the same ratio as the top code does.
    job.write_log_sum_exp(problem.schedule, problem.log_sum_exp, [&](int row) {
      return (references[row] / codes_per_octave) + log2f(totals[row] / op::largest_of(DType::fp8));
    });
  }
}

template <bool InFp8>
__global__ void __launch_bounds__(threads_for(2), 1)
    eight_bit_attention_kernel(const __grid_constant__ Problem problem) {
  const Schedule& schedule = problem.schedule;
  Tiles tiles(0);
  const auto load = [&](int index) {
    constexpr uint32_t half_bytes = sizeof(ByteTile) / cluster_blocks;
    const Job<dim> job(schedule, index);
    const ByteTile* head = problem.tiles + (((int64_t{job.sample} * schedule.heads) + job.head) * problem.head_tiles);
    job.load_queries(schedule, tiles);
    for (int turn = 0; turn < schedule.tiles; ++turn) {
      const auto* from = reinterpret_cast<const std::byte*>(head + schedule.tile_of(index, turn));
      tiles.load(sizeof(ByteTile), [&](uint32_t tile, Barrier arrived) {
        load_halves(job.is_tail, [&](int half, uint16_t blocks) {
          const uint32_t start = half * half_bytes;
          bulk_copy_multicast(tile + start, from + start, half_bytes, arrived, blocks);
        });
      });
    }
  };
  const auto attend = [&](int /*warpgroup*/) {
    for_each_job<cluster_blocks>(schedule.jobs, [&](int index) { compute<InFp8>(problem, index, tiles); });
    tma_store_wait();
  };
  warp_specialize([&] { for_each_job<cluster_blocks>(schedule.jobs, load); }, attend);
}

}  // namespace

void eight_bit_attention(float scale, const Schedule& schedule, const Tensor& k, const Tensor& v, const Tensor& centre,
                         const Tensor& log_sum_exp) {
  const Tensor tiles = to_byte_tiles(k, v, centre, schedule.scales.of_values);
  const Problem problem{.schedule = schedule,
                        .tiles = tiles.data<ByteTile>(),
                        .head_tiles = static_cast<int>(divide_up(k.size(1), tile_keys)),
                        .scale = scale * std::numbers::log2e_v<float> * codes_per_octave,
                        .log_sum_exp = log_sum_exp.data<float>()};
  const auto kernel = schedule.is_in_fp8() ? eight_bit_attention_kernel<true> : eight_bit_attention_kernel<false>;
  launch_persistent(reinterpret_cast<const void*>(kernel),
                    {threads_for(2), cluster_blocks, Tiles::shared_bytes_for(1) + band_bytes(dim), schedule.jobs},
                    &problem, k);
}

}  // namespace upslope::cuda::hopper

#pragma once

// Both of attention's products in int8.
//
// Every card runs int8 at its full rate, and its sums are exact. fp8 is missing before sm_89, has half the rate on
// GeForce cards if it sums in fp32, and is converted to fp16 by Hopper's mma.sync.
//
// Integers have little range, so the scales are fine. A query's weights in each tile are scaled to their own peak, and
// so is each channel of the tile's values. The tile's results then join the totals in fp32.

#include "cuda/ampere/byte_tiles.cuh"

namespace upslope::cuda::ampere {

// A sum that starts from the bits of this float is that float plus the sum, up to 2^22. So nothing need be converted.
constexpr float origin = 0x1.8p23F;
constexpr int origin_bits = std::bit_cast<int>(origin);
// Were these constants, ptxas would set four registers anew for each product.
static __device__ int4 origins = {origin_bits, origin_bits, origin_bits, origin_bits};

constexpr float top_octaves = 7.99435F;  // log2 of the highest weight, 255

template <int Dim>
class EightBitProducts {
  static constexpr int steps = Dim / 32;

 public:
  // With two bands, each read of a tile serves twice the queries. With two blocks on an SM, one's softmax overlaps the
  // other's products.
  static constexpr int dim = Dim;
  static constexpr int warps = 4;
  static constexpr int bands = 2;
  static constexpr int stages = 2;
  static constexpr int resident_blocks = 2;

  using Source = ByteTiles<Dim>;
  using Tile = ByteTile<Dim>;
  /// Each thread's operand A, for which there are no registers to spare.
  using SharedQueries = uint4[bands][steps][warp_threads];

  /// Quantises the queries, each with its own scale.
  __device__ EightBitProducts(const Problem& problem, int first, SharedQueries& queries)
      : queries_(queries), origins_(origins) {
    uint4 fetched[2 * bands][steps];
#pragma unroll
    for (int row = 0; row < 2 * bands; ++row) {
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        fetched[row][step] =
            problem.fetch_query(first + row_in_warp(row), (step / 2 * 8) + (lane() % 4 * 2) + (step % 2));
      }
    }
#pragma unroll
    for (int band = 0; band < bands; ++band) {
      uint2 words[2][steps];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float scale = quantize(fetched[(2 * band) + row], problem.dtype, words[row]);
        if (lane() % 4 == (2 * band) + row) scale_ = scale;
      }
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        queries[band][step][lane()] = {words[0][step].x, words[1][step].x, words[0][step].y, words[1][step].y};
      }
    }
  }

  __device__ static void copy(const Source& source, int index, Tile& tile) {
    constexpr unsigned count = sizeof(Tile) / sizeof(uint4);
    constexpr unsigned threads = warps * warp_threads;
    const uint4* from = reinterpret_cast<const uint4*>(source.tiles + source.place_of(index)) + threadIdx.x;
    uint4* to = reinterpret_cast<uint4*>(&tile) + threadIdx.x;
#pragma unroll
    for (unsigned i = 0; i < count; i += threads) {
      if (i + threads <= count || threadIdx.x < count - i) copy_async(to + i, from + i);
    }
  }

  __device__ static float key_scale(const Source& source, int index) {
    return source.key_scales[source.place_of(index)];
  }

  /// Each score is an integer plus `origin`.
  __device__ void score(const Tile& tile, float (&scores)[bands][tile_scores]) const {
    int sums[bands][tile_scores];
#pragma unroll
    for (int i = 0; i < bands * tile_scores; i += 4) start(&sums[i / tile_scores][i % tile_scores]);
#pragma unroll
    for (int step = 0; step < steps; step += 2) {
#pragma unroll
      for (int i = 0; i < tile_scores; i += 4) {
        const uint4 keys = tile.keys[i / 4][step / 2][lane()];
#pragma unroll
        for (int band = 0; band < bands; ++band) {
          mma<int8_t>(&sums[band][i], queries_[band][step][lane()], keys.x, keys.y);
          mma<int8_t>(&sums[band][i], queries_[band][step + 1][lane()], keys.z, keys.w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < bands * tile_scores; ++i)
      scores[i % bands][i / bands] = __int_as_float(sums[i % bands][i / bands]);
  }

  __device__ void add_values(const Tile& tile, const float (&scores)[bands][tile_scores], float scale, float bias,
                             Softmax<Dim, bands>& softmax) const {
    uint4 weights[bands][2];
    float levels[bands][2];
    float totals[bands][2];
#pragma unroll
    for (int band = 0; band < bands; ++band) {
      uint32_t words[2][4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Line line =
            line_for(top_of(scores[band], row), __shfl_sync(full_warp_mask, scale * scale_, (2 * band) + row, 4));
        levels[band][row] = line.level + bias;
        totals[band][row] = weigh(scores[band], row, line, words[row]);
      }
      weights[band][0] = {words[0][0], words[1][0], words[0][1], words[1][1]};
      weights[band][1] = {words[0][2], words[1][2], words[0][3], words[1][3]};
    }

    softmax.raise_to(levels);
    float factors[bands][2];
#pragma unroll
    for (int i = 0; i < 2 * bands; ++i) {
      factors[i / 2][i % 2] = fast_exp2(levels[i / 2][i % 2] - softmax.references[i / 2][i % 2]);
      softmax.totals[i / 2][i % 2] += totals[i / 2][i % 2] * factors[i / 2][i % 2];
    }

#pragma unroll
    for (int first = 0; first < Dim / 2; first += 4) {
      const uint4 values = tile.values[first / 4][lane()];
      const float2 value_scales = *reinterpret_cast<const float2*>(&tile.value_scales[column_of(first)]);
#pragma unroll
      for (int band = 0; band < bands; ++band) {
        int sums[4];
        start(sums);
        mma<uint8_t>(sums, weights[band][0], values.x, values.y);
        mma<uint8_t>(sums, weights[band][1], values.z, values.w);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float value_scale = i % 2 == 0 ? value_scales.x : value_scales.y;
          const float sum = fmaf(__int_as_float(sums[i]), value_scale, -origin * value_scale);
          softmax.results[band][first + i] = fmaf(sum, factors[band][row_of(i)], softmax.results[band][first + i]);
        }
      }
    }
  }

 private:
  /// A row's weights in a tile are 2^(score * slope + shift), in units of 2^level.
  struct Line {
    float slope;
    float shift;
    float level;
  };

  __device__ void start(int* sums) const {
    sums[0] = origins_.x;
    sums[1] = origins_.y;
    sums[2] = origins_.z;
    sums[3] = origins_.w;
  }

  /// Quantises a row that four threads share, and returns its scale.
  __device__ static float quantize(const uint4 (&row)[steps], DType dtype, uint2 (&words)[steps]) {
    Vec8 values[steps];
    float peak = 0;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      values[step] = dtype == DType::bf16 ? widened(device_bit_cast<Vec8Of<__nv_bfloat16>>(row[step]))
                                          : widened(device_bit_cast<Vec8Of<__half>>(row[step]));
      for (const float value : values[step].at) peak = abs_max(peak, value);
    }
    const Quantizer<DType::i8> quantizer(peak, 4);
#pragma unroll
    for (int step = 0; step < steps; ++step) words[step] = quantizer.words(values[step]);
    return quantizer.scale();
  }

  __device__ static Line line_for(float top, float slope) {
    // A slope of 0 would make NaN of a masked score. Above 1, the shift's rounding would leave no weight at all, and
    // rounding the factors has long since scrambled the scores. The shift rounds down, so that no weight exceeds 255.
    const float gentle = fminf(fmaxf(slope, std::numeric_limits<float>::min()), 1);
    const float shift = __fmaf_rd(-top, gentle, top_octaves);
    return {gentle, shift, fmaf(top - origin, slope - gentle, -fmaf(origin, gentle, shift))};
  }

  /// Turns one row's scores into bytes, and returns their sum.
  __device__ static float weigh(const float (&scores)[tile_scores], int row, const Line& line, uint32_t (&words)[4]) {
    const auto byte = [&](int i) {
      return __float_as_uint(fast_exp2(fmaf(scores[i], line.slope, line.shift)) + origin);
    };
    const auto pair = [&](int i) { return __byte_perm(byte(i), byte(i + 1), 0x40); };
    uint32_t sum = origin_bits;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int i = (8 * word) + (2 * row);
      words[word] = __byte_perm(pair(i), pair(i + 4), 0x5410);
      sum = __dp4a(words[word], 0x01010101U, sum);
    }
    return __uint_as_float(sum) - origin;
  }

  const SharedQueries& queries_;
  int4 origins_;
  float scale_ = 0;  // Each of the four threads that share their rows keeps the scale of one.
  static_assert(2 * bands <= 4);
};

}  // namespace upslope::cuda::ampere

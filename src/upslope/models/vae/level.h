#pragma once

#include <optional>

#include "upslope/core/copy.h"
#include "upslope/models/vae/layers.h"
#include "upslope/nn/convolution.h"
#include "upslope/nn/strip.h"
#include "upslope/ops/layer_scope.h"

namespace upslope::vae {

/// AutoencoderKL's layers at one resolution. Strips and halos count the rows of its input or of its output, whichever
/// has fewer.
struct Level {
  std::optional<nn::Convolution2d> upsampler;  // A decoder's upsampler comes before the layers.
  std::vector<Layer> layers;
  std::optional<nn::Convolution2d> downsampler;  // An encoder's downsampler comes after them.
  // The halos that this level's own convolutions need and that those of later levels need.
  int64_t halo = 0;
  int64_t later_halo = 0;

  int64_t input_scale() const { return downsampler ? 2 : 1; }
  int64_t scale() const { return upsampler ? 2 : 1; }

  /// Takes a norm, its input, and the rows of the input that count towards the picture's statistics.
  using NormalisePart = std::function<Tensor(const nn::GroupNorm&, const Tensor&, const Tensor&)>;

  /// Computes the output rows of `part`. Only the rows that `rank` also owns count towards the norms' statistics.
  Tensor run(Tensor x, nn::Strip part, const nn::Strip& rank, const NormalisePart& normalise) const {
    x = part.widened(halo).scaled(input_scale()).own_rows(x);
    part.crop(halo);
    if (upsampler) x = (*upsampler)(nn::upsample_nearest_2x(x));
    const nn::Strip counted = part.shared_with(rank).scaled(input_scale() * scale());
    const Normalise normalise_part = [&](const nn::GroupNorm& norm, const Tensor& y) {
      return normalise(norm, y, counted.own_rows(y));
    };
    for (int64_t i = 0; x && i < std::ssize(layers); ++i) {
      x = in_layer("layers", i, [&] { return layers[i](x, normalise_part); });
    }
    if (x && downsampler) x = downsampler->downsample_2x(x);
    return part.scaled(scale()).own_rows(x);
  }

  /// Computes this rank's output rows in one pass, with the halo that later levels need.
  Tensor at_once(Tensor x, const nn::Strip& rank, Communicator& group) const {
    return run(std::move(x), rank.widened(later_halo), rank,
               [&](const nn::GroupNorm& norm, const Tensor& y, const Tensor& counted) {
                 if (group.size() == 1) return normalise_whole(norm, y);
                 return norm.pooled(std::array{norm.moments(counted)}, group)(y, Activation::silu);
               });
  }

  /// Computes what at_once() does, in several strips. A norm needs the statistics of all strips, so each round
  /// recomputes them from the level's input up to the next norm. Keeping their activations would save no memory.
  Tensor in_strips(const Tensor& x, const nn::Strip& rank, Communicator& group, int64_t strips) const {
    const nn::Strip wanted = rank.widened(later_halo);
    Tensor result;
    for (std::vector<nn::GroupNorm::Affine> known; !result;) {
      const nn::GroupNorm* next = nullptr;
      std::vector<nn::GroupNorm::Moments> moments;
      for (int64_t i = 0; i < strips; ++i) {
        const nn::Strip part = wanted.part(i, strips);
        size_t passed = 0;
        const Tensor rows = run(x, part, rank, [&](const nn::GroupNorm& norm, const Tensor& y, const Tensor& counted) {
          if (passed < known.size()) return known[passed++](y, Activation::silu);
          next = &norm;
          moments.push_back(norm.moments(counted));
          return Tensor();
        });
        if (!rows) continue;
        if (!result) result = Tensor({rows.shape().with(2, scale() * wanted.own().count), rows.dtype()}, x.device());
        copy(rows, result.narrow(2, scale() * (part.own().first - wanted.own().first), rows.size(2)));
      }
      if (next != nullptr) known.push_back(next->pooled(moments, group));
    }
    return result;
  }
};

}  // namespace upslope::vae

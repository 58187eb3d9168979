#pragma once

#include <future>

#include "upslope/train/data/clips.h"
#include "upslope/train/training_config.h"

namespace upslope::train {

/// One training example: a clip, with the random draws for one use of it.
struct Example {
  Clip clip;
  Settings settings;                      // These are the model's, at the size of the frames that are used.
  std::vector<std::vector<float>> noise;  // There is noise for each of the model's latents, at that size.
  std::vector<float> sigmas;              // Each of the model's transformers has a noise level in its own range.
  bool drops_caption = false;
};

/// The data loader: an endless sequence of examples, which shuffles the clips anew for each epoch.
class DataLoader {
 public:
  /// Throws an InputError if the validation split leaves nothing to train on.
  DataLoader(const Model& model, Clips& clips, TrainingConfig config);

  /// Returns the example at `index`, and prefetches the one at `next` in another thread.
  Example take(int64_t index, int64_t next);

  int64_t held_out_clips() const { return std::ssize(held_out_); }
  /// Each held-out clip is tried at the same few noise levels and with the same noise, so that steps can be compared.
  int64_t held_out_examples() const { return held_out_levels * held_out_clips(); }
  Example held_out(int64_t index);

  /// Returns the shape of an example's latents, with a batch axis, given the shape of its clip's.
  static Shape used_shape(const Shape& clip, const TrainingConfig& config);

 private:
  static constexpr int64_t held_out_levels = 4;

  int64_t clip_at(int64_t index);
  double quantile_at(int64_t index) const;
  std::vector<float> sigmas_at(double quantile, const Settings& settings) const;
  Example example_of(int64_t clip, uint64_t noise_seed, double quantile);
  Example make(int64_t index);

  const Model* model_;
  Clips* clips_;
  TrainingConfig config_;
  Settings defaults_;
  std::vector<int64_t> in_epoch_;  // A clip that is repeated is listed several times.
  std::vector<int64_t> held_out_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;  // This is the order of in_epoch_ in epoch_.
  int64_t prefetched_index_ = -1;
  // This member is last, so that its thread is joined before the others are destroyed.
  std::future<Example> prefetched_;
};

}  // namespace upslope::train

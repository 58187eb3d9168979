#include "upslope/train/loader.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <set>

#include "upslope/sampling/noise.h"
#include "upslope/train/draws.h"

namespace upslope::train {
namespace {

/// Whole files are held out, since a file's other windows and captions are hardly unseen.
std::set<std::string> held_out_files(const Clips& clips, const TrainingConfig& config) {
  if (config.validation_split == 0) return {};
  std::set<std::pair<uint64_t, std::string>> shuffled;
  for (const ClipInfo& clip : clips.infos())
    shuffled.emplace(draw_bits(config.seed, Draw::split, digest_of(clip.file)), clip.file);
  const auto count = std::max<int64_t>(std::llround(config.validation_split * static_cast<double>(shuffled.size())), 1);
  require_input(count < std::ssize(shuffled),
                "--validation_split {} leaves none of the {} files of --data to train on. Lower it, or add files",
                config.validation_split, shuffled.size());
  std::set<std::string> files;
  while (std::ssize(files) < count) files.insert(shuffled.extract(shuffled.begin()).value().second);
  return files;
}

}  // namespace

DataLoader::DataLoader(const Model& model, Clips& clips, TrainingConfig config)
    : model_(&model), clips_(&clips), config_(std::move(config)), defaults_(model.defaults()) {
  const std::set<std::string> unseen = held_out_files(clips, config_);
  for (int64_t i = 0; i < std::ssize(clips.infos()); ++i) {
    if (const ClipInfo& clip = clips.infos()[i]; unseen.contains(clip.file)) {
      held_out_.push_back(i);
    } else {
      in_epoch_.insert(in_epoch_.end(), static_cast<size_t>(clip.repeats), i);
    }
  }
}

Shape DataLoader::used_shape(const Shape& clip, const TrainingConfig& config) {
  return {1, clip[0], config.num_latent_t > 0 ? std::min(clip[1], config.num_latent_t) : clip[1], clip[2], clip[3]};
}

Example DataLoader::take(int64_t index, int64_t next) {
  if (prefetched_index_ != index) prefetched_ = {};  // The assignment waits for the prefetch to end.
  Example example = prefetched_.valid() ? prefetched_.get() : make(index);
  prefetched_index_ = next;
  prefetched_ = std::async(std::launch::async, &DataLoader::make, this, next);
  return example;
}

int64_t DataLoader::clip_at(int64_t index) {
  const int64_t count = std::ssize(in_epoch_);
  if (index / count != epoch_) {
    epoch_ = index / count;
    order_.resize(static_cast<size_t>(count));
    std::iota(order_.begin(), order_.end(), 0);
    // std::shuffle differs from one standard library to the next.
    std::ranges::sort(order_, {},
                      [&](int64_t i) { return draw_bits(config_.seed, Draw::order, (epoch_ * count) + i); });
  }
  return in_epoch_[order_[index % count]];
}

double DataLoader::quantile_at(int64_t index) const {
  const double u = as_fraction(draw_bits(config_.seed, Draw::timestep, index));
  if (config_.weighting_scheme == TimestepWeighting::uniform) return u;
  const double angle = 2 * std::numbers::pi * as_fraction(draw_bits(config_.seed, Draw::angle, index));
  return 1 / (1 + std::exp(-std::sqrt(-2 * std::log(1 - u)) * std::cos(angle)));
}

// As in FastVideo and diffusers, there are a thousand falling levels, which are shifted. The quantile picks one among
// those that each transformer takes.
std::vector<float> DataLoader::sigmas_at(double quantile, const Settings& settings) const {
  constexpr int levels = 1000;
  const double shift = config_.flow_shift ? *config_.flow_shift : model_->default_shift(settings);
  std::vector<std::vector<float>> ranges(model_->transformer_names().size());
  for (int i = 0; i < levels; ++i) {
    const double level = 1 - (static_cast<double>(i) / levels);
    const auto sigma = static_cast<float>(shift * level / (1 + ((shift - 1) * level)));
    ranges[model_->transformer_at(sigma * static_cast<float>(model_->scheduler().train_timesteps))].push_back(sigma);
  }
  std::vector<float> sigmas;
  for (const std::vector<float>& range : ranges) {
    require_input(!range.empty(), "--flow_shift {} leaves the {} of this model no timestep. Give another", shift,
                  model_->transformer_names()[sigmas.size()]);
    sigmas.push_back(range[static_cast<size_t>(quantile * static_cast<double>(range.size()))]);
  }
  return sigmas;
}

Example DataLoader::example_of(int64_t clip, uint64_t noise_seed, double quantile) {
  const Shape shape = used_shape(clips_->infos()[clip].shape, config_);
  const Settings settings = model_->training_settings(model_->sized_for(shape, defaults_));
  Noise generator(noise_seed);
  std::vector<std::vector<float>> noise;
  for (const LatentSpec& spec : model_->latents(settings)) noise.push_back(generator.draw(spec.shape.count()));
  return {clips_->read(clip), settings, std::move(noise), sigmas_at(quantile, settings)};
}

Example DataLoader::make(int64_t index) {
  Example example = example_of(clip_at(index), draw_bits(config_.seed, Draw::noise, index), quantile_at(index));
  example.drops_caption = as_fraction(draw_bits(config_.seed, Draw::dropout, index)) < config_.training_cfg_rate;
  return example;
}

Example DataLoader::held_out(int64_t index) {
  if (prefetched_.valid()) prefetched_.wait();  // Only one thread may read the clips.
  const double quantile = (static_cast<double>(index % held_out_levels) + 0.5) / held_out_levels;
  return example_of(held_out_[index / held_out_levels], draw_bits(config_.seed, Draw::held_out_noise, index), quantile);
}

}  // namespace upslope::train

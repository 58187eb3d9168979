#include "upslope/train/sharded_adam.h"

#include "upslope/core/copy.h"
#include "upslope/nn/matrix.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/optimisers.h"
#include "upslope/ops/sums.h"

namespace upslope::train {
namespace {

std::vector<Shape> shapes_of(const std::vector<LearnedWeight>& weights) {
  std::vector<Shape> shapes;
  shapes.reserve(weights.size());
  for (const LearnedWeight& weight : weights) shapes.push_back(weight.values.shape());
  return shapes;
}

}  // namespace

ShardedAdam::ShardedAdam(std::vector<LearnedWeight> weights, Communicator& group, Device& device)
    : weights_(std::move(weights)), device_(&device), gradients_(shapes_of(weights_), group, device) {
  for (const GradientBuckets::Bucket& bucket : gradients_.buckets()) {
    for (Tensor& share : shares_.emplace_back()) share = zeros(bucket.share.spec(), device);
  }
  load(State::weight, &LearnedWeight::start);
}

void ShardedAdam::watch(Tape& tape, bool is_last_pass) {
  for (int64_t i = 0; i < std::ssize(weights_); ++i) {
    std::function<void()> when_final;
    if (is_last_pass) when_final = [this, i] { gradients_.mark_final(i); };
    tape.watch(weights_[i].values, gradients_.member(i), when_final);
  }
}

Tensor ShardedAdam::finish_gradients() {
  gradients_.finish();
  Tensor squares = zeros({{1}, DType::f32}, *device_);
  for (const GradientBuckets::Bucket& bucket : gradients_.buckets())
    squares = squares + total(bucket.share, bucket.share);
  return squares;
}

void ShardedAdam::update(int64_t step, double rate, double weight_decay, double factor) {
  const op::AdamStep how{.rate = static_cast<float>(rate),
                         .betas = {0.9, 0.999},
                         .epsilon = 1e-8F,
                         .weight_decay = static_cast<float>(weight_decay),
                         .decouples = true,
                         .step = step};
  const Tensor times = Tensor::from_host(std::array{static_cast<float>(factor)}, {1}, *device_);
  for (size_t i = 0; i < shares_.size(); ++i) {
    const auto& [weight, mean, square] = shares_[i];
    adam_step(how, gradients_.buckets()[i].share, weight, mean, square, times);
  }
  publish();
}

void ShardedAdam::publish() {
  visit(State::weight, [](const LearnedWeight& weight, const Tensor& master) { copy(master, weight.values); });
}

void ShardedAdam::visit(State state, const std::function<void(const LearnedWeight&, const Tensor&)>& visitor) {
  for (size_t b = 0; b < shares_.size(); ++b) {
    const GradientBuckets::Bucket& bucket = gradients_.buckets()[b];
    gradients_.gather(bucket, share_of(state, b));
    for (int64_t i = bucket.members.first; i < bucket.members.end(); ++i) visitor(weights_[i], gradients_.member(i));
  }
}

void ShardedAdam::load(State state, const std::function<Weight(const LearnedWeight&)>& source) {
  for (size_t b = 0; b < shares_.size(); ++b) {
    const GradientBuckets::Bucket& bucket = gradients_.buckets()[b];
    for (int64_t i = bucket.members.first; i < bucket.members.end(); ++i) {
      copy(nn::load(source(weights_[i]), *device_, DType::f32), gradients_.member(i));
    }
    copy(gradients_.own_part(bucket), share_of(state, b));
  }
  if (state == State::weight) publish();
}

}  // namespace upslope::train

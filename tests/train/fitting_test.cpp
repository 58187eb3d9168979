// Training on a device that is too small for the model.

#include "support/emulator_counts.h"
#include "support/files.h"
#include "support/models.h"
#include "support/stored_jobs.h"
#include "upslope/core/copy.h"
#include "upslope/core/shape_device.h"
#include "upslope/train/training_plan.h"

namespace upslope::test {
namespace {

using train::BaseQuantization;

Settings sized(const Model& model, int64_t width, int64_t height, int64_t frames) {
  Settings settings = model.defaults();
  settings.width = width;
  settings.height = height;
  settings.num_frames = model.makes_video() ? frames : 1;
  return settings;
}

MARK(long_tier.on("npu"), unsanitized.on("npu"));
TEST_P(WholeJob, StreamedBlocksTrainAsResidentOnes) {
  if (dtype() == DType::f16) GTEST_SKIP() << "nothing is trained in fp16";
  for (const char* name : {"wan-i2v-a14b-odd", "flux-odd", "z-image-odd", "klein-odd", "qwen-image21-odd"}) {
    const auto model = stored_model(name);
    const auto clips = train::random_clips(*model, sized(*model, 32, 32, 5), 5);
    train::TrainingConfig config = train::TrainingConfig::defaults_for(*model);
    config.learning_rate = 1e-2;
    config.training_cfg_rate = 0;
    config.recompute = train::Recompute::selective;
    config.quantize_base = BaseQuantization::int8;
    const auto steps_with = [&](train::Residency residency) {
      const Mesh alone;
      train::Trainer trainer(*model, placement(), config, *clips, alone, {}, residency);
      const train::StepReport first = trainer.step();
      trainer.transformers().unload();
      const train::StepReport second = trainer.step();
      return Exact{first.loss, first.grad_norm, second.loss, second.grad_norm};
    };
    const Exact resident = steps_with({.activations = SIZE_MAX, .products = true});
    // A card's backward of attention adds in no fixed order.
    const double on_a_card = dtype() == DType::f32 ? 1e-5 : 1e-2;
    const double bound = GetParam().platform == "cuda" ? on_a_card : 0;
    EXPECT_LE(relative_error(steps_with({.blocks = 0, .rarely_used = false}), resident), bound) << name;
  }
}

bool has_own_memory(Placement placement) { return !placement.device->traits().maps_weights; }

MARK(needs("memory apart from the host's", has_own_memory));
TEST_P(WholeJob, ActivationsStayAsFarAsThereIsRoom) {
  Device& card = device();
  constexpr int64_t values = 1 << 18;
  constexpr size_t bytes = values * sizeof(float);
  constexpr size_t levels = 5;
  for (size_t room = 0; room <= levels; ++room) {
    train::ActivationOffloader offloader(card, {.activations = (room * bytes) + (bytes / 2)});
    const size_t before = card.pool().statistics().in_use;
    for (size_t i = 0; i < levels; ++i)
      offloader.push({Tensor::from_host(std::vector(values, static_cast<float>(i)), {values}, card)});
    EXPECT_EQ((card.pool().statistics().in_use - before) / bytes, std::min(room + 1, levels));
    for (size_t i = levels; i-- > 0;)
      EXPECT_TRUE(offloader.pop()[0].to_host() == std::vector(values, static_cast<float>(i))) << room;
  }
}

/// Returns tensors of odd and of no bytes, which the card has yet to compute.
std::vector<Tensor> activations_of(int64_t block, int64_t size, Device& card) {
  std::vector<Tensor> all;
  for (const int64_t count : {size, int64_t{0}, size + 2}) {
    fill(all.emplace_back(Spec{{count}, DType::f32}, card), static_cast<float>((block * 1000) + count));
  }
  return all;
}

void expect_activations_of(int64_t block, int64_t size, const std::vector<Tensor>& found) {
  ASSERT_EQ(found.size(), 3);
  EXPECT_EQ(found[0].to_host(), std::vector(size, static_cast<float>((block * 1000) + size)));
  EXPECT_EQ(found[2].to_host(), std::vector(size + 2, static_cast<float>((block * 1000) + size + 2)));
}

MARK(needs("memory apart from the host's", has_own_memory));
TEST_P(WholeJob, TheHostDoesNotWaitForOffloadedActivations) {
  constexpr int64_t blocks = 6;
  // Only the emulator counts waits. Without the memory cache, freeing any tensor is one.
  const bool counts = GetParam().platform == "npu" && marks::has_memory_cache(placement());
  const auto waits = [&] { return counts ? emulator_count("waits") : 0; };
  train::ActivationOffloader offloader(device(), {});
  // A bucket's clips may be larger or smaller than the last ones.
  for (const auto& [size, grows] : {std::pair{101, true}, {101, false}, {333, true}, {7, false}}) {
    const int64_t before = waits();
    for (int64_t i = 0; i < blocks; ++i) offloader.push(activations_of(i, size, device()));
    std::vector<std::vector<Tensor>> restored(blocks);
    for (int64_t i = blocks; i-- > 0;) restored[i] = offloader.pop();
    EXPECT_TRUE(grows || waits() == before) << size;
    for (int64_t i = 0; i < blocks; ++i) expect_activations_of(i, size, restored[i]);
  }
}

MARK(needs("memory apart from the host's", has_own_memory));
TEST_P(WholeJob, ActivationsBeyondThePinnedMemoryAreOffloadedToo) {
  constexpr int64_t blocks = 4;
  const StreamScope copying(device(), device().copy_stream());
  for (const size_t most_pinned : {0, 2000}) {
    train::OffloadBuffers buffers(device(), most_pinned);
    for (const int64_t size : {101, 201}) {
      for (int64_t i = 0; i < blocks; ++i) buffers.store(i, activations_of(i, size, device()));
      for (int64_t i = 0; i < blocks; ++i) {
        const std::vector<Tensor> restored = activations_of(-1, size, device());
        buffers.load(i, restored);
        expect_activations_of(i, size, restored);
      }
    }
  }
}

/// Plans for the real models' sizes on a card that has only shapes.
class TrainingMemory : public testing::Test {
 protected:
  static constexpr size_t gibibyte = size_t{1} << 30;

  train::TrainingPlan plan(const char* name, std::array<int64_t, 3> size, double gibibytes,
                           BaseQuantization asked = BaseQuantization::automatic, Encoding file = Encoding::plain) {
    const auto model = open_random_model(name, {.is_blank = true, .encoding = file});
    const auto clips = train::random_clips(*model, sized(*model, size[0], size[1], size[2]), 128);
    train::TrainingConfig config = train::TrainingConfig::defaults_for(*model);
    config.quantize_base = asked;
    const auto budget = static_cast<size_t>(gibibytes * gibibyte);
    const train::TrainingPlan found =
        train::plan_training(*model, {&card_, DType::bf16}, {.config = &config, .clips = clips.get(), .budget = budget},
                             {80 * gibibyte, gibibyte});
    EXPECT_LE(found.bytes, budget) << name;
    return found;
  }

  ShapeDevice card_{/*maps_weights=*/false};
};
MARK_SUITE(TrainingMemory, long_tier, unsanitized);

TEST_F(TrainingMemory, TheBaseIsInInt8OnlyWhereStreamingWouldBeSlow) {
  const train::TrainingPlan whole = plan("qwen-image", {1024, 1024, 1}, 80);
  EXPECT_TRUE(whole.quantize_base == BaseQuantization::none && whole.residency.blocks == 1 &&
              whole.residency.activations == SIZE_MAX);
  EXPECT_TRUE(plan("z-image", {1024, 1024, 1}, 24).residency.products);
  const train::TrainingPlan clip = plan("wan-14b", {832, 480, 33}, 24);
  EXPECT_TRUE(clip.quantize_base == BaseQuantization::none && clip.residency.blocks < 1);
  for (const auto& [name, gibibytes] : {std::pair{"qwen-image", 24}, {"z-image", 12}}) {
    const train::TrainingPlan picture = plan(name, {1024, 1024, 1}, gibibytes);
    EXPECT_TRUE(picture.quantize_base == BaseQuantization::int8 && picture.residency.blocks >= 0.75) << name;
  }
}

TEST_F(TrainingMemory, SpareRoomKeepsActivations) {
  const size_t kept = plan("qwen-image", {1024, 1024, 1}, 24).residency.activations;
  EXPECT_TRUE(kept > gibibyte && kept < 2 * gibibyte) << kept;
}

TEST_F(TrainingMemory, ThePoolTakesNoMoreThanThePlan) {
  for (const auto& [name, gibibytes] : {std::pair{"qwen-image", 24}, {"z-image", 12}, {"flux-dev", 80}}) {
    const train::TrainingPlan found = plan(name, {1024, 1024, 1}, gibibytes);
    const auto model = open_random_model(name, {.is_blank = true});
    train::TrainingConfig config = train::TrainingConfig::defaults_for(*model);
    config.quantize_base = found.quantize_base;
    config.training_cfg_rate = 0;
    train::Residency residency = found.residency;
    residency.is_dry_run = true;
    for (const int64_t width : {768, 1024}) {
      ShapeDevice card(/*maps_weights=*/false);
      const auto clips = train::random_clips(*model, sized(*model, width, 1024, 1), 128);
      const Mesh alone;
      train::Trainer trainer(*model, {&card, DType::bf16}, config, *clips, alone, {}, residency);
      trainer.step();
      trainer.step();
      EXPECT_LE(card.pool().statistics().reserved, found.in_pool() + (gibibyte / 8)) << name;
    }
  }
}

TEST_F(TrainingMemory, WhatIsAskedOrStoredStays) {
  const train::TrainingPlan exact = plan("z-image", {1024, 1024, 1}, 12, BaseQuantization::none);
  EXPECT_TRUE(exact.quantize_base == BaseQuantization::none && exact.residency.blocks < 1);
  const train::TrainingPlan packed = plan("z-image", {1024, 1024, 1}, 12, BaseQuantization::automatic, Encoding::q4_k);
  EXPECT_TRUE(packed.quantize_base == BaseQuantization::none && packed.residency.blocks == 1);
  EXPECT_TRUE(throws<InputError>([&] { plan("z-image", {1024, 1024, 1}, 2); }, {"training needs", "2.00GiB"}));
}

}  // namespace
}  // namespace upslope::test

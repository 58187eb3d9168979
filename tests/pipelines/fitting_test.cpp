// What a job does to fit its device, or to save launches, leaves its result as it was.

#include "support/models.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/nn/tiles.h"

namespace upslope::test {
namespace {

class Fitting : public DeviceTest {
 protected:
  Exact latents_with(const std::string& name, const MemoryPlan& plan) {
    const auto model = stored_model(name);
    Settings settings = model->defaults();
    settings.prompt = {"a red ball"};
    settings.height = settings.width = 32;
    settings.num_frames = 1;
    settings.num_inference_steps = 5;
    settings.max_sequence_length = 9;
    Pipeline pipeline(model, placement(), nobody_, plan);
    const std::vector<Parked> texts = pipeline.encode(std::array<std::string, 2>{"a red ball", "grass"}, settings);
    return values_in(pipeline.denoise(settings, {texts[0], texts[1]}));
  }

  Listener nobody_;
};
UPSLOPE_ON_EVERY_DEVICE(Fitting, false);

TEST_P(Fitting, StreamedBlocksAndReplayedGraphsChangeNothing) {
  for (const char* name : {"wan-odd", "wan-a14b-odd", "flux-odd", "sd35-odd"}) {
    SCOPED_TRACE(name);
    const Exact resident = latents_with(name, {});
    EXPECT_EQ(latents_with(name, {.resident_share = 0}), resident);
    EXPECT_EQ(latents_with(name, {.resident_share = 0.5}), resident);
    EXPECT_EQ(latents_with(name, {.replays = true}), resident);
    EXPECT_EQ(latents_with(name, {.replays = true, .side_by_side = true}), resident);
  }
}

TEST_P(Fitting, EveryCellOfATiledDecodeComesFromItsTiles) {
  constexpr int64_t side = 8;
  for (const char* name : {"wan-odd", "sd3-odd"}) {
    const auto model = stored_model(name);
    const int64_t cell = model->geometry().spatial_scale;
    const Settings settings{.height = 9 * cell, .width = 13 * cell, .num_frames = 1};
    const Tensor latents = random_f32(model->latent_shape(settings));
    Pipeline pipeline(model, placement(), nobody_, {.decoder_tile = side});
    const Exact tiled = decoded(pipeline, Weight(latents.shape(), latents.to_host()), settings);

    Exact least(tiled.size(), 2);
    Exact most(tiled.size(), -1);
    for (const nn::Tile& tile : nn::cover(9, 13, side)) {
      const Tensor part = latents.narrow(3, tile.top, tile.height).narrow(4, tile.left, tile.width);
      pipeline.decoder().decode(part, Mesh().world(), [&](const Tensor& frame) {
        const Exact pixels = values_of(frame);
        const int64_t row = 3 * frame.size(1);
        for (int64_t i = 0; i < std::ssize(pixels); ++i) {
          const int64_t at =
              (3 * ((((tile.top * cell) + (i / row)) * settings.width) + (tile.left * cell))) + (i % row);
          least[at] = std::min(least[at], pixels[i]);
          most[at] = std::max(most[at], pixels[i]);
        }
      });
    }
    ASSERT_EQ(std::ssize(tiled), 3 * settings.height * settings.width);
    for (size_t i = 0; i < tiled.size(); ++i) {
      ASSERT_TRUE(tiled[i] >= least[i] - 1e-6 && tiled[i] <= most[i] + 1e-6) << name << " at " << i;
    }
  }
}

class RealSizePlan : public testing::Test {
 protected:
  MemoryPlan plan_for(const std::string& name, double gibibytes) {
    const auto model = open_random_model(name, {.is_blank = true});
    Settings settings = model->defaults();
    settings.prompt = {""};
    const bool has_image = model->image_use() == ImageUse::needed;
    return MemoryPlan::make(model, {&card_, DType::bf16},
                            {&settings, 2, has_image, true, static_cast<size_t>(gibibytes * 0x1p30)});
  }

  ShapeDevice card_{false};
};

TEST_F(RealSizePlan, StreamsAndTilesOnlyWhereItMust) {
  const MemoryPlan roomy = plan_for("wan-1.3b", 80);
  EXPECT_EQ(roomy.resident_share, 1);
  EXPECT_EQ(roomy.decoder_tile, INT64_MAX);

  const MemoryPlan tight = plan_for("wan-14b", 16);
  EXPECT_GT(tight.resident_share, 0.2);
  EXPECT_LE(tight.bytes.weights + tight.bytes.steps + tight.bytes.on_copy_stream, size_t{16} << 30);

  const MemoryPlan tiled = plan_for("flux-schnell", 2);
  EXPECT_LT(tiled.decoder_tile, 128);
  EXPECT_LE(tiled.bytes.decoding, size_t{2} << 30);
}

TEST_F(RealSizePlan, ARefusalNamesABudgetThatWillDo) {
  try {
    plan_for("wan-1.3b", 0.5);
    FAIL() << "it was not refused";
  } catch (const InputError& error) {
    const std::string message = error.what();
    EXPECT_TRUE(contains_all(message, {"--max_device_memory is 0.50GiB", "needs "}));
    const double needed = std::stod(message.substr(message.find("needs ") + 6));
    EXPECT_NO_THROW(plan_for("wan-1.3b", needed));
    EXPECT_THROW(plan_for("wan-1.3b", needed - 0.02), InputError);
  }
}

}  // namespace
}  // namespace upslope::test

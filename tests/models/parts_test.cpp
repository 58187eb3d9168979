#include "support/stored.h"
#include "upslope/io/checkpoint.h"
#include "upslope/pipelines/runner.h"
#include "upslope/pipelines/wan_pipeline.h"

namespace upslope::test {
namespace {

constexpr double part_bound = 1e-5;  // in fp32, a part is held to the bound of a single op

Tokens tokens_in(const Stored& stored) {
  const Exact values = stored.values("tokens");
  return {values.begin(), values.end()};
}

class ModelParts : public DeviceTest {
 protected:
  template <class Check>
  void for_each_model(const Check& check) {
    for (const char* name : {"wan-odd", "wan-shapes"}) {
      SCOPED_TRACE(name);
      Listener nobody;
      WanPipeline pipeline(WanModel::open(model_folder(name)), placement(), nobody);
      check(pipeline, Stored(name));
    }
  }
};
UPSLOPE_ON_EVERY_DEVICE(ModelParts, true);

TEST_P(ModelParts, TextEncoderEqualsTransformers) {
  for_each_model([&](WanPipeline& pipeline, const Stored& stored) {
    const std::vector<Tensor> encoded = pipeline.encode(std::array{Tokens{5, 1}, tokens_in(stored)});
    EXPECT_TRUE(stored.matches("encoder", values_of(encoded[1]), dtype(), part_bound));
    EXPECT_EQ(values_of(encoded[0]), values_of(pipeline.encode(std::array{Tokens{5, 1}})[0]));
  });
}

TEST_P(ModelParts, TransformerEqualsDiffusers) {
  for_each_model([&](WanPipeline& pipeline, const Stored& stored) {
    const wan::Transformer& model = pipeline.transformer();
    const Tensor latents = stored.tensor("latents", device());
    const auto text = model.text(stored.tensor("text", device()), 512);
    const auto times = model.times(std::array{999.0F, 637.0F});
    const auto positions = model.positions(latents.shape());
    LocalAttention attention;
    const Tensor velocity = run_pass(model, latents, {&text, &times[1], &positions, &attention});
    EXPECT_TRUE(stored.matches("transformer", values_of(velocity), dtype(), part_bound));
  });
}

TEST_P(ModelParts, DecoderEqualsDiffusers) {
  for_each_model([&](WanPipeline& pipeline, const Stored& stored) {
    Exact video;
    pipeline.decode(stored.tensor("latents", device()).narrow(3, 0, 3).narrow(4, 0, 5),
                    [&](std::span<const float> frame) { video.insert(video.end(), frame.begin(), frame.end()); });
    EXPECT_TRUE(stored.matches("decoder", video, dtype(), part_bound));
  });
}

TEST_P(ModelParts, TextEncoderEqualsTransformersOnFlanT5) {
  const fs::path folder = outside_folder("UPSLOPE_TEST_FLAN_T5");
  if (folder.empty()) GTEST_SKIP() << "UPSLOPE_TEST_FLAN_T5 names no download of google/flan-t5-small";
  const Stored stored("flan-t5-small");
  Listener nobody;
  WanPipeline pipeline({.name = "flan-t5-small",
                        .text_encoder = t5::EncoderConfig::read(Config(folder / "config.json")),
                        .text_encoder_weights = std::make_shared<Checkpoint>(folder, "model")},
                       placement(), nobody);
  EXPECT_TRUE(
      stored.matches("encoder", values_of(pipeline.encode(std::array{tokens_in(stored)})[0]), dtype(), part_bound));
}

TEST_P(ModelParts, DecodeMemoryDoesNotGrowWithTheFrames) {
  const auto peak_for = [&](int64_t latent_frames) {
    Listener nobody;
    WanPipeline pipeline(WanModel::open(model_folder("wan-odd")), placement(), nobody);
    const Tensor latents = random_f32({1, 16, latent_frames, 2, 2});
    const size_t before = device().pool().statistics().in_use;
    device().pool().reset_peak();
    pipeline.decode(latents, [](auto /*frame*/) {});
    return device().pool().statistics().peak_in_use - before;
  };
  EXPECT_EQ(peak_for(12), peak_for(4));
}

}  // namespace
}  // namespace upslope::test

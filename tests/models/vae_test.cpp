#include <cmath>

#include "support/ranks.h"
#include "support/stored.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/engine/output.h"
#include "upslope/engine/preview.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/layouts/component.h"
#include "upslope/io/random_weights.h"
#include "upslope/models/vae/autoencoder_kl.h"
#include "upslope/models/vae/causal/autoencoder.h"
#include "upslope/models/vae/causal/checkpoints.h"
#include "upslope/models/vae/checkpoints.h"

namespace upslope::test {
namespace {

using vae::causal::Kind;

constexpr std::array vae_names{"kl", "flux2", "flux2-small", "wan", "qwen-image", "qwen-image21"};

Kind causal_kind(const std::string& name) {
  if (name == "wan") return Kind::wan;
  return name == "qwen-image" ? Kind::qwen_image : Kind::qwen_image21;
}

ComponentSpec vae_spec(const std::string& name) {
  if (name == "kl") return {"vae", &vae::architecture()};
  return {"vae",
          name.starts_with("flux2") ? &vae::flux2_architecture() : &vae::causal::architecture(causal_kind(name))};
}

std::unique_ptr<Vae> open_vae(const std::string& name, const Config& config, WeightSource& weights) {
  if (name == "kl") return vae::open_kl(config, weights);
  if (name.starts_with("flux2")) return vae::open_kl_flux2(config, weights);
  return std::make_unique<vae::causal::Autoencoder>(causal_kind(name), config, weights);
}

/// A VAE from tests/reference/make_vaes.py.
struct TinyVae {
  explicit TinyVae(const std::string& name) : TinyVae(name, open_own_component(data("vaes/" + name), vae_spec(name))) {}
  TinyVae(const std::string& name, const Component& component)
      : weights(component.weights, name),
        vae(open_vae(name, component.config, weights)),
        stored("vaes/" + name + "/results") {}

  /// `pixels` are [frames, height, width, channels].
  Posterior encode(const Tensor& pixels, Placement placement, int64_t strips = 1) const {
    const auto frame = [&](int64_t index) { return pixels.select(0, index).to_host(); };
    return vae->encode({pixels.size(0), pixels.size(1), pixels.size(2), frame}, {placement, nullptr, [] {}, strips});
  }

  Exact decode(const Tensor& latents, Placement placement, int64_t strips = 1, Communicator* group = nullptr) const {
    LocalCommunicator alone;
    Exact pixels;
    vae->load_decoder(placement)->decode(latents, group != nullptr ? *group : alone, {strips},
                                         [&](const Tensor& frame) {
                                           for (const float value : frame.to_host()) pixels.push_back(value);
                                         });
    return pixels;
  }

  void expect_diffusers_results(Placement placement) const {
    const Posterior posterior = encode(stored.tensor("pixels", *placement.device), placement);
    const Tensor latents = stored.tensor("latents", *placement.device);
    EXPECT_EQ(posterior.mean.shape(), latents.shape());
    EXPECT_TRUE(stored.matches("mean", values_of(posterior.mean), placement.dtype, 1e-5));
    EXPECT_TRUE(stored.matches("deviation", values_of(posterior.deviation), placement.dtype, 1e-5));
    EXPECT_TRUE(stored.matches("decoder", decode(latents, placement), placement.dtype, 1e-5));
  }

  Checkpoint weights;
  std::unique_ptr<Vae> vae;
  Stored stored;
};

Placement cpu_in_fp32() { return {&open_device("cpu"), DType::f32}; }

Tensor wavy(const Shape& shape, Device& device) {
  std::vector<float> values(static_cast<size_t>(shape.count()));
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(0.37F * static_cast<float>(i * i % 1009));
  return Tensor::from_host(values, shape, device);
}

class Vaes : public DeviceTest {};
MARK_SUITE(Vaes, long_tier.on("npu"), unsanitized.on("npu"));
UPSLOPE_ON_EVERY_DEVICE(Vaes, false);

TEST_P(Vaes, EqualDiffusers) {
  for (const char* name : vae_names) {
    SCOPED_TRACE(name);
    TinyVae(name).expect_diffusers_results(placement());
  }
}

// The pictures are tall enough that a strip's halo ends well inside them, and some strips start within a 2x2 patch.
MARK(long_tier);
TEST_P(Vaes, GiveTheSameInStrips) {
  const double bound = dtype() == DType::f32 ? 1e-5 : 1e-2;
  for (const char* name : {"kl", "flux2-small", "qwen-image", "qwen-image21"}) {
    SCOPED_TRACE(name);
    const TinyVae tiny(name);
    const int64_t cell = tiny.vae->spatial_scale();
    const Tensor pixels = wavy({1, 22 * cell, 2 * cell, tiny.vae->channels()}, device());
    const Posterior whole = tiny.encode(pixels, placement());
    const int64_t strips = tiny.weights.has("decoder.norm_out.gamma") ? 3 : 9;  // 9 puts every level in strips.
    const Posterior parts = tiny.encode(pixels, placement(), strips);
    EXPECT_LE(relative_error(values_of(parts.mean), values_of(whole.mean)), bound);
    EXPECT_LE(relative_error(values_of(parts.deviation), values_of(whole.deviation)), bound);
    EXPECT_LE(relative_error(tiny.decode(whole.mean, placement(), 3), tiny.decode(whole.mean, placement())), bound);
  }
}

MARK(long_tier);
TEST(VaeRanks, EachDecodeTheirRowsOfTheWhole) {
  on_ranks({.ranks = 3}, [](Communicator& world, Device& device) {
    for (const char* name : {"kl", "flux2-small", "qwen-image", "qwen-image21"}) {
      const TinyVae tiny(name);
      constexpr int64_t rows = 26;
      const Tensor latents = wavy({1, tiny.vae->latent_channels(), 1, rows, 2}, device);
      const Exact whole = tiny.decode(latents, {&device, DType::f32});
      const Range own = Range{0, rows}.share(world.rank(), world.size());
      const size_t row = whole.size() / rows;
      EXPECT_LE(relative_error(tiny.decode(latents, {&device, DType::f32}, 2, &world),
                               std::span(whole).subspan(own.first * row, own.count * row)),
                1e-5)
          << name;
    }
  });
}

TEST(VaeFiles, NeedOnlyTheKeysThatShapesCannotShow) {
  for (const std::string name : vae_names) {
    SCOPED_TRACE(name);
    const Config whole(data("vaes/" + name) / "vae/config.json");
    Json given = Json::object();
    for (const char* key :
         {"norm_num_groups", "scaling_factor", "shift_factor", "batch_norm_eps", "latents_mean", "latents_std"}) {
      if (whole.has(key)) given[key] = whole.json()[key];
    }
    ComponentSpec spec = vae_spec(name);
    spec.default_config = given.dump();
    TinyVae(name, open_other_component({}, spec, data("vaes/" + name) / "single.safetensors", {}))
        .expect_diffusers_results(cpu_in_fp32());
  }
}

TEST(VaeFiles, OfAnotherKindAreNamed) {
  const auto refuses = [](const std::string& wanted, const std::string& given, const std::string& message) {
    const KnownFamilies families{{"", {}, {.components = {vae_spec("kl"), vae_spec("wan")}}}};
    const fs::path file = data("vaes/" + given) / "single.safetensors";
    return throws<InputError>([&] { open_other_component({}, vae_spec(wanted), file, families); }, {message, "--vae"});
  };
  EXPECT_TRUE(refuses("kl", "flux2-small", "hold an AutoencoderKLFlux2"));
  EXPECT_TRUE(refuses("flux2", "kl", "hold an image VAE, but this model's vae is an AutoencoderKLFlux2"));
  EXPECT_TRUE(refuses("qwen-image", "qwen-image21", "hold an AutoencoderKLQwenImage21"));
  EXPECT_TRUE(refuses("wan", "qwen-image21", "hold an AutoencoderKLQwenImage21"));
  EXPECT_TRUE(refuses("qwen-image21", "wan", "hold an AutoencoderKLWan"));
}

TEST(VaeFiles, WithOnlyADecoderDecodeAndRefuseToEncode) {
  for (const std::string name : {"kl", "flux2", "qwen-image"}) {
    Component component = open_own_component(data("vaes/" + name), vae_spec(name));
    std::erase_if(component.weights, [](const auto& entry) {
      return entry.first.starts_with("encoder.") || entry.first.starts_with("quant_conv.");
    });
    const TinyVae tiny(name, component);
    const Placement cpu = cpu_in_fp32();
    EXPECT_TRUE(
        tiny.stored.matches("decoder", tiny.decode(tiny.stored.tensor("latents", *cpu.device), cpu), cpu.dtype, 1e-5));
    EXPECT_TRUE(throws<InputError>([&] { tiny.encode(tiny.stored.tensor("pixels", *cpu.device), cpu); },
                                   {"only a decoder", "--vae"}));
  }
}

TEST(VaeMemory, OfRealSizesFitsASmallCard) {
  const auto gibibytes = [](const std::string& name, std::string_view config, int64_t side, int64_t strips) {
    RandomWeights weights(true);
    ShapeDevice card(false);
    const auto opened = open_vae(name, {Json::parse(config), name}, weights);
    const Placement placement{&card, DType::bf16};
    const Posterior posterior = opened->encode({1, side, side, nullptr}, {placement, nullptr, [] {}, strips});
    LocalCommunicator alone;
    opened->load_decoder(placement)->decode(posterior.mean, alone, {strips}, [](const Tensor& /*frame*/) {});
    return static_cast<double>(card.pool().statistics().peak_in_use) / 0x1p30;
  };
  EXPECT_LT(gibibytes("kl", vae::real_config, 2048, 32), 3);
  EXPECT_LT(gibibytes("flux2", vae::flux2_real_config, 2048, 32), 3);
  // One picture needs none of a clip's ring buffers.
  EXPECT_LT(gibibytes("qwen-image", vae::causal::real_config, 1024, 1), 2);
  EXPECT_LT(gibibytes("qwen-image21", vae::causal::real_config, 1024, 1), 4);
}

TEST(Alpha, IsKeptWhereTheFormatHasIt) {
  const Scratch folder;
  const std::vector<float> frame{1, 0, 0, 1, 0, 0, 1, 0.2F};
  for (const char* name : {"a.png", "a.safetensors"}) {
    const JobPlan plan{.settings = {.prompt = {""}, .height = 1, .width = 2, .num_frames = 1},
                       .output = folder / name,
                       .has_metadata = false};
    Output output(plan, std::nullopt);
    output.add(frame);
    output.finish_prompt();
  }
  const Weight video = Safetensors(folder / "a.safetensors").weight("video");
  EXPECT_EQ(video.shape(), (Shape{1, 1, 1, 2, 4}));
  EXPECT_EQ(video.upload(open_device("cpu"), DType::f32).to_host(), frame);
  constexpr size_t colour_type_at = 25;
  EXPECT_EQ(read_file(folder / "a.png").at(colour_type_at), 6) << "PNG's code for RGBA";
  const std::vector<uint8_t> on_white{255, 0, 0, 204, 204, 255};
  EXPECT_EQ(read_picture(folder / "a.png").pixels, on_white);
  EXPECT_EQ(to_bytes(over_white(frame)), std::string(on_white.begin(), on_white.end()));
}

MARK(long_tier);
TEST(Alpha, ShowsAsWhiteInAGif) {
  const Scratch folder;
  const auto gif_of = [&](const std::vector<float>& frame) {
    const JobPlan plan{.settings = {.prompt = {""}, .height = 1, .width = 2, .num_frames = 1},
                       .output = folder / "a.gif",
                       .has_metadata = false};
    Output output(plan, std::nullopt);
    output.add(frame);
    output.finish_prompt();
    return read_file(plan.output);
  };
  EXPECT_EQ(gif_of({1, 0, 0, 1, 0, 0, 1, 0.2F}), gif_of({1, 0, 0, 0.8F, 0.8F, 1}));
}

TEST(VaePreviews, AreInThreeColoursAtAnySize) {
  for (const char* name : {"flux2", "qwen-image21"}) {
    const TinyVae tiny(name);
    const Tensor latents = wavy({1, tiny.vae->latent_channels(), 1, 38, 2}, open_device("cpu"));
    const Picture picture = preview_of(latents, *tiny.vae->load_decoder(cpu_in_fp32()));
    EXPECT_EQ(picture.height, 13 * tiny.vae->spatial_scale()) << name;
    EXPECT_EQ(std::ssize(picture.pixels), 3 * picture.height * picture.width) << name;
  }
}

}  // namespace
}  // namespace upslope::test

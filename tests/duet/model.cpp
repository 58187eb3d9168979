// Duet is a model family that exists only for the tests, and as the example of docs/adding-a-model.md. It takes several
// pictures, and denoises a picture together with its depth map. Its latents are pixels, so its VAE has no weights.

#include "transformer.h"
#include "upslope/core/copy.h"
#include "upslope/models/registry.h"
#include "upslope/nn/patches.h"
#include "upslope/nn/positions.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::duet {
namespace {

constexpr FamilySetting<double> guidance_until{"guidance_until"};

SettingsTable duet_options() {
  return {{{.name = guidance_until.name,
            .member = guidance_until.member(),
            .help = "Duet: the timestep below which guidance is off",
            .limits = {{0, 1000}}}}};
}

InputSpec style_image() {
  return {.name = "style_image",
          .help = "Duet: pictures whose style to follow",
          .is_required = true,
          .most = 2,
          .is_in_prompt = true};
}

struct PixelDecoder final : Decoder {
  bool has_alpha = false;  // The alpha repeats the red.

  void decode(const Tensor& latents, Communicator& group, const Strips& /*strips*/,
              const OnFrame& on_frame) const override {
    Tensor frame = latents.select(0, 0).select(1, 0).permute({1, 2, 0});
    if (has_alpha) frame = concatenate(std::array{frame, Range{0, 1}.of(frame, 2)}, 2);
    const Range rows = Range{0, frame.size(0)}.share(group.rank(), group.size());
    on_frame(clamp(affine(contiguous(rows.of(frame, 0)), 0.5, 0.5), 0, 1));
  }
};

struct PixelVae final : Vae {
  PixelDecoder decoder;

  int64_t channels() const override { return decoder.has_alpha ? 4 : 3; }
  int64_t latent_channels() const override { return 3; }
  int64_t spatial_scale() const override { return 1; }

  Posterior encode(const Frames& frames, const EncodeContext& context) const override {
    const Tensor pixels =
        Tensor::from_host(frames.frame(0), {1, 1, frames.height, frames.width, channels()}, *context.placement.device);
    const Tensor mean = contiguous(Range{0, 3}.of(pixels, 4).permute({0, 4, 1, 2, 3}));
    return {mean, zeros(mean.spec(), mean.device())};
  }

  std::unique_ptr<Decoder> load_decoder(Placement /*placement*/) const override {
    return std::make_unique<PixelDecoder>(decoder);
  }
};

class Duet final : public Model {
 public:
  explicit Duet(const ModelFiles& files) : Model(files), config_(files.config("transformer")) {
    open(files, "transformer");
    vae_.decoder.has_alpha = config_.flag("has_alpha", false);
  }

  Geometry geometry() const override { return {3, 1, 0, patch, 64, heads, head_dim}; }
  std::vector<InputSpec> own_inputs() const override { return {{.name = "image", .is_required = true}, style_image()}; }
  std::optional<ImageToImage> image_to_image() const override { return ImageToImage{.samples_posterior = false}; }

  int64_t prompt_layers() const override { return 1; }

  // Like the text encoder of an editing model, this one looks at the pictures: it adds their number to each byte.
  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                           const Settings& /*settings*/, const EncodeContext& context) const override {
    std::vector<Conditioning> encoded;
    for (const std::string& prompt : prompts) {
      std::vector<float> bytes(prompt.begin(), prompt.end());
      bytes.resize(text_tokens);
      for (float& byte : bytes) byte += static_cast<float>(inputs.at("style_image").size());
      encoded.push_back(
          {{"text_embedding", nn::sinusoidal_embedding(bytes, text_dim, *context.placement.device).unsqueeze(0)}});
    }
    return encoded;
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    Conditioning encoded = Model::encode_inputs(inputs, settings, context);
    std::vector<Tensor> references;
    for (const char* input : {"image", "style_image"}) {
      for (const Picture& picture : inputs.at(input)) {
        references.push_back(encode({&picture, 1}, {settings.height, settings.width}, context).mean);
      }
    }
    encoded["reference_patches"] = nn::patchify(concatenate(references, 2), patch);
    return encoded;
  }

  LatentSpecs latents(const Settings& settings) const override {
    return {{"image", latent_shape(settings), patch}, {"depth", latent_shape(settings).with(1, 1), patch}};
  }

  // Guidance is off at low noise, and each guided token keeps the norm of its conditional velocity.
  Guidance guidance(const Settings& settings, float timestep) const override {
    if (timestep < guidance_until.of(settings).value_or(300)) return {};
    return {Model::guidance(settings, timestep).scale, [](const Tensor& guided, const Tensor& cond) {
              return guided * sqrt(row_sum(cond * cond) / row_sum(guided * guided));
            }};
  }

  int64_t depth(size_t /*transformer*/) const override { return layers; }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(parameters, offloader);
  }

  Tensor to_stored(const Latents& latents) const override {
    return concatenate(std::array{latents.at("image"), latents.at("depth")}, 1).select(2, 0);
  }

  Latents from_stored(const Tensor& stored, const LatentSpecs& /*specs*/) const override {
    return {{"image", stored.narrow(1, 0, 3).unsqueeze(2)}, {"depth", stored.narrow(1, 3, 1).unsqueeze(2)}};
  }

  const Vae& vae() const override { return vae_; }

  TrainingInfo training_info() const override {
    return {
        .conditioning = {{"text_embedding", {text_tokens, text_dim}}, {"reference_patches", {-1, 3 * patch * patch}}},
        .transformer = config_};
  }

  // The green channel stands in for the depth map.
  Latents encode_frames(std::span<const Picture> frames, const EncodeContext& context) const override {
    const Tensor image = encode_unscaled(frames, context);
    return {{"image", image}, {"depth", image.narrow(1, 1, 1)}};
  }

  Inputs inputs_of(std::span<const Picture> frames) const override {
    return {{"image", {frames[0]}}, {"style_image", {frames[0]}}};
  }

 private:
  Settings default_settings() const override {
    return {.height = 8, .width = 12, .num_frames = 1, .num_inference_steps = 5, .guidance_scale = 3};
  }
  SettingsTable own_options() const override { return duet_options(); }

  Config config_;
  PixelVae vae_;
};

// A family of the library has a line in models/registry.cpp in place of this.
const bool is_registered = [] {  // NOLINT(bugprone-throwing-static-initialization)
  register_family({.name = "Duet",
                   .pipelines = {"DuetPipeline"},
                   .open = [](const ModelFiles& files) { return std::make_unique<Duet>(files); },
                   .inputs = {style_image()},
                   .options = duet_options()});
  return true;
}();

}  // namespace
}  // namespace upslope::duet

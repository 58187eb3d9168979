#include "upslope/models/flux2/model.h"

#include <fmt/format.h>

#include <cmath>

#include "upslope/models/encoders/qwen/text_encoder.h"
#include "upslope/models/flux2/checkpoints.h"
#include "upslope/models/flux2/references.h"
#include "upslope/models/flux2/transformer.h"
#include "upslope/models/vae/autoencoder_kl.h"
#include "upslope/models/vae/latent_norm.h"
#include "upslope/nn/patches.h"

namespace upslope::flux2 {
namespace {

/// The text encoder's hidden states that lie side by side in a prompt's embedding.
constexpr std::array<int64_t, 3> text_states{9, 18, 27};

/// The logarithm of the shift, as Black Forest Labs fitted it to the number of tokens at 10 and at 200 steps.
double empirical_mu(double tokens, double steps) {
  const double at_10 = (8.73809524e-05 * tokens) + 1.89833333;
  const double at_200 = (0.00016927 * tokens) + 0.45666666;
  return tokens > 4300 ? at_200 : std::lerp(at_10, at_200, (steps - 10) / 190);
}

/// Returns the pictures that are encoded only as references: all but the one that a strength starts from.
std::span<const Picture> references_in(const Inputs& inputs, const Settings& settings) {
  return std::span(inputs.at("image")).subspan(settings.strength ? 1 : 0);
}

class Klein final : public Model {
 public:
  explicit Klein(const ModelFiles& files)
      : Model(files),
        is_distilled_(files.index().flag("is_distilled", false)),
        text_encoder_(files, open(files, "text_encoder")),
        prompt_layers_(text_encoder_.layers_for(text_states)),
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_config_(vae::KlConfig::read_flux2(files.config("vae"))),
        vae_(vae::open_kl_flux2(files.config("vae"), open(files, "vae"))) {
    open(files, "transformer");
    const Config config = files.config("transformer");
    config.require_equal("joint_attention_dim", transformer_.text_dim, std::ssize(text_states) * text_encoder_.width(),
                         "three times the hidden_size of text_encoder");
    config.require_equal("in_channels", transformer_.patch_dim, patch * patch * vae_->latent_channels(),
                         "four times the latent_channels of the vae");
  }

  Geometry geometry() const override {
    return {vae_->latent_channels(),  vae_->spatial_scale(),      0, patch, 1024,
            transformer_.sizes.heads, transformer_.sizes.head_dim};
  }

  std::vector<InputSpec> own_inputs() const override { return {{.name = "image", .most = 10}}; }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{.samples_posterior = false, .inpainting_strength = 0.8, .mask = ImageToImage::Mask::bilinear};
  }

  ImageSize size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const override {
    if (!inputs.contains("image")) return {settings.height, settings.width};
    for (const Picture& picture : references_in(inputs, settings)) require_usable_reference(picture, token_side());
    const ImageSize own = within_megapixel(inputs.at("image")[0]).rounded_down(token_side());
    // Inpainting always has its picture's size, as in diffusers.
    if (inputs.contains("mask")) return own;
    const bool is_resized_start = settings.strength && (given.height || given.width);
    return is_resized_start ? Model::size_for(given, inputs, settings) : given.or_else(own);
  }

  int64_t prompt_layers() const override { return prompt_layers_; }

  // The transformer attends to the padding too, so its rows are computed.
  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    const qwen::PromptTemplate chat{"<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"};
    const int64_t length = settings.max_sequence_length;
    const std::string limit = fmt::format("--max_sequence_length {}", length);
    std::vector<Tokens> texts;
    for (const std::string& prompt : prompts)
      texts.push_back(text_encoder_.tokenize(chat, prompt, length, limit, *context.listener));
    const qwen::EncodeOptions options{.hidden_states = std::vector(text_states.begin(), text_states.end()),
                                      .padded_length = length};
    std::vector<Conditioning> encoded;
    for (const qwen::EncodedText& text : text_encoder_(texts, options, context))
      encoded.push_back({{"text_embedding", text.states}});
    return encoded;
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    Conditioning encoded;
    int64_t references = 0;
    if (settings.strength) {
      Inputs start{{"image", {scaled_down(inputs.at("image")[0])}}};
      if (inputs.contains("mask")) start["mask"] = inputs.at("mask");
      encoded = Model::encode_inputs(start, settings, context);
      // The picture that is inpainted is also the first reference.
      if (inputs.contains("mask")) encoded[reference_key(references++)] = encoded.at(start_mean_key);
    }
    for (const Picture& picture : references_in(inputs, settings)) {
      const Picture reference = as_reference(picture, token_side());
      encoded[reference_key(references++)] = encode_unscaled({&reference, 1}, context);
    }
    return encoded;
  }

  // The noise is drawn with each patch folded into the channels.
  Latents draw_noise(const LatentSpecs& specs, Draws& draws) const override {
    const Segment image = specs[0].segment();
    const Tensor noise = draws.normal({1, image.patch_dim, image.tokens});
    return {{"image", nn::unpatchify(noise.transpose(1, 2), specs[0].shape, patch)}};
  }

  double default_shift(const Settings& settings) const override {
    if (!scheduler().dynamic) return Model::default_shift(settings);
    return std::exp(
        empirical_mu(static_cast<double>(latent_tokens(settings)), static_cast<double>(settings.num_inference_steps)));
  }

  Schedule whole_schedule(const Settings& settings) const override {
    return schedule_with(Schedule::Spacing::even, settings);
  }

  Guidance guidance(const Settings& settings, float timestep) const override {
    return is_distilled_ ? Guidance() : Model::guidance(settings, timestep);
  }

  int64_t depth(size_t /*transformer*/) const override {
    return transformer_.joint_layers + transformer_.single_layers;
  }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, parameters, offloader);
  }

  // Unlike other families' pipelines, these return the VAE's own latents, with the normalisation undone.
  Tensor to_stored(const Latents& latents) const override {
    const Tensor& image = latents.at("image");
    return contiguous(latent_norm(image.device()).denormalised(image).select(1, 0).permute({0, 3, 1, 2}));
  }
  Latents from_stored(const Tensor& stored, const LatentSpecs& specs) const override {
    const Tensor own = stored.reshape(specs[0].shape).permute({0, 2, 3, 4, 1});
    return {{"image", latent_norm(stored.device()).normalised(own)}};
  }

  const Vae& vae() const override { return *vae_; }

  TrainingInfo training_info() const override {
    return {.conditioning = {{"text_embedding", {default_settings().max_sequence_length, transformer_.text_dim}}},
            .control = {{"image", {{reference_key(0), {vae_->latent_channels(), 1, -1, -1}}}}},
            .lora_targets = {"to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj", "attn.to_out"}};
  }

  Conditioning encode_training_inputs(const Inputs& inputs, const Settings& /*settings*/,
                                      const EncodeContext& context) const override {
    if (inputs.empty()) return {};
    return {{reference_key(0), encode_unscaled(inputs.at("image"), context)}};
  }

 private:
  int64_t token_side() const { return patch * vae_->spatial_scale(); }

  vae::LatentNorm latent_norm(Device& device) const {
    return vae::LatentNorm::of(vae_config_, {weights("vae"), {&device, DType::f32}});
  }

  // diffusers takes 50 steps on any model. The published distilled ones, known by their width, are made for 4.
  Settings default_settings() const override {
    const int64_t width = transformer_.sizes.width();
    const bool is_published = width == 3072 || width == 4096;
    return {.height = 128 * vae_->spatial_scale(),
            .width = 128 * vae_->spatial_scale(),
            .num_frames = 1,
            .num_inference_steps = is_distilled_ && is_published ? 4 : 50,
            .guidance_scale = is_distilled_ ? 1.0 : 4.0,
            .max_sequence_length = 512};
  }

  void adapt_defaults(Settings& settings, const Inputs& inputs, const Arguments& /*given*/) const override {
    if (inputs.contains("mask") && !is_distilled_) settings.guidance_scale = 8;
  }

  void check_settings(Settings& settings, Listener& listener) const override {
    if (!is_distilled_) {
      Model::check_settings(settings, listener);
      return;
    }
    const auto warn_of = [&](Field flag) {
      listener.warn(Message::format("{} has no effect on a distilled FLUX.2 klein. Its base model is guided", flag));
    };
    if (settings.guidance_scale > 1) warn_of({"guidance_scale"});
    if (!settings.negative_prompt.empty()) warn_of({"negative_prompt"});
  }

  bool is_distilled_;
  qwen::TextEncoder text_encoder_;
  int64_t prompt_layers_;
  TransformerConfig transformer_;
  vae::KlConfig vae_config_;
  std::unique_ptr<Vae> vae_;
};

std::string real_configs(bool is_9b, bool is_distilled) {
  constexpr std::string_view of_4b =
      R"({"num_attention_heads": 24, "num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680})";
  constexpr std::string_view of_9b =
      R"({"num_attention_heads": 32, "num_layers": 8, "num_single_layers": 24, "joint_attention_dim": 12288})";
  return fmt::format(R"({{
    "index": {{"is_distilled": {}}},
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true}},
    "text_encoder": {}, "transformer": {}, "vae": {}}})",
                     is_distilled, is_9b ? qwen::qwen3_8b_config : qwen::qwen3_4b_config, is_9b ? of_9b : of_4b,
                     vae::flux2_real_config);
}

constexpr const char* small_configs = R"({
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true},
  "text_encoder": {"model_type": "qwen3", "vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8,
                   "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 27},
  "transformer": {"num_attention_heads": 1, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 48},
  "vae": {"block_out_channels": [8, 8, 16, 16], "layers_per_block": 1, "norm_num_groups": 4, "force_upcast": false}})";

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.patch_dim / (patch * patch),
          .out_channels = c.patch_dim / (patch * patch),
          .patch = patch,
          .heads = c.sizes.heads,
          .head_dim = c.sizes.head_dim,
          .depth = c.joint_layers + c.single_layers,
          .load = std::bind_front(load_transformer, c)};
}

}  // namespace

Family family() {
  return {.name = "FLUX.2 klein",
          .pipelines = {"Flux2KleinPipeline", "Flux2KleinInpaintPipeline"},
          .open = [](const ModelFiles& files) { return std::make_unique<Klein>(files); },
          .random = {{"klein-4b", real_configs(/*is_9b=*/false, /*is_distilled=*/true)},
                     {"klein-9b", real_configs(/*is_9b=*/true, /*is_distilled=*/true)},
                     {"klein-base-4b", real_configs(/*is_9b=*/false, /*is_distilled=*/false)},
                     {"klein-base-9b", real_configs(/*is_9b=*/true, /*is_distilled=*/false)},
                     {"small-klein", small_configs}},
          .checkpoints = checkpoint_tables(),
          .transformer_spec = spec_of};
}

}  // namespace upslope::flux2

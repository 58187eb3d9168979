#include "upslope/models/flux/model.h"

#include <fmt/format.h>

#include "upslope/models/encoders/clip/text_encoder.h"
#include "upslope/models/encoders/t5/encoder.h"
#include "upslope/models/flux/checkpoints.h"
#include "upslope/models/flux/transformer.h"
#include "upslope/models/vae/autoencoder_kl.h"
#include "upslope/nn/patches.h"

namespace upslope::flux {
namespace {

/// guidance_scale is an input of FLUX's transformer, so classifier-free guidance has a setting of its own.
constexpr FamilySetting<double> true_cfg_scale{"true_cfg_scale"};

void require_negative_prompt(const Arguments& arguments, const Settings& settings) {
  const double scale = true_cfg_scale.of(settings).value_or(1);
  const bool is_on = scale > 1 && scale <= 1000;
  require_option(!is_on || arguments.has("negative_prompt"),
                 "{} needs a {} to steer away from. Give one, which may be empty", Field{true_cfg_scale.name},
                 Field{"negative_prompt"});
}

SettingsTable flux_options() {
  return {{{.name = true_cfg_scale.name,
            .member = true_cfg_scale.member(),
            .help = "FLUX.1: the scale of classifier-free guidance against --negative_prompt",
            .limits = {{0, 1000}},
            .counterpart = "guidance_scale",
            .check = require_negative_prompt}}};
}

class Flux final : public Model {
 public:
  explicit Flux(const ModelFiles& files)
      : Model(files),
        clip_(files.tokenizer("tokenizer"), files.config("text_encoder"), open(files, "text_encoder"),
              clip::TextEncoder::Pooling::plain),
        t5_{files.tokenizer("tokenizer_2"), t5::EncoderConfig::read(files.config("text_encoder_2")),
            &open(files, "text_encoder_2")},
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_(vae::open_kl(files.config("vae"), open(files, "vae"))) {
    open(files, "transformer");
    const Config config = files.config("transformer");
    config.require_equal("joint_attention_dim", transformer_.text_dim, t5_.config.width,
                         "the d_model of text_encoder_2");
    config.require_equal("pooled_projection_dim", transformer_.pooled_dim, clip_.width(),
                         "the hidden_size of text_encoder");
    config.require_equal("in_channels", transformer_.patch_dim, patch * patch * vae_->latent_channels(),
                         "four times the latent_channels of the vae");
  }

  Geometry geometry() const override {
    return {vae_->latent_channels(),  vae_->spatial_scale(),      0, patch, 1024,
            transformer_.sizes.heads, transformer_.sizes.head_dim};
  }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{.size = ImageToImage::Size::of_model, .discards_a_draw = true};
  }

  int64_t prompt_layers() const override { return clip_.layers() + t5_.config.layers; }

  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    const auto clip = clip_(prompts, context);
    const auto t5 = t5_(prompts, settings.max_sequence_length, t5::TextEncoder::Padding::attended, context);
    std::vector<Conditioning> encoded(prompts.size());
    for (size_t i = 0; i < prompts.size(); ++i) {
      encoded[i] = {{"text_embedding", t5[i]}, {"pooled_projection", clip[i].pooled}};
    }
    return encoded;
  }

  Schedule whole_schedule(const Settings& settings) const override {
    return schedule_with(Schedule::Spacing::even, settings);
  }

  Guidance guidance(const Settings& settings, float /*timestep*/) const override {
    return {static_cast<float>(std::max(true_cfg_scale.of(settings).value_or(1), 1.0))};
  }

  // The coefficients are those that TeaCache's authors fitted to the real FLUX.1-dev.
  TeaCacheFit teacache() const override {
    if (transformer_.sizes.width() != 3072) return {};
    return {{498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861}, 0.25};
  }

  int64_t depth(size_t /*transformer*/) const override {
    return transformer_.joint_layers + transformer_.single_layers;
  }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, parameters, offloader);
  }

  Tensor to_stored(const Latents& latents) const override { return nn::patchify(latents.at("image"), patch); }
  Latents from_stored(const Tensor& stored, const LatentSpecs& specs) const override {
    return {{"image", nn::unpatchify(stored, specs[0].shape, patch)}};
  }

  const Vae& vae() const override { return *vae_; }

 private:
  Settings default_settings() const override {
    const bool is_dev = transformer_.takes_guidance;
    return {.height = 1024,
            .width = 1024,
            .num_frames = 1,
            .num_inference_steps = is_dev ? 28 : 4,
            .guidance_scale = is_dev ? 3.5 : 0,
            .max_sequence_length = is_dev ? 512 : 256};
  }

  void adapt_defaults(Settings& settings, const Inputs& /*inputs*/, const Arguments& /*given*/) const override {
    if (settings.strength && transformer_.takes_guidance) settings.guidance_scale = 7;
  }

  SettingsTable own_options() const override { return flux_options(); }

  void check_settings(Settings& settings, Listener& listener) const override {
    constexpr Field true_cfg{true_cfg_scale.name};
    constexpr Field negative_prompt{"negative_prompt"};
    require_option(transformer_.takes_guidance || settings.guidance_scale <= 1,
                   "{} {} cannot be used: FLUX.1-schnell has no such input. Leave it out, or give {} and {}",
                   Field{"guidance_scale"}, settings.guidance_scale, true_cfg, negative_prompt);
    if (!is_guided(settings) && !settings.negative_prompt.empty()) {
      listener.warn(Message::format("{} has no effect on FLUX unless {} is above 1", negative_prompt, true_cfg));
    }
  }

  clip::TextEncoder clip_;
  t5::TextEncoder t5_;
  TransformerConfig transformer_;
  std::unique_ptr<Vae> vae_;
};

std::string real_configs(bool is_dev) {
  return fmt::format(R"({{
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": {0}}},
    "text_encoder": {{"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}},
    "text_encoder_2": {1},
    "transformer": {{"num_layers": 19, "num_single_layers": 38, "guidance_embeds": {0}}},
    "vae": {2}}})",
                     is_dev, t5::xxl_config, vae::real_config);
}

constexpr const char* small_configs = R"({
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler"},
  "text_encoder": {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1},
  "text_encoder_2": {"vocab_size": 128, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 1},
  "transformer": {"num_attention_heads": 1, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 16,
                  "pooled_projection_dim": 16},
  "vae": {"latent_channels": 16, "block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "force_upcast": false}})";

}  // namespace

Family family() {
  return {.name = "FLUX.1",
          .pipelines = {"FluxPipeline"},
          .open = [](const ModelFiles& files) { return std::make_unique<Flux>(files); },
          .options = flux_options(),
          .random = {{"flux-dev", real_configs(true)},
                     {"flux-schnell", real_configs(false)},
                     {"small-flux", small_configs}},
          .checkpoints = checkpoint_tables()};
}

}  // namespace upslope::flux

#include "upslope/models/sd3/model.h"

#include <fmt/format.h>

#include "upslope/core/copy.h"
#include "upslope/models/encoders/clip/text_encoder.h"
#include "upslope/models/encoders/t5/encoder.h"
#include "upslope/models/sd3/checkpoints.h"
#include "upslope/models/sd3/transformer.h"
#include "upslope/models/vae/autoencoder_kl.h"
#include "upslope/models/vae/config.h"
#include "upslope/ops/elementwise.h"

namespace upslope::sd3 {
namespace {

class StableDiffusion3 final : public Model {
 public:
  explicit StableDiffusion3(const ModelFiles& files)
      : Model(files),
        clip_l_(open_clip(files, "")),
        clip_g_(open_clip(files, "_2")),
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_(vae::open_kl(files.config("vae"), open(files, "vae"))),
        has_default_strength_(files.index().text("_class_name", "") == "StableDiffusion3Img2ImgPipeline") {
    // The two CLIPs' outputs are concatenated token by token, so a Long-CLIP is limited to the other's length.
    clip_l_.limit_tokens(clip_g_.tokens());
    clip_g_.limit_tokens(clip_l_.tokens());
    open(files, "transformer");
    const Config config = files.config("transformer");
    if (files.has("text_encoder_3")) {
      t5_ = {files.tokenizer("tokenizer_3"), t5::EncoderConfig::read(files.config("text_encoder_3")),
             &open(files, "text_encoder_3")};
      config.require_equal("joint_attention_dim", transformer_.text_dim, t5_->config.width,
                           "the d_model of text_encoder_3");
    }
    config.require(transformer_.text_dim >= clip_l_.width() + clip_g_.width(), "joint_attention_dim",
                   "at least the hidden_size of both CLIP encoders together");
    config.require_equal("pooled_projection_dim", transformer_.pooled_dim,
                         clip_l_.pooled_width() + clip_g_.pooled_width(),
                         "the projection_dim of both CLIP encoders together");
    config.require_equal("in_channels", transformer_.channels, vae_->latent_channels(),
                         "the latent_channels of the vae");
    sample_size_ = config.size("sample_size", sample_size_);
    const vae::KlConfig kl = vae::KlConfig::read(files.config("vae"));
    normalised_shift_ = kl.shift * kl.scale;
  }

  Geometry geometry() const override {
    return {vae_->latent_channels(),  vae_->spatial_scale(),      0, transformer_.patch, transformer_.positions,
            transformer_.sizes.heads, transformer_.sizes.head_dim};
  }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{.size = ImageToImage::Size::of_model, .discards_a_draw = true};
  }

  int64_t prompt_layers() const override {
    return clip_l_.layers() + clip_g_.layers() + (t5_ ? t5_->config.layers : 0);
  }

  // Concatenates both CLIPs' outputs along the channels, and T5's after them along the tokens. Zeros pad the channels,
  // and stand in for a T5 that is left out.
  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    const int64_t rows = settings.max_sequence_length;
    const auto l = clip_l_(prompts, context);
    const auto g = clip_g_(prompts, context);
    const auto t5 = t5_ ? (*t5_)(prompts, rows, t5::TextEncoder::Padding::attended, context) : std::vector<Tensor>();
    std::vector<Conditioning> encoded;
    for (size_t i = 0; i < prompts.size(); ++i) {
      const Tensor clips = concatenate(std::array{l[i].hidden_states, g[i].hidden_states}, 2);
      const Tensor tokens = zeros({{1, clips.size(1) + rows, transformer_.text_dim}, DType::f32}, clips.device());
      copy(clips, tokens.narrow(1, 0, clips.size(1)).narrow(2, 0, clips.size(2)));
      if (t5_) copy(t5[i], tokens.narrow(1, clips.size(1), rows));
      encoded.push_back(
          {{"text_embedding", tokens}, {"pooled_projection", concatenate(std::array{l[i].pooled, g[i].pooled}, 1)}});
    }
    return encoded;
  }

  int64_t depth(size_t /*transformer*/) const override { return transformer_.layers; }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, parameters, offloader);
  }

  // diffusers' inpainting pipeline alone decodes without the VAE's shift_factor.
  Tensor to_decoded(const Latents& whole, const Settings& settings) const override {
    return settings.count_of("mask") > 0 ? whole.at("image") + -normalised_shift_ : whole.at("image");
  }

  const Vae& vae() const override { return *vae_; }

  TrainingInfo training_info() const override {
    const int64_t tokens = clip_l_.tokens() + default_settings().max_sequence_length;
    return {.conditioning = {{"text_embedding", {tokens, transformer_.text_dim}},
                             {"pooled_projection", {transformer_.pooled_dim}}},
            .lora_targets = mmdit::attention_layers(),
            .has_logit_normal_timesteps = true};
  }

 private:
  clip::TextEncoder open_clip(const ModelFiles& files, const std::string& suffix) {
    return {files.tokenizer("tokenizer" + suffix), files.config("text_encoder" + suffix),
            open(files, "text_encoder" + suffix), clip::TextEncoder::Pooling::projected};
  }

  // The defaults come from each model's card.
  Settings default_settings() const override {
    Settings settings{.height = 1024,
                      .width = 1024,
                      .num_frames = 1,
                      .num_inference_steps = 28,
                      .guidance_scale = 7,
                      .max_sequence_length = 256};
    if (transformer_.sizes.has_qk_norm) settings.guidance_scale = 3.5;
    if (!transformer_.dual_attention_layers.empty()) {
      settings.num_inference_steps = 40;
      settings.guidance_scale = 4.5;
    }
    return settings;
  }

  // These are the defaults of diffusers' image-to-image and inpainting pipelines.
  void adapt_defaults(Settings& settings, const Inputs& inputs, const Arguments& /*given*/) const override {
    if (has_default_strength_ && inputs.contains("image") && !settings.strength) settings.strength = 0.6;
    if (!settings.strength) return;
    settings.height = settings.width = sample_size_ * vae_->spatial_scale();
    settings.num_inference_steps = 50;
    settings.guidance_scale = 7;
  }

  clip::TextEncoder clip_l_;
  clip::TextEncoder clip_g_;
  std::optional<t5::TextEncoder> t5_;
  TransformerConfig transformer_;
  std::unique_ptr<Vae> vae_;
  bool has_default_strength_;
  int64_t sample_size_ = 128;
  float normalised_shift_ = 0;  // This is the VAE's shift_factor, on the scale of the transformer's latents.
};

std::string real_configs(std::string_view transformer) {
  return fmt::format(R"({{
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3}},
    "text_encoder": {{"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12,
                     "projection_dim": 768}},
    "text_encoder_2": {{"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20,
                       "num_hidden_layers": 32, "projection_dim": 1280, "hidden_act": "gelu"}},
    "text_encoder_3": {},
    "transformer": {{"pos_embed_max_size": 192, {}}},
    "vae": {}}})",
                     t5::xxl_config, transformer, vae::real_config);
}

constexpr const char* small_configs = R"({
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler"},
  "text_encoder": {"vocab_size": 128, "hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1, "projection_dim": 5},
  "text_encoder_2": {"vocab_size": 128, "hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1,
                     "projection_dim": 6, "hidden_act": "gelu"},
  "transformer": {"num_attention_heads": 1, "num_layers": 2, "joint_attention_dim": 19, "pooled_projection_dim": 11,
                  "pos_embed_max_size": 7, "qk_norm": "rms_norm", "dual_attention_layers": [0]},
  "vae": {"latent_channels": 16, "block_out_channels": [3, 3, 6, 6], "norm_num_groups": 3}})";

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.channels,
          .out_channels = c.channels,
          .patch = c.patch,
          .heads = c.sizes.heads,
          .head_dim = c.sizes.head_dim,
          .depth = c.layers,
          .load = std::bind_front(load_transformer, c),
          .most_patches = c.positions};
}

}  // namespace

Family family() {
  return {
      .name = "SD3",
      .pipelines = {"StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline", "StableDiffusion3InpaintPipeline"},
      .open = [](const ModelFiles& files) { return std::make_unique<StableDiffusion3>(files); },
      .random = {{"sd3-medium", real_configs(R"("num_attention_heads": 24, "num_layers": 24)")},
                 {"sd3.5-large", real_configs(R"("num_attention_heads": 38, "num_layers": 38, "qk_norm": "rms_norm")")},
                 {"small-sd3", small_configs}},
      .checkpoints = checkpoint_tables(),
      .transformer_spec = spec_of};
}

}  // namespace upslope::sd3

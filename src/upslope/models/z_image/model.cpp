#include "upslope/models/z_image/model.h"

#include <fmt/format.h>

#include "upslope/models/encoders/qwen/text_encoder.h"
#include "upslope/models/vae/autoencoder_kl.h"
#include "upslope/models/z_image/checkpoints.h"
#include "upslope/models/z_image/transformer.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::z_image {
namespace {

constexpr const char* image_to_image_pipeline = "ZImageImg2ImgPipeline";
constexpr std::array<int64_t, 1> text_hidden_states{-2};

constexpr FamilySetting<bool> cfg_normalization{"cfg_normalization"};
constexpr FamilySetting<double> cfg_truncation{"cfg_truncation"};

SettingsTable z_image_options() {
  return {{{.name = cfg_normalization.name,
            .member = cfg_normalization.member(),
            .help = "Z-Image: keep the guided velocity's norm within that of the prompt's own"},
           {.name = cfg_truncation.name,
            .member = cfg_truncation.member(),
            .help = "Z-Image: turn guidance off after this time, which runs from 0 at pure noise to 1",
            .limits = {{0, 1}}}}};
}

/// Scales `guided` down to the norm of `cond`, if its own is larger. Each norm spans the whole picture.
Tensor within_norm_of(const Tensor& guided, const Tensor& cond) {
  const auto squared_norm = [](const Tensor& x) { return row_sum(row_sum(x * x).flatten(0, -1)); };
  return guided * clamp(sqrt(squared_norm(cond) / squared_norm(guided)), 0, 1);
}

class ZImage final : public Model {
 public:
  explicit ZImage(const ModelFiles& files)
      : Model(files),
        text_encoder_(files, open(files, "text_encoder")),
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_(vae::open_kl(files.config("vae"), open(files, "vae"))),
        is_image_to_image_(files.index().text("_class_name", "") == image_to_image_pipeline) {
    open(files, "transformer");
    const Config config = files.config("transformer");
    config.require_equal("cap_feat_dim", transformer_.text_dim, text_encoder_.width(),
                         "the hidden_size of text_encoder");
    config.require_equal("in_channels", transformer_.channels, vae_->latent_channels(),
                         "the latent_channels of the vae");
  }

  Geometry geometry() const override {
    return {.channels = vae_->latent_channels(),
            .spatial_scale = vae_->spatial_scale(),
            .temporal_scale = 0,
            .patch = patch,
            .most_patches = transformer_.most_patches,
            .heads = transformer_.heads,
            .head_dim = transformer_.head_dim()};
  }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{.size = ImageToImage::Size::of_picture, .inpainting_strength = 1, .discards_a_draw = true};
  }

  int64_t prompt_layers() const override { return text_encoder_.layers_for(text_hidden_states); }

  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    const qwen::PromptTemplate chat{"<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"};
    const std::string limit = fmt::format("--max_sequence_length {}", settings.max_sequence_length);
    std::vector<Tokens> texts;
    for (const std::string& prompt : prompts) {
      texts.push_back(text_encoder_.tokenize(chat, prompt, settings.max_sequence_length, limit, *context.listener));
    }
    const qwen::EncodeOptions options{.hidden_states = {text_hidden_states[0]}};
    std::vector<Conditioning> encoded;
    for (const qwen::EncodedText& text : text_encoder_(texts, options, context)) {
      encoded.push_back({{"text_embedding", text.states}});
    }
    return encoded;
  }

  Schedule whole_schedule(const Settings& settings) const override {
    return schedule_with(Schedule::Spacing::even, settings);
  }

  /// Z-Image's velocity is cond + guidance_scale * (cond - uncond), so only 0 turns guidance off.
  Guidance guidance(const Settings& settings, float timestep) const override {
    if (time_at(timestep) > cfg_truncation.of(settings).value_or(1)) return {};
    const auto scale = static_cast<float>(1 + settings.guidance_scale);
    if (!cfg_normalization.of(settings).value_or(false)) return {scale};
    return {scale, [tokens = latent_tokens(settings)](const Tensor& guided, const Tensor& cond) {
              require_option(cond.size(1) == tokens,
                             "{} needs the whole picture at once, which Ulysses, ring attention and PipeFusion split. "
                             "Leave it out, or use CFG or tensor parallelism",
                             Field{cfg_normalization.name});
              return within_norm_of(guided, cond);
            }};
  }

  bool overflows_fp16() const override { return true; }

  int64_t depth(size_t /*transformer*/) const override { return transformer_.depth(); }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, parameters, offloader);
  }

  const Vae& vae() const override { return *vae_; }

  TrainingInfo training_info() const override {
    return {.conditioning = {{"text_embedding", {-1, transformer_.text_dim}}}};
  }

 private:
  /// The published models have the same transformer config, but Turbo's scheduler shifts by 3 and Z-Image's by 6.
  bool is_turbo() const {
    return transformer_.width == 3840 && transformer_.layers == 30 && scheduler().shift == 3 && !scheduler().dynamic;
  }

  Settings default_settings() const override {
    return {.height = 1024,
            .width = 1024,
            .num_frames = 1,
            .num_inference_steps = is_turbo() ? 8 : 50,
            .guidance_scale = is_turbo() ? 0.0 : 5.0,
            .max_sequence_length = 512};
  }

  void adapt_defaults(Settings& settings, const Inputs& inputs, const Arguments& /*given*/) const override {
    if (is_image_to_image_ && inputs.contains("image") && !settings.strength) settings.strength = 0.6;
  }

  SettingsTable own_options() const override { return z_image_options(); }

  void check_settings(Settings& settings, Listener& listener) const override {
    if (is_guided(settings)) return;
    const bool is_off = settings.guidance_scale == 0;
    const auto warn_if = [&](bool is_given, Field flag) {
      if (!is_given) return;
      listener.warn(is_off ? Message::format("{} has no effect unless {} is above 0", flag, Field{"guidance_scale"})
                           : Message::format("{} has no effect, since {} leaves no guided step", flag,
                                             Field{cfg_truncation.name}));
    };
    warn_if(!is_off, {"guidance_scale"});
    warn_if(!settings.negative_prompt.empty(), {"negative_prompt"});
    warn_if(cfg_normalization.of(settings).value_or(false), {cfg_normalization.name});
    warn_if(is_off && cfg_truncation.of(settings).value_or(1) < 1, {cfg_truncation.name});
  }

  qwen::TextEncoder text_encoder_;
  TransformerConfig transformer_;
  std::unique_ptr<Vae> vae_;
  bool is_image_to_image_;  // The index names the pipeline that has a default strength.
};

std::string real_configs(int shift) {
  return fmt::format(R"({{
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": {}}},
    "text_encoder": {},
    "transformer": {{"n_layers": 30}},
    "vae": {}}})",
                     shift, qwen::qwen3_4b_config, vae::real_config);
}

constexpr const char* small_configs = R"({
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3},
  "text_encoder": {"model_type": "qwen3", "vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8,
                   "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2},
  "transformer": {"dim": 192, "n_heads": 3, "n_layers": 1, "n_refiner_layers": 1, "cap_feat_dim": 16,
                  "axes_dims": [16, 24, 24]},
  "vae": {"latent_channels": 16, "block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "force_upcast": false}})";

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.channels,
          .out_channels = c.channels,
          .patch = patch,
          .heads = c.heads,
          .head_dim = c.head_dim(),
          .depth = c.depth(),
          .load = std::bind_front(load_transformer, c),
          .most_patches = c.most_patches,
          .overflows_fp16 = true};
}

}  // namespace

Family family() {
  return {
      .name = "Z-Image",
      .pipelines = {"ZImagePipeline", image_to_image_pipeline, "ZImageInpaintPipeline"},
      .open = [](const ModelFiles& files) { return std::make_unique<ZImage>(files); },
      .options = z_image_options(),
      .random = {{"z-image", real_configs(6)}, {"z-image-turbo", real_configs(3)}, {"small-z-image", small_configs}},
      .checkpoints = checkpoint_tables(),
      .transformer_spec = spec_of};
}

}  // namespace upslope::z_image

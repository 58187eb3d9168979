#include "upslope/models/qwen_image/model.h"

#include <fmt/format.h>

#include "upslope/models/encoders/qwen/text_encoder.h"
#include "upslope/models/qwen_image/checkpoints.h"
#include "upslope/models/qwen_image/magcache_tables.h"
#include "upslope/models/qwen_image/transformer.h"
#include "upslope/models/true_cfg.h"
#include "upslope/models/vae/causal/autoencoder.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"

namespace upslope::qwen_image {
namespace {

SettingsTable guidance_options() { return true_cfg_option("Qwen-Image"); }

/// Gives each token of the guided velocity the norm that it has in the conditional one.
Tensor with_norms_of(const Tensor& guided, const Tensor& cond) {
  return guided * sqrt(row_sum(cond * cond) / row_sum(guided * guided));
}

/// The models were trained with these system turns. `tokens` counts those before the user's text.
struct SystemTurn {
  const char* text;
  int64_t tokens;

  qwen::PromptTemplate around(std::string_view pictures) const {
    return {fmt::format("<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}", text, pictures),
            "<|im_end|>\n<|im_start|>assistant\n"};
  }
};

constexpr SystemTurn describing{
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:",
    34};
constexpr SystemTurn editing{
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain how "
    "the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate.",
    64};

constexpr int64_t usual_text_tokens = 512;
constexpr int64_t most_text_tokens = 1024;

/// QwenImagePipeline, and its image-to-image and inpainting forms.
class QwenImage : public Model {
 public:
  explicit QwenImage(const ModelFiles& files)
      : Model(files),
        encoder_(files, open(files, "text_encoder")),
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_(vae::causal::Kind::qwen_image, files.config("vae"), open(files, "vae")) {
    open(files, "transformer");
    const Config config = files.config("transformer");
    config.require_equal("joint_attention_dim", transformer_.text_dim, encoder_.width(),
                         "the hidden_size of text_encoder");
    config.require_equal("in_channels", transformer_.patch_dim, patch * patch * vae_.latent_channels(),
                         "four times the z_dim of the vae");
  }

  Geometry geometry() const override {
    return {vae_.latent_channels(),   vae_.spatial_scale(),       0, patch, 4096,
            transformer_.sizes.heads, transformer_.sizes.head_dim};
  }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{.size = ImageToImage::Size::of_model, .discards_a_draw = true};
  }

  int64_t prompt_layers() const override { return encoder_.layers_for(qwen::EncodeOptions().hidden_states); }

  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    return encode_texts(prompts, describing.around(""), describing.tokens + settings.max_sequence_length,
                        {.dropped = describing.tokens}, context);
  }

  Guidance guidance(const Settings& settings, float /*timestep*/) const override {
    return {true_cfg_of(settings), with_norms_of};
  }

  bool overflows_fp16() const override { return true; }
  std::optional<MagCacheTable> magcache(const Settings& /*settings*/) const override {
    return has_published_size() ? std::optional(magcache_text_to_image()) : std::nullopt;
  }

  int64_t depth(size_t /*transformer*/) const override { return transformer_.layers; }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, parameters, offloader);
  }

  const Vae& vae() const override { return vae_; }

  TrainingInfo training_info() const override { return {.conditioning = {{text_key, {-1, transformer_.text_dim}}}}; }

 protected:
  const qwen::TextEncoder& encoder() const { return encoder_; }
  bool has_published_size() const { return transformer_.sizes.width() == 3072 && transformer_.layers == 60; }

  /// Encodes each prompt in its template, of which together at most `most` tokens are kept.
  std::vector<Conditioning> encode_texts(std::span<const std::string> prompts, const qwen::PromptTemplate& around,
                                         int64_t most, const qwen::EncodeOptions& options,
                                         const EncodeContext& context) const {
    const std::string limit = fmt::format("--max_sequence_length {}", most - options.dropped);
    std::vector<Tokens> texts;
    for (const std::string& prompt : prompts)
      texts.push_back(encoder_.tokenize(around, prompt, most, limit, *context.listener));
    std::vector<Conditioning> encoded;
    for (const qwen::EncodedText& text : encoder_(texts, options, context))
      encoded.push_back({{text_key, text.states}});
    return encoded;
  }

  // A fixed shift replaces the whole dynamic schedule, with its stretch to shift_terminal. The Lightning LoRAs were
  // distilled without that stretch, which would move the last of their 4 steps from sigma 0.5 to 0.02.
  Schedule whole_schedule(const Settings& settings) const override {
    SchedulerConfig config = scheduler(settings);
    if (!settings.timesteps.empty()) return Schedule::through(config, settings.timesteps);
    if (config.dynamic && config.shift != default_shift(settings)) config.shift_terminal.reset();
    return Schedule::of(config, settings.num_inference_steps, Schedule::Spacing::even);
  }

  void check_settings(Settings& settings, Listener& listener) const override {
    require_option(settings.max_sequence_length <= most_text_tokens,
                   "{} {} is past this model's limit. Give at most {}", Field{"max_sequence_length"},
                   settings.max_sequence_length, most_text_tokens);
    if (settings.guidance_scale > 1) {
      listener.warn(Message::format("{} has no effect on Qwen-Image, which is guided by {} and {}",
                                    Field{"guidance_scale"}, Field{true_cfg_scale.name}, Field{"negative_prompt"}));
    }
    check_true_cfg(settings, "Qwen-Image", listener);
  }

 private:
  Settings default_settings() const override {
    const int64_t side = 128 * vae_.spatial_scale();
    return {.height = side,
            .width = side,
            .num_frames = 1,
            .num_inference_steps = 50,
            .guidance_scale = 0,
            .max_sequence_length = usual_text_tokens};
  }

  // Any negative prompt turns guidance on, even an empty one. A job's record cannot tell that from none, so it must
  // have the scale of an unguided job too.
  void adapt_defaults(Settings& settings, const Inputs& /*inputs*/, const Arguments& given) const override {
    true_cfg_scale.set(settings, given.has("negative_prompt") ? 4 : 1);
  }

  bool packs_latents() const override { return true; }
  SettingsTable own_options() const override { return guidance_options(); }

  qwen::TextEncoder encoder_;
  TransformerConfig transformer_;
  vae::causal::Autoencoder vae_;
};

/// QwenImageEditPipeline and QwenImageEditPlusPipeline. Each picture enters twice: the text encoder looks at it, and
/// its latents follow the image's in the transformer's sequence. Only the Plus pipeline takes several.
class QwenImageEdit final : public QwenImage {
 public:
  QwenImageEdit(const ModelFiles& files, bool is_plus) : QwenImage(files), is_plus_(is_plus) {}

  std::optional<MagCacheTable> magcache(const Settings& /*settings*/) const override {
    return has_published_size() && !is_plus_ ? std::optional(magcache_edit()) : std::nullopt;
  }

  std::vector<InputSpec> own_inputs() const override {
    return {{.name = "image", .is_required = true, .most = is_plus_ ? 10U : 1U, .is_in_prompt = true}};
  }

  std::optional<ImageToImage> image_to_image() const override { return ImageToImage{.discards_a_draw = true}; }

  ImageSize size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const override {
    const std::vector<Picture>& pictures = inputs.at("image");
    const ImageSize size = scaled(settings.strength ? pictures.front() : pictures.back(), megapixel);
    return start_is_reference(settings) ? size : given.or_else(size);
  }

  int64_t prompt_layers() const override { return QwenImage::prompt_layers() + encoder().vision_layers(); }

  int64_t most_prompt_tokens(const Settings& settings) const override {
    return std::max(settings.max_sequence_length, encoder().longest_prompt(settings));
  }

  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                           const Settings& /*settings*/, const EncodeContext& context) const override {
    std::vector<Picture> seen;
    std::string places;
    for (const Picture& picture : inputs.at("image")) {
      const ImageSize size = scaled(picture, is_plus_ ? int64_t{384} * 384 : megapixel);
      seen.push_back(resize(picture, size.height, size.width, Resampling::lanczos));
      if (is_plus_) places += fmt::format("Picture {}: ", seen.size());
      places += "<|vision_start|><|image_pad|><|vision_end|>";
    }
    return encode_texts(prompts, editing.around(places), INT64_MAX, {.dropped = editing.tokens, .pictures = seen},
                        context);
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    Conditioning encoded = Model::encode_inputs(inputs, settings, context);
    if (start_is_reference(settings)) return encoded;
    const std::span pictures(inputs.at("image"));
    for (size_t i = 0; i < pictures.size(); ++i) {
      const ImageSize size = scaled(pictures[i], megapixel).rounded_down(patch * vae().spatial_scale());
      encoded[reference_key(i)] = encode(pictures.subspan(i, 1), size, context).mean;
    }
    return encoded;
  }

  InitLatents init_latents(const Conditioning& encoded, const Settings& settings, Draws& draws) const override {
    InitLatents init = Model::init_latents(encoded, settings, draws);
    if (start_is_reference(settings)) init.conditioning[reference_key(0)] = init.clean.at("image");
    return init;
  }

  TrainingInfo training_info() const override {
    TrainingInfo info = QwenImage::training_info();
    info.control = {"image", {{reference_key(0), {vae().latent_channels(), 1, -1, -1}}}};
    return info;
  }

  Conditioning encode_training_inputs(const Inputs& inputs, const Settings& /*settings*/,
                                      const EncodeContext& context) const override {
    return {{reference_key(0), encode_unscaled(inputs.at("image"), context)}};
  }

 protected:
  void check_settings(Settings& settings, Listener& listener) const override {
    QwenImage::check_settings(settings, listener);
    if (settings.max_sequence_length == usual_text_tokens) return;
    listener.warn(
        Message::format("{} has no effect: Qwen-Image-Edit reads the whole prompt", Field{"max_sequence_length"}));
  }

 private:
  static constexpr int64_t megapixel = int64_t{1024} * 1024;

  static ImageSize scaled(const Picture& picture, int64_t area) { return ImageSize::of(picture).with_area(area, 32); }

  /// QwenImageEditInpaintPipeline samples the picture's latents once, as both the start and the reference.
  bool start_is_reference(const Settings& settings) const { return !is_plus_ && settings.strength; }

  bool is_plus_;
};

std::unique_ptr<Model> open_pipeline(const ModelFiles& files) {
  const std::string pipeline = files.index().text("_class_name", "QwenImagePipeline");
  if (pipeline == "QwenImagePipeline") return std::make_unique<QwenImage>(files);
  return std::make_unique<QwenImageEdit>(files, pipeline == "QwenImageEditPlusPipeline");
}

std::string real_configs(bool edits) {
  return fmt::format(R"({{
    "index": {{"_class_name": "{}"}},
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true,
                   "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}},
    "text_encoder": {},
    "transformer": {{"num_layers": 60, "zero_cond_t": {}}},
    "vae": {}}})",
                     edits ? "QwenImageEditPlusPipeline" : "QwenImagePipeline", qwen::qwen2_5_vl_7b_config, edits,
                     vae::causal::real_config);
}

constexpr const char* small_configs = R"({
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler"},
  "text_encoder": {"model_type": "qwen2_5_vl", "vocab_size": 128, "hidden_size": 16, "intermediate_size": 24,
                   "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
                   "rope_parameters": {"mrope_section": [2, 1, 1]}},
  "transformer": {"num_attention_heads": 1, "num_layers": 2, "joint_attention_dim": 16},
  "vae": {"base_dim": 4, "num_res_blocks": 1}})";

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.patch_dim / (patch * patch),
          .out_channels = c.patch_dim / (patch * patch),
          .patch = patch,
          .heads = c.sizes.heads,
          .head_dim = c.sizes.head_dim,
          .depth = c.layers,
          .load = std::bind_front(load_transformer, c),
          .most_patches = 4096,
          .overflows_fp16 = true};
}

}  // namespace

Family family() {
  return {.name = "Qwen-Image",
          .pipelines = {"QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"},
          .open = open_pipeline,
          .options = guidance_options(),
          .random = {{"qwen-image", real_configs(false)},
                     {"qwen-image-edit", real_configs(true)},
                     {"small-qwen-image", small_configs}},
          .checkpoints = checkpoint_tables(),
          .transformer_spec = spec_of};
}

}  // namespace upslope::qwen_image

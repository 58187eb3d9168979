#include "upslope/models/wan/model.h"

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/io/text/prompt.h"
#include "upslope/models/encoders/clip/image_encoder.h"
#include "upslope/models/encoders/t5/encoder.h"
#include "upslope/models/vae/causal/autoencoder.h"
#include "upslope/models/wan/architectures.h"
#include "upslope/models/wan/checkpoints.h"
#include "upslope/models/wan/conditions.h"
#include "upslope/models/wan/magcache_tables.h"
#include "upslope/models/wan/options.h"
#include "upslope/models/wan/random_models.h"
#include "upslope/models/wan/transformer.h"

namespace upslope::wan {
namespace {

/// The low-noise transformer takes every step where it is alone. The high-noise one cannot finish a clip, so it is
/// alone only where the index says so.
std::vector<std::string> transformer_names_of(const ModelFiles& files) {
  const Config index = files.index();
  if (!files.has("transformer") && files.has("transformer_2")) return {"transformer_2"};
  if (index.number("boundary_ratio", 0) == 0) return {"transformer"};
  require_input(files.has("transformer_2"),
                "{} has a boundary_ratio, but its transformer_2 is missing. Give --transformer_2 FILE, or "
                "--transformer_2 none to take every step with the first",
                index.origin());
  return {"transformer", "transformer_2"};
}

class Wan final : public Model {
 public:
  explicit Wan(const ModelFiles& files)
      : Model(files),
        t5_{files.tokenizer("tokenizer"), t5::EncoderConfig::read(files.config("text_encoder")),
            &open(files, "text_encoder")},
        vae_{vae::causal::Kind::wan, files.config("vae"), open(files, "vae")},
        transformer_names_(transformer_names_of(files)),
        stored_config_(with_class_name(files.config(transformer_names_[0]))) {
    const Config index = files.index();
    takes_first_frame_ = index.flag("expand_timesteps", false);
    is_distilled_ = index.text("_class_name", "") == "WanDMDPipeline";
    is_mixture_ = index.has("boundary_ratio") || transformer_names_[0] == "transformer_2";
    if (transformer_names_.size() == 2) {
      boundary_ = index.positive("boundary_ratio", 1) * static_cast<double>(scheduler().train_timesteps);
    }
    for (const std::string& component : transformer_names_) {
      open(files, component);
      add_transformer(files.config(component));
    }
    if (const int64_t width = transformers_[0].image_dim; width > 0) {
      WeightSource& weights = open(files, "image_encoder");
      clip_.emplace(files.config("image_processor"), files.config("image_encoder"), weights);
      stored_config_.require_equal("image_dim", width, clip_->width(), "the hidden_size of the image_encoder");
    }
    if (needs_last_image()) {
      const Config clip = files.config("image_encoder");
      const int64_t side = clip.size("image_size", 224) / clip.size("patch_size", 32);
      stored_config_.require_equal("pos_embed_seq_len", transformers_[0].image_positions, 2 * ((side * side) + 1),
                                   "the image_encoder's tokens for two pictures");
    }
  }

  Geometry geometry() const override {
    const TransformerConfig& transformer = transformers_[0];
    return {vae_.latent_channels(),    vae_.spatial_scale(), vae_.temporal_scale(), transformer.patch,
            transformer.max_positions, transformer.heads,    transformer.head_dim};
  }

  std::vector<InputSpec> own_inputs() const override {
    if (is_vace()) {
      const auto spare_frames = static_cast<size_t>(transformers_[0].max_positions - 1);
      return {{.name = "video", .is_frame = true}, {.name = "mask"}, {.name = "reference_image", .most = spare_frames}};
    }
    if (!needs_image() && !takes_first_frame_) return {};
    std::vector<InputSpec> frames{{.name = "image", .is_required = needs_image(), .is_frame = true}};
    // A transformer that sees CLIP's tokens takes a second picture only if it has positions for them.
    if (needs_image() && (!clip_ || needs_last_image())) {
      frames.push_back({.name = "last_image", .is_required = needs_last_image(), .is_frame = true});
    }
    return frames;
  }

  // VACE's references are letterboxed, so they do not shape the result.
  ImageSize size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const override {
    if (is_vace() && !inputs.contains("video")) return {settings.height, settings.width};
    return Model::size_for(given, inputs, settings);
  }

  std::optional<ImageToImage> image_to_image() const override {
    if (is_vace()) return std::nullopt;
    return ImageToImage{
        .size = ImageToImage::Size::of_model, .samples_posterior = false, .rounding = Schedule::Rounding::down};
  }

  int64_t prompt_layers() const override { return t5_.config.layers; }
  int64_t input_layers() const override {
    if (is_vace()) return 2;
    return (clip_ ? clip_->layers() * (needs_last_image() ? 2 : 1) : 0) + 1;
  }

  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    std::vector<std::string> cleaned;
    for (const std::string& prompt : prompts) cleaned.push_back(clean_prompt(prompt));
    std::vector<Conditioning> encoded;
    for (const Tensor& text : t5_(cleaned, settings.max_sequence_length, t5::TextEncoder::Padding::none, context)) {
      encoded.push_back({{"text_embedding", text}});
    }
    return encoded;
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    const Encode mode = [&](const Frames& frames) { return encode(frames, context).mean; };
    if (is_vace()) return {{"control_latent", vace_condition(inputs, settings, geometry(), mode, context)}};
    Conditioning encoded = Model::encode_inputs(inputs, settings, context);
    if (!inputs.contains("image")) return encoded;
    if (clip_) {
      Tensor& tokens = encoded["clip_feature"] = (*clip_)(inputs.at("image")[0], context);
      if (needs_last_image())
        tokens = concatenate(std::array{tokens, (*clip_)(inputs.at("last_image")[0], context)}, 1);
    }
    encoded["first_frame_latent"] = needs_image()
                                        ? frame_condition(inputs, settings, geometry(), mode)
                                        : encode(inputs.at("image"), {settings.height, settings.width}, context).mean;
    return encoded;
  }

  // VACE denoises a leading frame for each reference, which is not decoded.
  LatentSpecs latents(const Settings& settings) const override {
    LatentSpecs specs = Model::latents(settings);
    specs[0].shape[2] += settings.count_of("reference_image");
    // TI2V's first frame has a timestep of its own, so its tokens stay together.
    if (settings.shortcuts.attention_share < 1) specs[0].first_tiled_frame = takes_first_frame_ ? 1 : 0;
    return specs;
  }

  Tensor to_decoded(const Latents& whole, const Settings& settings) const override {
    const Tensor& video = whole.at("video");
    const int64_t references = settings.count_of("reference_image");
    return references == 0 ? video : contiguous(video.narrow(2, references, video.size(2) - references));
  }

  // TI2V keeps the input image's latents as the first frame, through an inpainting mask.
  InitLatents init_latents(const Conditioning& encoded, const Settings& settings, Draws& draws) const override {
    InitLatents init = Model::init_latents(encoded, settings, draws);
    if (needs_image() || !encoded.contains("first_frame_latent")) return init;
    const Tensor& first = encoded.at("first_frame_latent");
    const int64_t frames = latent_shape(settings)[2];
    Tensor& clean = init.clean["video"];
    clean = clean && frames > 1 ? concatenate(std::array{first, clean.narrow(2, 1, frames - 1)}, 2) : first;
    const Tensor& mask = init.mask["video"] = Tensor({{1, 1, frames, 1, 1}, DType::f32}, first.device());
    fill(mask, 1);
    fill(mask.narrow(2, 0, 1), 0);
    return init;
  }

  Guidance guidance(const Settings& settings, float timestep) const override {
    const double first = settings.guidance_scale;
    const double scale = transformer_at(timestep) == 0 ? first : guidance_scale_2.of(settings).value_or(first);
    // With classifier-free guidance on, diffusers does not clamp a second scale that is below 1.
    return {static_cast<float>(first > 1 ? scale : std::max(scale, 1.0))};
  }

  std::vector<std::string> transformer_names() const override { return transformer_names_; }
  size_t transformer_at(float timestep) const override { return boundary_ && timestep < *boundary_ ? 1 : 0; }

  // The coefficients are those that TeaCache's authors fitted to the real Wan2.1 checkpoints. Image-to-video uses those
  // of the 480P model.
  TeaCacheFit teacache() const override {
    const TransformerConfig& c = transformers_[0];
    if (is_mixture_) return {};
    if (c.width() == 1536) return {{2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774}, 0.08};
    if (c.width() != 5120) return {};
    if (c.image_dim > 0) return {{-302.33167, 223.948934, -52.546397, 5.8734844, -0.201973289}, 0.2};
    return {{-5784.54975, 5449.50912, -1811.16592, 256.271784, -13.022524}, 0.2};
  }

  // The published models are known by their sizes. Wan2.1's two for image-to-video differ only in their shift.
  std::optional<MagCacheTable> magcache(const Settings& settings) const override {
    const TransformerConfig& c = transformers_[0];
    const auto has_size = [&](int64_t width, int64_t layers) { return c.width() == width && c.layers == layers; };
    if (is_distilled_ || needs_last_image() || (is_mixture_ && !boundary_)) return std::nullopt;
    if (has_size(3072, 30) && takes_first_frame_) {
      return settings.count_of("image") > 0 ? magcache_ti2v_from_image() : magcache_ti2v_from_text();
    }
    if (has_size(1536, 30) && !needs_image()) return is_vace() ? magcache_vace_1_3b() : magcache_t2v_1_3b();
    if (!has_size(5120, 40) || is_vace()) return std::nullopt;
    if (boundary_) return needs_image() ? magcache_i2v_a14b() : magcache_t2v_a14b();
    if (!needs_image()) return magcache_t2v_14b();
    if (!clip_) return std::nullopt;
    return default_shift(settings) < 5 ? magcache_i2v_480p() : magcache_i2v_720p();
  }

  int64_t depth(size_t transformer) const override { return transformers_[transformer].depth(); }

  std::unique_ptr<TransformerModel> load(size_t transformer, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformers_[transformer], parameters, offloader);
  }

  const Vae& vae() const override { return vae_; }

  TrainingInfo training_info() const override {
    const TransformerConfig& c = transformers_[0];
    TrainingInfo info{.conditioning = {{"text_embedding", {-1, t5_.config.width}}},
                      .caption_dropout = 0.1,
                      .learns_from_stills = !needs_image(),
                      .latents_mean = vae_.config().latents_mean,
                      .latents_deviation = vae_.config().latents_std,
                      .comfyui_name = original_name};
    if (transformers_.size() == 1) info.transformer = stored_config_;
    if (clip_) info.conditioning["clip_feature"] = {-1, c.image_dim};
    if (needs_image()) info.conditioning["first_frame_latent"] = {c.channels, -1, -1, -1};
    if (!is_vace()) return info;
    info.conditioning["control_latent"] = {c.vace_channels, -1, -1, -1};
    info.control = {"video"};
    return info;
  }

  Inputs inputs_of(std::span<const Picture> frames) const override {
    Inputs inputs;
    if (needs_image()) inputs["image"] = {frames.front()};
    if (needs_last_image()) inputs["last_image"] = {frames.back()};
    return inputs;
  }

  // FastVideo stores the latents of the given frames without their mask.
  Conditioning encode_training_inputs(const Inputs& inputs, const Settings& settings,
                                      const EncodeContext& context) const override {
    Conditioning encoded = Model::encode_training_inputs(inputs, settings, context);
    if (!needs_image()) return encoded;
    Tensor& frames = encoded.at("first_frame_latent");
    frames = frames.narrow(1, vae_.temporal_scale(), vae_.latent_channels());
    return encoded;
  }

  // A dropped caption is all padding, as in FastVideo.
  Conditioning dropped_caption(const EncodeContext& context) const override {
    return {{"text_embedding", zeros({{1, 1, t5_.config.width}, DType::f32}, *context.placement.device)}};
  }

  Conditioning for_training(Conditioning stored, const Settings& settings) const override {
    const auto cut = [](Tensor& x, int axis, int64_t most) { x = x.narrow(axis, 0, std::min(x.size(axis), most)); };
    cut(stored.at("text_embedding"), 1, settings.max_sequence_length);
    if (!needs_image() && !is_vace()) return stored;
    Tensor& frames = stored.at(is_vace() ? "control_latent" : "first_frame_latent");
    if (needs_image()) frames = with_frame_mask(frames, geometry(), needs_last_image());
    cut(frames, 2, latent_shape(settings)[2]);
    return stored;
  }

 private:
  bool needs_image() const { return transformers_[0].in_channels > vae_.latent_channels(); }
  bool needs_last_image() const { return transformers_[0].image_positions > 0; }
  bool is_vace() const { return !transformers_[0].vace_layers.empty(); }

  SettingsTable own_options() const override { return wan_options(); }

  void check_settings(Settings& settings, Listener& listener) const override {
    if (const auto second = guidance_scale_2.of(settings); second && transformer_names_.size() == 1) {
      require_option(transformer_names_[0] == "transformer_2",
                     "{} cannot be used: this model has one transformer. Give {}", Field{guidance_scale_2.name},
                     Field{"guidance_scale"});
      settings.guidance_scale = *second;
      guidance_scale_2.set(settings, {});
    }
    require_option(settings.count_of("last_image") == 0 || settings.num_frames > 1,
                   "{} cannot be used in a clip of one frame. Give a {} of at least {}", Field{"last_image"},
                   Field{"num_frames"}, vae_.temporal_scale() + 1);
    check_vace_settings(settings);
    Model::check_settings(settings, listener);
  }

  void check_vace_settings(const Settings& settings) const {
    const TransformerConfig& c = transformers_[0];
    const int64_t frames = latents(settings)[0].shape[2];
    require_option(frames <= c.max_positions, "{} and {} make {} latent frames; the limit is {}. Give fewer",
                   Field{"num_frames"}, Field{"reference_image"}, frames, c.max_positions);
    const auto scales = conditioning_scale.of(settings);
    if (!scales) return;
    constexpr Field flag{conditioning_scale.name};
    require_option(is_vace(), "{} cannot be used: {} is not a VACE model. Leave it out", flag, name());
    require_option(scales->size() == 1 || scales->size() == c.vace_layers.size(),
                   "{} has {} numbers, but this model has {} VACE blocks. Give one number, or one for each", flag,
                   scales->size(), c.vace_layers.size());
  }

  void add_transformer(const Config& config) {
    const TransformerConfig& added = transformers_.emplace_back(TransformerConfig::read(config));
    const TransformerConfig& first = transformers_[0];
    const int64_t latent = vae_.latent_channels();
    const int64_t with_clip = (2 * latent) + vae_.temporal_scale();
    config.require_equal("text_dim", added.text_dim, t5_.config.width, "the d_model of the text_encoder");
    config.require_equal("out_channels", added.channels, latent, "the z_dim of the vae");
    config.require(added.in_channels == with_clip || (added.in_channels == latent && added.image_dim == 0),
                   "in_channels", fmt::format("{} with an image, or {} without, as the vae gives", with_clip, latent));
    config.require(
        added.in_channels == first.in_channels && added.image_dim == first.image_dim && added.patch == first.patch,
        "in_channels", "the first transformer's, as must image_dim and patch_size");
    config.require_equal("pos_embed_seq_len", added.image_positions, first.image_positions, "the first transformer's");
    config.require(added.vace_layers.size() == first.vace_layers.size(), "vace_layers",
                   "as many as the first transformer's, so that both or neither are VACE");
    if (added.vace_layers.empty()) return;
    config.require_equal("in_channels", added.in_channels, latent, "the z_dim of the vae");
    config.require_equal("vace_in_channels", added.vace_channels,
                         (2 * latent) + (vae_.spatial_scale() * vae_.spatial_scale()),
                         "the channels of two clips' latents and a mask");
  }

  // The defaults come from Wan's own scripts.
  Settings default_settings() const override {
    // wan-shapes is known by its sizes, so that a copy or a fine-tuning of it has the same defaults.
    if (transformers_[0] ==
        TransformerConfig{.heads = 4, .head_dim = 64, .layers = 4, .ffn_dim = 640, .text_dim = 64}) {
      return {.height = 128, .width = 192, .num_frames = 17, .num_inference_steps = 20, .guidance_scale = 2};
    }
    Settings settings;
    if (is_vace() || needs_last_image()) return settings;
    const bool from_image = needs_image();
    if (takes_first_frame_) settings = {.height = 704, .width = 1280, .num_frames = 121, .fps = 24};
    if (from_image || is_mixture_) settings.num_inference_steps = 40;
    if (is_mixture_) {
      const double low_noise = from_image ? 3.5 : 3;
      settings.guidance_scale = from_image || transformer_names_[0] == "transformer_2" ? low_noise : 4;
      if (boundary_) guidance_scale_2.set(settings, low_noise);
    }
    if (is_distilled_) {
      settings.timesteps = {1000, 757, 522};
      settings.num_inference_steps = std::ssize(settings.timesteps);
      settings.sampler = Solver::lcm;
      settings.guidance_scale = 1;
    }
    return settings;
  }

  t5::TextEncoder t5_;
  vae::causal::Autoencoder vae_;
  std::vector<std::string> transformer_names_;
  Config stored_config_;  // This is the first transformer's config.
  std::vector<TransformerConfig> transformers_;
  std::optional<clip::ImageEncoder> clip_;
  std::optional<double> boundary_;  // The second transformer takes the timesteps below this one.
  bool is_mixture_ = false;         // This is true for Wan2.2 A14B, even with only one of its transformers.
  bool takes_first_frame_ = false;
  bool is_distilled_ = false;
};

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.in_channels,
          .out_channels = c.channels,
          .patch = c.patch,
          .heads = c.heads,
          .head_dim = c.head_dim,
          .depth = c.depth(),
          .load = std::bind_front(load_transformer, c),
          .most_patches = c.max_positions,
          .makes_video = true};
}

}  // namespace

Family family() {
  return {.name = "Wan",
          .pipelines = {"WanPipeline", "WanImageToVideoPipeline", "WanDMDPipeline", "WanVACEPipeline"},
          .open = [](const ModelFiles& files) { return std::make_unique<Wan>(files); },
          .options = wan_options(),
          .random = random_models(),
          .checkpoints = checkpoint_tables(),
          .transformer_spec = spec_of};
}

}  // namespace upslope::wan

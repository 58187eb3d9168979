#include "upslope/models/flux/text_to_image.h"

#include <fmt/format.h>

#include <algorithm>

#include "upslope/models/flux/magcache_tables.h"
#include "upslope/models/true_cfg.h"
#include "upslope/models/vae/autoencoder_kl.h"

namespace upslope::flux {
namespace {

/// Whether the transformer comes with no model_index.json that says what it is.
bool has_loose_transformer(const ModelFiles& files) {
  return std::ranges::any_of(files.sources(), [](const ModelSource& source) {
    std::error_code unreadable;
    return source.flag == "transformer" ||
           (source.flag == "model" && !std::filesystem::is_directory(source.path, unreadable));
  });
}

}  // namespace

SettingsTable flux_options() { return true_cfg_option("FLUX.1"); }

Flux::Flux(const ModelFiles& files, bool takes_mask)
    : Model(files),
      clip_(files.tokenizer("tokenizer"), files.config("text_encoder"), open(files, "text_encoder"),
            clip::TextEncoder::Pooling::plain),
      t5_{files.tokenizer("tokenizer_2"), t5::EncoderConfig::read(files.config("text_encoder_2")),
          &open(files, "text_encoder_2")},
      transformer_(TransformerConfig::read(files.config("transformer"))),
      vae_(vae::open_kl(files.config("vae"), open(files, "vae"))),
      has_default_strength_(files.index().text("_class_name", "") == "FluxImg2ImgPipeline"),
      may_be_kontext_(transformer_.takes_guidance && has_loose_transformer(files)) {
  open(files, "transformer");
  const Config config = files.config("transformer");
  config.require_equal("joint_attention_dim", transformer_.text_dim, t5_.config.width, "the d_model of text_encoder_2");
  config.require_equal("pooled_projection_dim", transformer_.pooled_dim, clip_.width(),
                       "the hidden_size of text_encoder");
  const int64_t outputs = transformer_.patch_dim;
  config.require_equal(config.has("out_channels") ? "out_channels" : "in_channels", outputs,
                       patch * patch * vae_->latent_channels(), "four times the latent_channels of the vae");
  const int64_t of_fill = fill_channels(outputs, vae_->spatial_scale());
  config.require(transformer_.input_dim == (takes_mask ? of_fill : outputs), "in_channels",
                 fmt::format("{} in a FluxFillPipeline, and else {}. Control models, such as Canny and Depth, are not "
                             "supported",
                             of_fill, outputs));
}

Geometry Flux::geometry() const {
  return {vae_->latent_channels(),  vae_->spatial_scale(),      0, patch, 1024,
          transformer_.sizes.heads, transformer_.sizes.head_dim};
}

std::optional<ImageToImage> Flux::image_to_image() const {
  return ImageToImage{.size = ImageToImage::Size::of_model, .discards_a_draw = true};
}

std::vector<Conditioning> Flux::encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                               const Settings& settings, const EncodeContext& context) const {
  const auto clip = clip_(prompts, context);
  const auto t5 = t5_(prompts, settings.max_sequence_length, t5::TextEncoder::Padding::attended, context);
  std::vector<Conditioning> encoded(prompts.size());
  for (size_t i = 0; i < prompts.size(); ++i) {
    encoded[i] = {{"text_embedding", t5[i]}, {"pooled_projection", clip[i].pooled}};
  }
  return encoded;
}

Schedule Flux::whole_schedule(const Settings& settings) const {
  return schedule_with(Schedule::Spacing::even, settings);
}

Guidance Flux::guidance(const Settings& settings, float /*timestep*/) const { return {true_cfg_of(settings)}; }

// The coefficients are those that TeaCache's authors fitted to the real FLUX.1-dev.
TeaCacheFit Flux::teacache() const {
  if (transformer_.sizes.width() != 3072) return {};
  return {{498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861}, 0.25};
}

bool Flux::is_like_dev() const {
  return transformer_.takes_guidance && transformer_.sizes.width() == 3072 && depth(0) == 57 &&
         transformer_.input_dim == transformer_.patch_dim;
}

std::optional<MagCacheTable> Flux::magcache(const Settings& /*settings*/) const {
  return is_like_dev() ? std::optional(magcache_dev()) : std::nullopt;
}

int64_t Flux::depth(size_t /*transformer*/) const { return transformer_.joint_layers + transformer_.single_layers; }

std::unique_ptr<TransformerModel> Flux::load(size_t /*transformer*/, const nn::Parameters& parameters,
                                             nn::BlockOffloader& offloader) const {
  return load_transformer(transformer_, parameters, offloader);
}

TrainingInfo Flux::training_info() const {
  std::vector<std::string> targets = mmdit::attention_layers();
  targets.insert(targets.end(), {"ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"});
  return {.conditioning = {{"text_embedding", {default_settings().max_sequence_length, transformer_.text_dim}},
                           {"pooled_projection", {transformer_.pooled_dim}}},
          .lora_targets = targets};
}

Settings Flux::defaults_with(int64_t steps, double guidance_scale) const {
  const int64_t side = 128 * vae_->spatial_scale();
  return {.height = side,
          .width = side,
          .num_frames = 1,
          .num_inference_steps = steps,
          .guidance_scale = transformer_.takes_guidance ? guidance_scale : 0,
          .max_sequence_length = 512};
}

Settings Flux::default_settings() const {
  if (transformer_.takes_guidance) return defaults_with(28, 3.5);
  Settings schnell = defaults_with(4, 0);
  schnell.max_sequence_length = 256;
  return schnell;
}

void Flux::adapt_defaults(Settings& settings, const Inputs& inputs, const Arguments& /*given*/) const {
  if (inputs.contains("image") && !settings.strength) {
    require_option(!may_be_kontext_,
                   "{} needs a {}, from 0 to 1: the transformer is read as FLUX.1-dev. If it is Kontext, which has the "
                   "same shapes, put \"kontext\" in its file's name, or give --model "
                   "black-forest-labs/FLUX.1-Kontext-dev --transformer FILE",
                   Field{"image"}, Field{"strength"});
    if (has_default_strength_) settings.strength = 0.6;
  }
  if (settings.strength && transformer_.takes_guidance) settings.guidance_scale = 7;
}

void Flux::check_settings(Settings& settings, Listener& listener) const {
  if (!transformer_.takes_guidance) refuse_guidance_scale(settings, "FLUX.1-schnell");
  check_true_cfg(settings, "FLUX", listener);
}

}  // namespace upslope::flux

#include "upslope/pipelines/wan_model.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/random_weights.h"
#include "upslope/io/text/prompt.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

constexpr int64_t most_tokens = int64_t{1} << 20;

void require_diffusers_folder(const fs::path& folder) {
  std::error_code unreadable;
  require_input(fs::is_directory(folder, unreadable),
                "--model {} is not a folder. Name a model in diffusers' layout; `hf download "
                "Wan-AI/Wan2.1-T2V-1.3B-Diffusers --local-dir wan` fetches one",
                folder.string());
  require_input(fs::exists(fs::symlink_status(folder / "model_index.json", unreadable)),
                "--model {} has no model_index.json, so it is not in diffusers' layout. Download the model's "
                "\"-Diffusers\" edition, and name its top folder",
                folder.string());
  const Config index(folder / "model_index.json");
  index.require_one_of("_class_name", {R"("WanPipeline")"});
  index.require_one_of("transformer_2", {"[null, null]", "null"});
  index.require_one_of("expand_timesteps", {"false"});
}

int64_t round_side(std::string_view flag, int64_t side, int64_t multiple, int64_t most_patches, Listener& listener) {
  const int64_t patches = side / multiple;
  require_input(patches >= 1 && patches <= most_patches,
                "--{} {} is out of this model's range. Give a number from {} to {}", flag, side, multiple,
                most_patches * multiple);
  if (side % multiple != 0) {
    listener.warn(fmt::format("--{} {} is not a multiple of {}; using {}", flag, side, multiple, patches * multiple));
  }
  return patches * multiple;
}

}  // namespace

WanModel WanModel::open(const fs::path& folder) {
  require_diffusers_folder(folder);
  const Config transformer(folder / "transformer/config.json");
  WanModel model{
      .name = fs::canonical(folder).filename(),
      .tokenizer = Tokenizer(folder / "tokenizer"),
      .text_encoder = t5::EncoderConfig::read(Config(folder / "text_encoder/config.json")),
      .transformer = wan::TransformerConfig::read(transformer),
      .vae = wan::VaeConfig::read(Config(folder / "vae/config.json")),
      .sampler = SamplerConfig::read(Config(folder / "scheduler/scheduler_config.json")),
      .text_encoder_weights = std::make_shared<Checkpoint>(folder / "text_encoder", "model"),
      .transformer_weights = std::make_shared<Checkpoint>(folder / "transformer", "diffusion_pytorch_model"),
      .vae_weights = std::make_shared<Checkpoint>(folder / "vae", "diffusion_pytorch_model"),
  };
  transformer.require(model.transformer.text_dim == model.text_encoder.width, "text_dim",
                      fmt::format("{}, the d_model in text_encoder/config.json", model.text_encoder.width));
  transformer.require(model.transformer.channels == model.vae.latent_channels, "in_channels",
                      fmt::format("{}, the z_dim in vae/config.json", model.vae.latent_channels));
  return model;
}

std::optional<WanModel> WanModel::random(std::string_view name) {
  if (name != "wan-1.3b" && name != "wan-14b") return std::nullopt;
  WanModel model{.name = std::string(name),
                 .text_encoder_weights = std::make_shared<RandomWeights>(),
                 .transformer_weights = std::make_shared<RandomWeights>(),
                 .vae_weights = std::make_shared<RandomWeights>()};
  if (name == "wan-1.3b") model.transformer = {.heads = 12, .layers = 30, .ffn_dim = 8960};
  return model;
}

fs::path WanModel::demo_folder() { return install_root() / "share/upslope/wan-shapes"; }

Settings WanModel::defaults() const {
  // Known by its sizes, so that a copy or a fine-tuning of it has the same defaults.
  const wan::TransformerConfig shapes{.heads = 4, .head_dim = 64, .layers = 4, .ffn_dim = 640, .text_dim = 64};
  Settings settings;
  if (transformer == shapes) {
    settings = {.height = 128, .width = 192, .num_frames = 17, .num_inference_steps = 20, .guidance_scale = 2};
  }
  settings.flow_shift = sampler.shift;
  settings.sampler = sampler.solver;
  return settings;
}

Settings WanModel::fit(Settings settings, Listener& listener) const {
  settings.require_within_limits();
  const int64_t positions = transformer.max_positions;
  settings.height =
      round_side("height", settings.height, vae.spatial_scale() * transformer.patch[1], positions, listener);
  settings.width = round_side("width", settings.width, vae.spatial_scale() * transformer.patch[2], positions, listener);

  const int64_t group = vae.temporal_scale();
  if ((settings.num_frames - 1) % group != 0) {
    const int64_t frames = (settings.num_frames / group * group) + 1;
    listener.warn(fmt::format("--num_frames {} is not 1 more than a multiple of {}; using {}", settings.num_frames,
                              group, frames));
    settings.num_frames = frames;
  }
  const Shape latents = latent_shape(settings);
  require_input(latents[2] <= positions, "--num_frames {} is past this model's limit. Give at most {}",
                settings.num_frames, ((positions - 1) * group) + 1);
  const int64_t tokens = latents.without(1).count() / transformer.patch.count();
  require_input(
      tokens <= most_tokens,
      "--width {} --height {} --num_frames {} make {} tokens; the limit is {}. Ask for a smaller or shorter clip",
      settings.width, settings.height, settings.num_frames, tokens, most_tokens);
  return settings;
}

Shape WanModel::latent_shape(const Settings& settings) const {
  return {1, vae.latent_channels, ((settings.num_frames - 1) / vae.temporal_scale()) + 1,
          settings.height / vae.spatial_scale(), settings.width / vae.spatial_scale()};
}

Tokens WanModel::tokenize(std::string_view prompt, int64_t most, Listener& listener) const {
  if (!tokenizer) throw Error("{} has no tokenizer", name);
  const std::string cleaned = clean_prompt(prompt);
  Tokens tokens = tokenizer->encode(cleaned);
  if (std::ssize(tokens) > most) {
    listener.warn(fmt::format("the prompt \"{:.30}...\" has {} tokens, and is cut to --max_sequence_length {}", cleaned,
                              tokens.size(), most));
    tokens = tokenizer->encode(cleaned, most);
  }
  for (const int32_t token : tokens) {
    require_input(token >= 0 && token < text_encoder.vocabulary,
                  "{} gives token {}, but the text encoder has only {}. Use the tokenizer and the encoder of one model",
                  tokenizer->file().string(), token, text_encoder.vocabulary);
  }
  return tokens;
}

}  // namespace upslope

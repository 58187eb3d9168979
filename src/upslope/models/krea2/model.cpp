#include "upslope/models/krea2/model.h"

#include <fmt/format.h>

#include <cmath>

#include "upslope/models/encoders/qwen/text_encoder.h"
#include "upslope/models/krea2/checkpoints.h"
#include "upslope/models/krea2/transformer.h"
#include "upslope/models/vae/causal/autoencoder.h"

namespace upslope::krea2 {
namespace {

constexpr const char* template_prefix =
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n";
constexpr const char* template_suffix = "<|im_end|>\n<|im_start|>assistant\n";
constexpr int64_t prefix_tokens = 34;
constexpr int64_t suffix_tokens = 5;

/// Returns the indices of the text encoder's hidden states that the transformer takes.
std::vector<int64_t> read_selected_layers(const Config& index) {
  constexpr const char* key = "text_encoder_select_layers";
  std::vector<int64_t> layers;
  for (const float layer : index.numbers(key, {2, 5, 8, 11, 14, 17, 20, 23, 26, 29, 32, 35})) {
    index.require(layer == std::round(layer), key, "a list of whole numbers");
    layers.push_back(std::llround(layer));
  }
  return layers;
}

class Krea2 final : public Model {
 public:
  explicit Krea2(const ModelFiles& files)
      : Model(files),
        is_distilled_(files.index().flag("is_distilled", false)),
        patch_(files.index().size("patch_size", 2)),
        selected_layers_(read_selected_layers(files.index())),
        encoder_(files, open(files, "text_encoder")),
        prompt_layers_(encoder_.layers_for(selected_layers_)),
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_(vae::causal::Kind::qwen_image, files.config("vae"), open(files, "vae")) {
    open(files, "transformer");
    const Config config = files.config("transformer");
    config.require_equal("text_hidden_dim", transformer_.text.sizes.width(), encoder_.width(),
                         "the hidden_size of text_encoder");
    config.require_equal("num_text_layers", transformer_.text.hidden_states, std::ssize(selected_layers_),
                         "the length of text_encoder_select_layers in model_index.json");
    config.require_equal("in_channels", transformer_.patch_dim, patch_ * patch_ * vae_.latent_channels(),
                         "the z_dim of the vae times the square of patch_size in model_index.json");
  }

  Geometry geometry() const override {
    return {.channels = vae_.latent_channels(),
            .spatial_scale = vae_.spatial_scale(),
            .temporal_scale = 0,
            .patch = patch_,
            .most_patches = 1024,
            .heads = transformer_.sizes.heads,
            .head_dim = transformer_.sizes.head_dim};
  }

  // Krea 2's pipeline rounds sizes up, where others round down.
  ImageSize size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const override {
    const int64_t multiple = vae_.spatial_scale() * patch_;
    const auto up = [&](int64_t side) { return divide_up(side, multiple) * multiple; };
    const auto if_given = [&](std::optional<int64_t> side) { return side ? std::optional(up(*side)) : side; };
    const auto [height, width] = Model::size_for({if_given(given.height), if_given(given.width)}, inputs, settings);
    return {up(height), up(width)};
  }

  int64_t prompt_layers() const override { return prompt_layers_; }

  // diffusers pads between the prompt and the suffix. That padding takes no positions and is masked everywhere, so it
  // is left out.
  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& /*inputs*/,
                                           const Settings& settings, const EncodeContext& context) const override {
    const int64_t most = prefix_tokens + settings.max_sequence_length - suffix_tokens;
    const std::string limit = fmt::format("--max_sequence_length {}", settings.max_sequence_length);
    const Tokens suffix = encoder_.tokenize(template_suffix);
    std::vector<Tokens> texts;
    for (const std::string& prompt : prompts) {
      Tokens& text =
          texts.emplace_back(encoder_.tokenize({template_prefix, ""}, prompt, most, limit, *context.listener));
      text.insert(text.end(), suffix.begin(), suffix.end());
    }
    const auto states = encoder_(texts, {.hidden_states = selected_layers_, .dropped = prefix_tokens}, context);
    std::vector<Conditioning> encoded(prompts.size());
    for (size_t i = 0; i < prompts.size(); ++i) encoded[i] = {{hidden_states_key, states[i].states}};
    return encoded;
  }

  // Turbo was distilled at one shift, whatever the size.
  double default_shift(const Settings& settings) const override {
    return is_distilled_ && scheduler().dynamic ? std::exp(1.15) : Model::default_shift(settings);
  }

  Schedule whole_schedule(const Settings& settings) const override {
    return schedule_with(Schedule::Spacing::even, settings);
  }

  // The velocity is cond + guidance_scale * (cond - uncond), so guidance is off at 0.
  Guidance guidance(const Settings& settings, float /*timestep*/) const override {
    return {static_cast<float>(1 + settings.guidance_scale)};
  }

  int64_t depth(size_t /*transformer*/) const override { return transformer_.layers; }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, scheduler().train_timesteps, parameters, offloader);
  }

  const Vae& vae() const override { return vae_; }

  TrainingInfo training_info() const override {
    return {.conditioning = {{hidden_states_key, {-1, std::ssize(selected_layers_) * encoder_.width()}}}};
  }

 private:
  // diffusers has Raw's defaults for every checkpoint. A distilled one of the published width is Turbo, and gets the
  // settings that it was distilled for.
  Settings default_settings() const override {
    const bool is_turbo = is_distilled_ && transformer_.sizes.width() == 6144;
    return {.height = 1024,
            .width = 1024,
            .num_frames = 1,
            .num_inference_steps = is_turbo ? 8 : 28,
            .guidance_scale = is_turbo ? 0 : 4.5,
            .max_sequence_length = 512};
  }

  bool packs_latents() const override { return true; }

  bool is_distilled_;
  int64_t patch_;
  std::vector<int64_t> selected_layers_;
  qwen::TextEncoder encoder_;
  int64_t prompt_layers_;
  TransformerConfig transformer_;
  vae::causal::Autoencoder vae_;
};

std::string real_configs(bool is_distilled) {
  return fmt::format(R"({{
    "index": {{"is_distilled": {}}},
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true,
                   "max_image_seq_len": 6400}},
    "text_encoder": {},
    "transformer": {{"num_layers": 28}},
    "vae": {}}})",
                     is_distilled, qwen::qwen3_vl_4b_config, vae::causal::real_config);
}

constexpr const char* small_configs = R"({
  "index": {"text_encoder_select_layers": [0, 1, 2]},
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true},
  "text_encoder": {"model_type": "qwen3", "vocab_size": 128, "hidden_size": 32, "intermediate_size": 32,
                   "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
  "transformer": {"num_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 256,
                  "timestep_embed_dim": 32, "text_hidden_dim": 32, "num_text_layers": 3, "text_num_attention_heads": 2,
                  "text_num_key_value_heads": 2, "text_intermediate_size": 32, "num_layerwise_text_blocks": 1,
                  "num_refiner_text_blocks": 1},
  "vae": {"base_dim": 4, "num_res_blocks": 1}})";

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  // Only model_index.json states the patch, and the published models have 2.
  const int64_t patch = c.patch_dim % 4 == 0 ? 2 : 1;
  return {.in_channels = c.patch_dim / (patch * patch),
          .out_channels = c.patch_dim / (patch * patch),
          .patch = patch,
          .heads = c.sizes.heads,
          .head_dim = c.sizes.head_dim,
          .depth = c.layers,
          .load = std::bind_front(load_transformer, c, /*train_timesteps=*/1000)};
}

}  // namespace

Family family() {
  return {.name = "Krea 2",
          .pipelines = {"Krea2Pipeline"},
          .open = [](const ModelFiles& files) { return std::make_unique<Krea2>(files); },
          .random = {{"krea2-raw", real_configs(false)},
                     {"krea2-turbo", real_configs(true)},
                     {"small-krea2", small_configs}},
          .checkpoints = checkpoint_tables(),
          .transformer_spec = spec_of};
}

}  // namespace upslope::krea2

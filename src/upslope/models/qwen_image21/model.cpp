#include "upslope/models/qwen_image21/model.h"

#include <fmt/format.h>

#include <algorithm>

#include "upslope/models/encoders/qwen/text_encoder.h"
#include "upslope/models/qwen_image21/checkpoints.h"
#include "upslope/models/qwen_image21/transformer.h"
#include "upslope/models/true_cfg.h"
#include "upslope/models/vae/causal/autoencoder.h"

namespace upslope::qwen_image21 {
namespace {

constexpr int64_t latent_side = 16;  // in pixels
/// One token of the vision tower covers 2 x 2 latents, so every picture's sides are multiples of that.
constexpr int64_t vision_patch = 2;
constexpr int64_t planned_tokens = 512;
constexpr std::string_view system_turn = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n";

constexpr FamilySetting<int64_t> output_resolution{"output_resolution"};

SettingsTable family_options() {
  return true_cfg_option("Qwen-Image-2.1") +
         SettingsTable{
             {{.name = output_resolution.name,
               .member = output_resolution.member(),
               .help = "Qwen-Image-2.1: each --image, and by default the result, has the area of a square of this side",
               .limits = {{32, 4096}},
               .stage = Stage::encode}}};
}

std::string chat_of(const std::string& prompt, size_t pictures) {
  std::string places;
  for (size_t i = 0; i < pictures; ++i) {
    places += fmt::format("{}<image{}><|vision_start|><|image_pad|><|vision_end|>", i == 0 ? "" : " ", i + 1);
  }
  return fmt::format("{}<|im_start|>user\n{}{}<|im_end|>\n<|im_start|>assistant\n", system_turn, places,
                     prompt.empty() ? " " : prompt);
}

std::span<const Picture> pictures_in(const Inputs& inputs) {
  return inputs.contains("image") ? inputs.at("image") : std::span<const Picture>();
}

/// The latents fill the places of a picture's tokens, so the image processor must not have resized it again.
void require_matching_tokens(const qwen::EncodedText& encoded, std::span<const Picture> pictures) {
  constexpr int64_t side = vision_patch * latent_side;
  for (size_t i = 0; i < pictures.size(); ++i) {
    const int64_t found = encoded.pictures[i].count;
    const int64_t wanted = (pictures[i].height / side) * (pictures[i].width / side);
    require_option(found == wanted,
                   "{} makes a picture {}x{}, which needs {} tokens of the text encoder, but the model's image "
                   "processor resizes it to {}. Give a {} value",
                   Field{output_resolution.name}, pictures[i].width, pictures[i].height, wanted, found,
                   found > wanted ? "higher" : "lower");
  }
}

/// Returns the texts around the pictures, whose own rows are dropped.
Conditioning texts_of(const qwen::EncodedText& encoded) {
  Conditioning texts;
  int64_t first = 0;
  const auto add_up_to = [&](int64_t end) {
    texts.emplace(text_key(texts.size()), encoded.states.narrow(1, first, end - first));
  };
  for (const Range& rows : encoded.pictures) {
    add_up_to(rows.first);
    first = rows.end();
  }
  add_up_to(encoded.states.size(1));
  return texts;
}

/// Reads the sigmas that a distilled model was trained for. Any other model has none.
std::vector<double> sample_sigmas_of(const Config& index) {
  if (!index.has("sample_sigmas")) return {};
  const std::vector<float> sigmas = index.numbers("sample_sigmas", {});
  index.require(!sigmas.empty() && sigmas.size() <= 1000 && sigmas.front() <= 1 && sigmas.back() > 0 &&
                    std::ranges::adjacent_find(sigmas, std::less_equal<>()) == sigmas.end(),
                "sample_sigmas", "up to 1000 falling numbers, from at most 1 to above 0");
  return {sigmas.begin(), sigmas.end()};
}

class QwenImage21 final : public Model {
 public:
  explicit QwenImage21(const ModelFiles& files)
      : Model(files),
        encoder_(files, open(files, "text_encoder")),
        transformer_(TransformerConfig::read(files.config("transformer"))),
        vae_(vae::causal::Kind::qwen_image21, files.config("vae"), open(files, "vae")),
        sample_sigmas_(sample_sigmas_of(files.index())),
        // This key is ours, not diffusers'. It keeps a small model's pictures small.
        default_resolution_(files.index().size("default_output_resolution", 1024)) {
    open(files, "transformer");
    const Config config = files.config("transformer");
    config.require_equal("context_in_dim", transformer_.text_dim, encoder_.width(), "the hidden_size of text_encoder");
    config.require_equal("in_channels", transformer_.channels, vae_.latent_channels(), "the z_dim of the vae");
    files.config("vae").require_equal("scale_factor_spatial", vae_.spatial_scale(), latent_side,
                                      "as the pipeline assumes");
  }

  Geometry geometry() const override {
    return {transformer_.channels,      latent_side, 0, vision_patch, 1024, transformer_.sizes.heads,
            transformer_.sizes.head_dim};
  }

  /// Each latent is a token, although the sides are rounded as if there were patches.
  LatentSpecs latents(const Settings& settings) const override { return {{"image", latent_shape(settings), 1}}; }

  std::vector<InputSpec> own_inputs() const override {
    return {{.name = "image", .most = 10, .is_usual = true, .is_in_prompt = true}};
  }

  /// The result has the shape of the last picture, or with a strength that of the first, which it starts from.
  ImageSize size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const override {
    const std::span<const Picture> pictures = pictures_in(inputs);
    if (pictures.empty()) return given.or_else({resolution(settings), resolution(settings)});
    if (settings.strength && (given.height || given.width)) return Model::size_for(given, inputs, settings);
    return given.or_else(size_of(settings.strength ? pictures.front() : pictures.back(), settings));
  }

  int64_t prompt_layers() const override { return encoder_.vision_layers() + encoder_.layers(); }

  int64_t most_prompt_tokens(const Settings& settings) const override {
    return std::max(settings.max_sequence_length, encoder_.longest_prompt(settings));
  }

  std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                           const Settings& settings, const EncodeContext& context) const override {
    std::vector<Picture> pictures;
    for (const Picture& picture : pictures_in(inputs)) {
      const ImageSize size = size_of(picture, settings);
      pictures.push_back(over_white(resize(picture, size.height, size.width, Resampling::lanczos)));
    }
    std::vector<Tokens> chats;
    for (const std::string& prompt : prompts) chats.push_back(encoder_.tokenize(chat_of(prompt, pictures.size())));
    const qwen::EncodeOptions options{
        .final_norm = false, .dropped = std::ssize(encoder_.tokenize(system_turn)), .pictures = pictures};
    std::vector<Conditioning> encoded;
    for (const qwen::EncodedText& chat : encoder_(chats, options, context)) {
      // A model is opened with a dry run at the default resolution, which its jobs need not use.
      if (!context.is_dry_run) require_matching_tokens(chat, pictures);
      encoded.push_back(texts_of(chat));
    }
    return encoded;
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    Conditioning encoded = Model::encode_inputs(inputs, settings, context);
    const std::span<const Picture> pictures = pictures_in(inputs);
    for (size_t i = 0; i < pictures.size(); ++i) {
      encoded[picture_key(i)] = encode(pictures.subspan(i, 1), size_of(pictures[i], settings), context).mean;
    }
    return encoded;
  }

  Guidance guidance(const Settings& settings, float /*timestep*/) const override { return {true_cfg_of(settings)}; }

  int64_t depth(size_t /*transformer*/) const override { return transformer_.layers; }

  std::unique_ptr<TransformerModel> load(size_t /*transformer*/, const nn::Parameters& parameters,
                                         nn::BlockOffloader& offloader) const override {
    return load_transformer(transformer_, parameters, offloader);
  }

  const Vae& vae() const override { return vae_; }

  TrainingInfo training_info() const override {
    const Shape text{-1, transformer_.text_dim};
    return {.conditioning = {{text_key(0), text}},
            .control = {{"image", {{picture_key(0), {transformer_.channels, 1, -1, -1}}, {text_key(1), text}}}}};
  }

  /// A reference gets the area of its own target.
  Settings training_settings(Settings sized) const override {
    output_resolution.set(sized, std::llround(std::sqrt(static_cast<double>(sized.height * sized.width))));
    return Model::training_settings(std::move(sized));
  }

 private:
  int64_t resolution(const Settings& settings) const {
    return output_resolution.of(settings).value_or(default_resolution_);
  }

  ImageSize size_of(const Picture& picture, const Settings& settings) const {
    return ImageSize::of(picture).with_area(resolution(settings) * resolution(settings), vision_patch * latent_side);
  }

  Settings default_settings() const override {
    return {.height = default_resolution_,
            .width = default_resolution_,
            .num_frames = 1,
            .num_inference_steps = sample_sigmas_.empty() ? 40 : std::ssize(sample_sigmas_),
            .guidance_scale = 0,
            .max_sequence_length = planned_tokens};
  }

  bool packs_latents() const override { return true; }
  SettingsTable own_options() const override { return family_options(); }

  Schedule whole_schedule(const Settings& settings) const override {
    const bool is_distilled = settings.timesteps.empty() && settings.num_inference_steps == std::ssize(sample_sigmas_);
    return is_distilled ? Schedule::of(scheduler(settings), sample_sigmas_)
                        : schedule_with(Schedule::Spacing::even, settings);
  }

  void check_settings(Settings& settings, Listener& listener) const override {
    refuse_guidance_scale(settings, "Qwen-Image-2.1");
    check_true_cfg(settings, "Qwen-Image-2.1", listener);
    const int64_t steps = std::ssize(sample_sigmas_);
    if (steps > 0 && settings.timesteps.empty() && std::exchange(settings.num_inference_steps, steps) != steps) {
      listener.warn(
          Message::format("{} has no effect: this model takes the {} steps of its sample_sigmas. For others, "
                          "give {}",
                          Field{"num_inference_steps"}, steps, Field{"timesteps"}));
    }
    const int64_t tokens = most_prompt_tokens(settings);
    if (tokens > settings.max_sequence_length && settings.max_sequence_length != planned_tokens) {
      listener.warn(Message::format("{} has no effect: Qwen-Image-2.1 reads all {} tokens of the prompt",
                                    Field{"max_sequence_length"}, tokens));
    }
  }

  qwen::TextEncoder encoder_;
  TransformerConfig transformer_;
  vae::causal::Autoencoder vae_;
  std::vector<double> sample_sigmas_;
  int64_t default_resolution_;
};

std::string real_configs() {
  return fmt::format(R"({{
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true,
                   "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}},
    "text_encoder": {},
    "transformer": {{"num_layers": 32}},
    "vae": {}}})",
                     qwen::qwen3_vl_8b_config, vae::causal::real_config);
}

constexpr const char* small_configs = R"({
  "index": {"default_output_resolution": 64},
  "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true, "shift_terminal": 0.02},
  "processor": {"patch_size": 16, "min_pixels": 1024, "max_pixels": 16777216},
  "text_encoder": {"model_type": "qwen3_vl", "image_token_id": 110,
                   "text_config": {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1,
                                   "num_attention_heads": 1, "num_key_value_heads": 1},
                   "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24,
                                     "out_hidden_size": 16, "num_position_embeddings": 16,
                                     "deepstack_visual_indexes": [0]}},
  "transformer": {"num_attention_heads": 1, "num_layers": 2, "context_in_dim": 16},
  "vae": {"base_dim": 4, "decoder_base_dim": 4, "dim_mult": [1, 1, 2, 2, 2], "num_res_blocks": 1}})";

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.channels,
          .out_channels = c.channels,
          .patch = 1,
          .heads = c.sizes.heads,
          .head_dim = c.sizes.head_dim,
          .depth = c.layers,
          .load = std::bind_front(load_transformer, c)};
}

}  // namespace

Family family() {
  return {.name = "Qwen-Image-2.1",
          .pipelines = {"QwenImage21Pipeline"},
          .open = [](const ModelFiles& files) { return std::make_unique<QwenImage21>(files); },
          .options = family_options(),
          .random = {{"qwen-image-2.1", real_configs()}, {"small-qwen-image-2.1", small_configs}},
          .checkpoints = checkpoint_tables(),
          .transformer_spec = spec_of};
}

}  // namespace upslope::qwen_image21

#include "upslope/models/wan/original_repository.h"

#include <algorithm>

#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"

namespace upslope::wan {
namespace {

namespace fs = std::filesystem;

constexpr const char* tokenizer_folder = "google/umt5-xxl";
constexpr const char* t5_stem = "models_t5_umt5-xxl-enc-bf16";
constexpr const char* clip_stem = "models_clip_open-clip-xlm-roberta-large-vit-huge-14";

bool is_wan_model(const Config& config) {
  const Json name = config.json().value("_class_name", Json());
  return name == "WanModel" || name == "VaceWanModel";
}

/// People convert the .pth files to safetensors and keep their names.
fs::path safetensors_or_pth(const fs::path& folder, const std::string& stem) {
  const fs::path converted = folder / (stem + ".safetensors");
  return lexists(converted) ? converted : folder / (stem + ".pth");
}

bool is_original_folder(const fs::path& folder) {
  return lexists(folder / "high_noise_model") || lexists(folder / "low_noise_model") ||
         lexists(folder / tokenizer_folder) ||
         (lexists(folder / "config.json") && is_wan_model(Config(folder / "config.json")));
}

Config original_index(const fs::path& folder) { return {common_index(), folder}; }

std::map<std::string, fs::path> original_components(const fs::path& folder) {
  const fs::path newer_vae = safetensors_or_pth(folder, "Wan2.2_VAE");
  const fs::path clip = safetensors_or_pth(folder, clip_stem);
  std::map<std::string, fs::path> paths{
      {"transformer", folder},
      {"vae", lexists(newer_vae) ? newer_vae : safetensors_or_pth(folder, "Wan2.1_VAE")},
      {"text_encoder", safetensors_or_pth(folder, t5_stem)},
  };
  if (lexists(clip)) paths["image_encoder"] = clip;
  if (lexists(folder / "high_noise_model") || lexists(folder / "low_noise_model")) {
    paths["transformer"] = lexists(folder / "high_noise_model") ? folder / "high_noise_model" : "";
    paths["transformer_2"] = folder / "low_noise_model";
  }
  return paths;
}

std::map<std::string, std::string> original_downloads(const OriginalRepository::Listing& repository) {
  const bool has_two = repository.has("high_noise_model/config.json");
  const std::string folder = has_two ? "high_noise_model/" : "";
  if (!repository.has(folder + "config.json")) return {};
  const Config config = repository.read_config(folder + "config.json");
  if (!is_wan_model(config)) return {};
  std::map<std::string, std::string> places{
      {"transformer", folder},
      {"text_encoder", std::string(t5_stem) + ".pth"},
      {"vae", repository.has("Wan2.2_VAE.pth") ? "Wan2.2_VAE.pth" : "Wan2.1_VAE.pth"},
  };
  if (has_two) places["transformer_2"] = "low_noise_model/";
  // Wan2.2's image-to-video model has no image encoder.
  const std::string clip = std::string(clip_stem) + ".pth";
  const bool takes_image = config.size("in_dim", 16) > config.size("out_dim", 16);
  if (!has_two && (takes_image || repository.has(clip))) places["image_encoder"] = clip;
  return places;
}

}  // namespace

OriginalRepository original_repository() {
  return {.matches = is_original_folder,
          .index = original_index,
          .components = original_components,
          .tokenizer = tokenizer_folder,
          .downloads = original_downloads};
}

Config convert_original_config(const Config& config) {
  if (!is_wan_model(config)) return config;
  config.require_one_of("window_size", {"[-1, -1]"});
  config.require_one_of("text_len", {"512"});
  Json json{{"attention_head_dim", std::max<int64_t>(config.size("dim", 2048) / config.size("num_heads", 16), 1)},
            {"eps", config.positive("eps", 1e-6)},
            {"qk_norm", "rms_norm_across_heads"}};
  if (config.has("vace_layers")) json["vace_layers"] = config.indices("vace_layers");
  return {json, config.origin()};
}

Json common_index() {
  return Json::parse(R"({"_class_name": "WanPipeline",
                         "scheduler": ["diffusers", "UniPCMultistepScheduler"],
                         "text_encoder": ["transformers", "UMT5EncoderModel"],
                         "tokenizer": ["transformers", "T5TokenizerFast"],
                         "transformer": ["diffusers", "WanTransformer3DModel"],
                         "vae": ["diffusers", "AutoencoderKLWan"]})");
}

}  // namespace upslope::wan

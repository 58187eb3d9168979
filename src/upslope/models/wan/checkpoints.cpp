#include "upslope/models/wan/checkpoints.h"

#include <algorithm>
#include <array>

#include "upslope/core/error.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/model_files.h"
#include "upslope/models/encoders/clip/checkpoints.h"
#include "upslope/models/encoders/t5/checkpoints.h"
#include "upslope/models/vae/causal/checkpoints.h"
#include "upslope/models/wan/architectures.h"
#include "upslope/models/wan/config.h"
#include "upslope/models/wan/original_repository.h"

namespace upslope::wan {
namespace {

Json index_entry(const char* library, const char* class_name) { return Json::array({library, class_name}); }

Variant text_to_video(const char* name, const char* repository, double flow_shift) {
  return {.name = name,
          .repository = repository,
          .index = common_index(),
          .scheduler = {{"_class_name", "UniPCMultistepScheduler"},
                        {"num_train_timesteps", 1000},
                        {"prediction_type", "flow_prediction"},
                        {"use_flow_sigmas", true},
                        {"flow_shift", flow_shift}}};
}

Variant image_to_video(const char* name, const char* repository, double flow_shift) {
  Variant variant = text_to_video(name, repository, flow_shift);
  variant.index["_class_name"] = "WanImageToVideoPipeline";
  return variant;
}

const char* transformer_class(bool is_vace) { return is_vace ? "WanVACETransformer3DModel" : "WanTransformer3DModel"; }

/// Wan publishes no VACE of two transformers. Those that others train on A14B have its shift, and 14B's other parts.
Variant vace_variant(int64_t width, bool has_transformer_2) {
  const char* repository = width == 1536 ? "Wan-AI/Wan2.1-VACE-1.3B-diffusers" : "Wan-AI/Wan2.1-VACE-14B-diffusers";
  Variant variant = has_transformer_2 ? text_to_video("Wan2.2 VACE A14B", repository, 12)
                                      : text_to_video("Wan2.1 VACE", repository, 3);
  variant.index["_class_name"] = "WanVACEPipeline";
  variant.index["transformer"] = index_entry("diffusers", transformer_class(true));
  return variant;
}

/// The shifts are the repositories' own, except for A14B: diffusers' configs say 3 there, and Wan's code 12 and 5.
Variant variant_of(const Config& transformer, bool has_transformer_2) {
  const int64_t width = transformer.size("num_attention_heads", 40) * transformer.size("attention_head_dim", 128);
  const int64_t inputs = transformer.size("in_channels", 16);
  const int64_t outputs = transformer.size("out_channels", inputs);
  if (is_vace_config(transformer)) return vace_variant(width, has_transformer_2);
  if (transformer.has("image_dim")) {
    const bool takes_last = transformer.has("pos_embed_seq_len");
    Variant variant = takes_last ? image_to_video("Wan2.1 FLF2V", "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers", 16)
                                 : image_to_video("Wan2.1 I2V", "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", 3);
    variant.index["image_encoder"] = index_entry("transformers", "CLIPVisionModelWithProjection");
    if (!takes_last) variant.scheduler["flow_shift_above_480p"] = 5;
    return variant;
  }
  if (inputs > outputs) return image_to_video("Wan2.2 I2V A14B", "Wan-AI/Wan2.2-I2V-A14B-Diffusers", 5);
  if (outputs != 16) return text_to_video("Wan2.2 TI2V-5B", "Wan-AI/Wan2.2-TI2V-5B-Diffusers", 5);
  if (width == 1536) return text_to_video("Wan2.1 T2V", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 3);
  if (width == 256 && transformer.size("ffn_dim", 0) == 640 && transformer.size("text_dim", 0) == 64) {
    return text_to_video("Wan2.1 T2V", "", 5);  // These are the bundled model's sizes.
  }
  if (has_transformer_2) return text_to_video("Wan2.2 T2V A14B", "Wan-AI/Wan2.2-T2V-A14B-Diffusers", 12);
  return text_to_video("Wan2.1 T2V", "Wan-AI/Wan2.1-T2V-14B-Diffusers", 3);
}

/// An image-to-video transformer takes the noisy latents, four channels of mask and the image's latents.
bool takes_image_channels(int64_t in_channels, int64_t out_channels) { return in_channels == (2 * out_channels) + 4; }

/// Makes the pipeline's class, its image encoder and its boundary_ratio agree with the transformers that it now has.
Config updated_index(const ModelFiles& files, bool vae_is_new, bool variant_is_new) {
  const Config given = files.index();
  const Config transformer = files.config(files.has("transformer") ? "transformer" : "transformer_2");
  const bool takes_image = transformer.size("in_channels", 16) > transformer.size("out_channels", 16);
  const bool sees_image = transformer.has("image_dim");
  const bool is_vace = is_vace_config(transformer);
  const bool has_two = files.has("transformer_2");
  const bool expands =
      vae_is_new ? files.config("vae").flag("is_residual", false) : given.flag("expand_timesteps", false);
  require_input(!sees_image || files.has("image_encoder"),
                "{} asks for a CLIP image encoder, which {} lacks. Name one with --image_encoder", transformer.origin(),
                given.origin());

  const Json none = Json::array({nullptr, nullptr});
  Json index = given.json();
  // TI2V-5B runs under either class. A distilled model keeps its own class, which selects its timesteps.
  const std::string from_image = "WanImageToVideoPipeline";
  const std::string vace = "WanVACEPipeline";
  const std::string former = given.text("_class_name", "");
  if (takes_image || is_vace) {
    index["_class_name"] = is_vace ? vace : from_image;
  } else if (former == vace || (!expands && former == from_image)) {
    index["_class_name"] = "WanPipeline";
  }
  index["expand_timesteps"] = expands;
  index["transformer_2"] = has_two ? index_entry("diffusers", transformer_class(is_vace)) : none;
  const double usual = takes_image ? 0.9 : 0.875;
  // A folder with one transformer may have a boundary that gives it every step, which does not suit two.
  const double boundary = given.number("boundary_ratio", usual);
  const bool gains_one = std::ranges::any_of(std::array{"transformer", "transformer_2"}, [&](const char* component) {
    return files.has(component) && given.json().value(component, none) == none;
  });
  const bool keeps_boundary = !variant_is_new && (!gains_one || (boundary > 0 && boundary < 1));
  index["boundary_ratio"] = keeps_boundary ? boundary : usual;
  if (!has_two) index["boundary_ratio"] = nullptr;
  index["image_encoder"] = sees_image ? index_entry("transformers", "CLIPVisionModelWithProjection") : none;
  index["image_processor"] = sees_image ? index_entry("transformers", "CLIPImageProcessor") : none;
  return {index, given.origin()};
}

Config image_processor_for(const Config& image_encoder) {
  const int64_t side = image_encoder.size("image_size", 224);
  const Json size{{"height", side}, {"width", side}};
  return {Json{{"image_processor_type", "CLIPImageProcessor"},
               {"do_convert_rgb", true},
               {"do_resize", true},
               {"size", size},
               {"resample", 3},  // 3 is Pillow's bicubic filter.
               {"do_center_crop", false},
               {"do_rescale", true},
               {"rescale_factor", 1.0 / 255},
               {"do_normalize", true},
               {"image_mean", {0.48145466, 0.4578275, 0.40821073}},
               {"image_std", {0.26862954, 0.26130258, 0.27577711}}},
          "Wan's image processor"};
}

}  // namespace

CheckpointTables checkpoint_tables() {
  // The original repositories keep a transformer's config in the top folder, or in high_noise_model.
  const std::vector<std::string> config_folders{"transformer", "transformer_2", "high_noise_model", ""};
  return {.components =
              {{.name = "transformer", .architecture = &transformer_architecture(), .config_folders = config_folders},
               {.name = "transformer_2", .architecture = &transformer_architecture(), .config_folders = config_folders},
               {.name = "vae", .architecture = &vae::causal::architecture(vae::causal::Kind::wan)},
               {.name = "text_encoder",
                .architecture = &t5::architecture(),
                .default_config = R"({"model_type": "umt5"})",
                .comfyui_name = "umt5xxl"},
               {.name = "image_encoder", .architecture = &clip::vision_architecture()}},
          .lora_aliases = {{"transformer_1", "transformer"},
                           {"high_noise", "transformer"},
                           {"dit2", "transformer_2"},
                           {"low_noise", "transformer_2"},
                           {"umt5xxl", "text_encoder"},
                           {"t5xxl", "text_encoder"},
                           {"te3", "text_encoder"}},
          .lora_markers = {"cross_attn", "attn1_to", "ffn_0", "ffn_net"},
          .variant = variant_of,
          .supports_channels = takes_image_channels,
          .update_index = updated_index,
          .image_processor = image_processor_for,
          .original = original_repository()};
}

Config with_class_name(const Config& transformer) {
  Json json = transformer.json();
  json.emplace("_class_name", "WanTransformer3DModel");
  return {json, transformer.origin()};
}

}  // namespace upslope::wan

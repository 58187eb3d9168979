#include "upslope/models/flux/model.h"

#include <fmt/format.h>

#include "upslope/models/flux/checkpoints.h"
#include "upslope/models/flux/fill.h"
#include "upslope/models/flux/kontext.h"
#include "upslope/models/flux/text_to_image.h"
#include "upslope/models/vae/autoencoder_kl.h"

namespace upslope::flux {
namespace {

std::unique_ptr<Model> open_pipeline(const ModelFiles& files) {
  const std::string pipeline = files.index().text("_class_name", "");
  if (pipeline.starts_with("FluxKontext")) return open_kontext(files);
  if (pipeline == "FluxFillPipeline") return open_fill(files);
  return std::make_unique<Flux>(files);
}

std::string real_configs(std::string_view pipeline, bool is_dev, int64_t in_channels = 64) {
  return fmt::format(R"({{
    "index": {{"_class_name": "{3}"}},
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": {0}}},
    "text_encoder": {{"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}},
    "text_encoder_2": {1},
    "transformer": {{"num_layers": 19, "num_single_layers": 38, "guidance_embeds": {0}, "in_channels": {4},
                    "out_channels": 64}},
    "vae": {2}}})",
                     is_dev, t5::xxl_config, vae::real_config, pipeline, in_channels);
}

std::string small_configs(std::string_view pipeline, bool is_dev, int64_t in_channels = 64) {
  return fmt::format(R"({{
    "index": {{"_class_name": "{}"}},
    "scheduler": {{"_class_name": "FlowMatchEulerDiscreteScheduler"}},
    "text_encoder": {{"vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}},
    "text_encoder_2": {{"vocab_size": 128, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 1}},
    "transformer": {{"num_attention_heads": 1, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 16,
                    "pooled_projection_dim": 16, "guidance_embeds": {}, "in_channels": {}, "out_channels": 64}},
    "vae": {{"latent_channels": 16, "block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "force_upcast": false}}}})",
                     pipeline, is_dev, in_channels);
}

TransformerSpec spec_of(const Config& config) {
  const TransformerConfig c = TransformerConfig::read(config);
  return {.in_channels = c.input_dim / (patch * patch),
          .out_channels = c.patch_dim / (patch * patch),
          .patch = patch,
          .heads = c.sizes.heads,
          .head_dim = c.sizes.head_dim,
          .depth = c.joint_layers + c.single_layers,
          .load = std::bind_front(load_transformer, c)};
}

}  // namespace

// Kontext has no small model, since it scales every picture to a megapixel.
Family family() {
  return {.name = "FLUX.1",
          .pipelines = {"FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline", "FluxKontextPipeline",
                        "FluxKontextInpaintPipeline", "FluxFillPipeline"},
          .open = open_pipeline,
          .options = kontext_options(),
          .random = {{"flux-dev", real_configs("FluxPipeline", true)},
                     {"flux-schnell", real_configs("FluxPipeline", false)},
                     {"flux-kontext", real_configs("FluxKontextPipeline", true)},
                     {"flux-fill", real_configs("FluxFillPipeline", true, 384)},
                     {"small-flux", small_configs("FluxPipeline", false)},
                     {"small-fill", small_configs("FluxFillPipeline", true, 384)}},
          .checkpoints = checkpoint_tables(),
          .transformer_spec = spec_of};
}

}  // namespace upslope::flux

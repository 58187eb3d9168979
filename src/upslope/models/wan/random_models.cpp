#include "upslope/models/wan/random_models.h"

#include <fmt/ranges.h>

namespace upslope::wan {
namespace {

constexpr std::string_view umt5_xxl =
    R"("vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24)";

std::string configs(std::string_view transformer, std::string_view vae = "", std::string_view text = umt5_xxl,
                    std::string_view more = "") {
  return fmt::format(
      R"({{"scheduler": {{"prediction_type": "flow_prediction", "use_flow_sigmas": true, "flow_shift": 5}},
                         "transformer": {{{}}}, "vae": {{{}}}, "text_encoder": {{{}}} {}}})",
      transformer, vae, text, more);
}

std::string ti2v_configs() {
  const std::string vae = fmt::format(R"("base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": true,
      "patch_size": 2, "out_channels": 12, "latents_mean": {}, "latents_std": {})",
                                      std::vector(48, 0), std::vector(48, 1));
  return configs(R"("num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48)", vae, umt5_xxl,
                 R"(, "index": {"expand_timesteps": true})");
}

std::string i2v_configs(std::string_view positions) {
  return configs(
      fmt::format(R"("num_layers": 40, "in_channels": 36, "out_channels": 16, "image_dim": 1280,
                                "added_kv_proj_dim": 5120, "pos_embed_seq_len": {})",
                  positions),
      "", umt5_xxl,
      R"(, "image_encoder": {"hidden_size": 1280, "num_attention_heads": 16, "num_hidden_layers": 32, "patch_size": 14,
                             "hidden_act": "gelu"})");
}

std::string small_configs(std::string_view transformer) {
  return configs(transformer, R"("base_dim": 8, "num_res_blocks": 1)",
                 R"("vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_heads": 2, "num_layers": 1)");
}

}  // namespace

std::vector<std::pair<std::string, std::string>> random_models() {
  const std::string small_i2v = configs(
      R"("num_attention_heads": 2, "attention_head_dim": 14, "num_layers": 1, "ffn_dim": 27, "text_dim": 12,
         "in_channels": 36, "out_channels": 16, "image_dim": 6, "added_kv_proj_dim": 28)",
      R"("base_dim": 3, "num_res_blocks": 1)",
      R"("vocab_size": 128, "d_model": 12, "d_kv": 3, "d_ff": 15, "num_heads": 2, "num_layers": 1)",
      R"(, "image_encoder": {"hidden_size": 6, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 56})");
  return {{"wan-1.3b", configs(R"("num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960)")},
          {"wan-14b", configs(R"("num_layers": 40)")},
          {"wan-i2v-14b", i2v_configs("null")},
          {"wan-flf2v-14b", i2v_configs("514")},
          {"wan-ti2v-5b", ti2v_configs()},
          {"wan-vace-1.3b", configs(R"("num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960,
                                       "vace_layers": [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28])")},
          {"wan-vace-14b", configs(R"("num_layers": 40, "vace_layers": [0, 5, 10, 15, 20, 25, 30, 35])")},
          {"small-wan", small_configs(R"("num_attention_heads": 2, "num_layers": 1, "ffn_dim": 80, "text_dim": 32)")},
          {"small-wan-i2v", small_i2v},
          {"small-wan-vace", small_configs(R"("num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1,
                                              "ffn_dim": 48, "text_dim": 32, "vace_layers": [0])")}};
}

}  // namespace upslope::wan

#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "upslope/core/training_attributes.h"
#include "upslope/io/config.h"

namespace upslope::qwen {

struct VisionConfig {
  bool is_qwen3;  // Qwen3-VL's tower, and otherwise Qwen2.5-VL's
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t ffn_dim;
  op::Curve activation;
  int64_t patch;
  int64_t temporal_patch;
  int64_t merge;  // One token of the prompt stands for merge x merge patches.
  int64_t out_width;
  double rope_theta;
  int32_t image_token;
  int32_t video_token;

  // Qwen2.5-VL attends within windows, except in some layers.
  int64_t window = 0;  // a window's side, in tokens
  std::vector<int64_t> full_attention_layers{};

  // Qwen3-VL has a square table of positions, and hands some layers' outputs to the language model (DeepStack).
  int64_t position_side = 0;
  std::vector<int64_t> deepstack_layers{};

  bool operator==(const VisionConfig& other) const = default;
};

struct EncoderConfig {
  int64_t vocabulary;
  int64_t width;
  int64_t layers;
  int64_t uncut_layers;  // This is more than `layers` only where random_model() has cut the depth.
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t ffn_dim;
  op::Curve activation;
  float epsilon;
  bool qk_norm;
  bool qkv_bias;
  bool out_bias;
  double rope_theta;
  /// M-RoPE turns each pair of channels by one of a token's positions: 0 for time, 1 for the row and 2 for the column.
  std::vector<int> rope_axes{};
  std::optional<VisionConfig> vision{};

  /// Reads the config of a Qwen3, Qwen2.5-VL, Qwen3-VL or Llama, as transformers 4 or 5 saves it.
  static EncoderConfig read(const Config& config);

  bool operator==(const EncoderConfig& other) const = default;
};

/// Returns the language model's part of a config, which is either its text_config or all of it.
Config text_config(const Config& config);
/// Returns the object under `key`, which is empty if the key is absent.
Config nested_config(const Config& config, const char* key);

// The published encoders, for random_model() and for ComponentSpec::default_config.

inline constexpr std::string_view qwen3_4b_config = R"({"model_type": "qwen3", "vocab_size": 151936,
  "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8,
  "rope_theta": 1000000})";

inline constexpr std::string_view qwen3_8b_config = R"({"model_type": "qwen3", "vocab_size": 151936,
  "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8,
  "rope_theta": 1000000})";

inline constexpr std::string_view qwen2_5_vl_7b_config = R"({"model_type": "qwen2_5_vl", "image_token_id": 151655,
  "text_config": {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28,
                  "num_key_value_heads": 4, "rms_norm_eps": 1e-6},
  "vision_config": {"depth": 32, "hidden_size": 1280}})";

inline constexpr std::string_view qwen3_vl_4b_config = R"({"model_type": "qwen3_vl", "image_token_id": 151655,
  "text_config": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8,
                  "rope_theta": 5000000},
  "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560,
                    "deepstack_visual_indexes": [5, 11, 17]}})";

inline constexpr std::string_view qwen3_vl_8b_config = R"({"model_type": "qwen3_vl", "image_token_id": 151655,
  "text_config": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8,
                  "rope_theta": 5000000},
  "vision_config": {"depth": 27, "out_hidden_size": 4096}})";

}  // namespace upslope::qwen

#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "upslope/io/weight_source.h"
#include "upslope/models/t5/encoder.h"
#include "upslope/models/wan/config.h"
#include "upslope/pipelines/listener.h"
#include "upslope/pipelines/settings.h"

namespace upslope {

/// A Wan2.1 text-to-video model as it is stored: its configs, and weights that are on no device yet.
struct WanModel {
  std::string name;
  std::optional<Tokenizer> tokenizer{};
  t5::EncoderConfig text_encoder{};
  wan::TransformerConfig transformer{};
  wan::VaeConfig vae{};
  SamplerConfig sampler{};
  std::shared_ptr<WeightSource> text_encoder_weights{};
  std::shared_ptr<WeightSource> transformer_weights{};
  std::shared_ptr<WeightSource> vae_weights{};

  /// A folder in diffusers' layout. Every file's header is checked, and no weight is read.
  static WanModel open(const std::filesystem::path& folder);
  /// "wan-1.3b" or "wan-14b", with random weights and no tokenizer; nothing for any other name.
  static std::optional<WanModel> random(std::string_view name);
  /// Where the bundled wan-shapes is.
  static std::filesystem::path demo_folder();

  Settings defaults() const;

  /// Rounds sizes as diffusers does, with a warning, and refuses those that this model cannot make.
  Settings fit(Settings settings, Listener& listener) const;

  /// One sample's: [1, channels, frames, height, width].
  Shape latent_shape(const Settings& settings) const;

  /// Cleans and tokenizes a prompt, and warns if it is cut to `most` tokens.
  Tokens tokenize(std::string_view prompt, int64_t most, Listener& listener) const;
};

}  // namespace upslope

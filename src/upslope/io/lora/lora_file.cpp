#include "upslope/io/lora/lora_file.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/formats/scales.h"
#include "upslope/io/lora/peft_scales.h"

namespace upslope {
namespace {

enum class Role : uint8_t { down, up, up_bias, alpha, diff, bias_diff, modulation_diff, not_plain };

constexpr auto endings = std::to_array<std::pair<std::string_view, Role>>({
    {".lora_A.weight", Role::down},
    {".lora_B.weight", Role::up},
    {".lora_B.bias", Role::up_bias},
    {".lora_A.default.weight", Role::down},
    {".lora_B.default.weight", Role::up},
    {".lora_down.weight", Role::down},
    {".lora_up.weight", Role::up},
    {".lora.down.weight", Role::down},
    {".lora.up.weight", Role::up},
    {".lora_linear_layer.down.weight", Role::down},
    {".lora_linear_layer.up.weight", Role::up},
    {".down.weight", Role::down},
    {".up.weight", Role::up},
    {".alpha", Role::alpha},
    {".diff", Role::diff},
    {".diff_b", Role::bias_diff},
    {".diff_m", Role::modulation_diff},
    // With DoRA's magnitudes or a third factor, up times down is not the update.
    {".dora_scale", Role::not_plain},
    {".lora_magnitude_vector", Role::not_plain},
    {".lora_magnitude_vector.weight", Role::not_plain},
    {".lora_mid.weight", Role::not_plain},
});

struct Prefix {
  std::string text;
  std::vector<std::string> parts;
};

const std::vector<Prefix>& prefixes() {
  const std::vector<std::string> transformers{"transformer", "transformer_2"};
  const std::vector<std::string> t5_parts{"text_encoder_3", "text_encoder_2"};
  static const std::vector<Prefix> all{
      {"text_encoder.", {"text_encoder"}},
      {"text_encoder_2.", {"text_encoder_2"}},
      {"text_encoder_3.", {"text_encoder_3"}},
      {"lora_te_", {"text_encoder"}},
      {"lora_te1_", {"text_encoder"}},
      {"lora_te2_", {"text_encoder_2"}},
      {"lora_te3_", t5_parts},  // kohya's name for FLUX.1's T5 too
      {"text_encoders.clip_l.transformer.", {"text_encoder"}},
      {"text_encoders.clip_g.transformer.", {"text_encoder_2"}},
      {"text_encoders.t5xxl.transformer.", t5_parts},
      {"text_encoders.umt5xxl.transformer.", {"text_encoder"}},
      {"vae.", {"vae"}},
      {"transformer_2.", {"transformer_2"}},
      {"transformer.", transformers},
      {"diffusion_model.", transformers},
      {"model.diffusion_model.", transformers},
      {"lora_unet_", transformers},
      {"lora_transformer_", transformers},
      {"", transformers},
  };
  return all;
}

using Layer = std::map<Role, StoredTensor>;

std::map<std::string, Layer> by_layer(const StoredTensors& tensors) {
  std::map<std::string, Layer> layers;
  for (const auto& entry : tensors) {
    const std::string& key = entry.first;
    const auto* ending = std::ranges::find_if(endings, [&](const auto& known) { return key.ends_with(known.first); });
    if (ending != endings.end())
      layers[key.substr(0, key.size() - ending->first.size())].emplace(ending->second, entry.second);
  }
  return layers;
}

float alpha_in(const StoredTensor& tensor) {
  const float alpha = tensor.shape.count() == 1 ? tensor.values()[0] : NAN;
  require_input(std::isfinite(alpha), "{}: {} is not one finite number. Download or convert it again", tensor.file,
                quote(tensor.name));
  return alpha;
}

void add_updates(std::string name, const Layer& layer, const PeftScales& peft, std::vector<LoraUpdate>& updates) {
  constexpr std::string_view wrapper = "base_model.model.";
  if (const size_t at = name.find(wrapper); at != std::string::npos) name.erase(at, wrapper.size());
  const Prefix& prefix = *std::ranges::find_if(prefixes(), [&](const Prefix& p) { return name.starts_with(p.text); });
  name.erase(0, prefix.text.size());
  const auto add_whole = [&](Role role, float scale, std::vector<std::string> names) {
    if (layer.contains(role))
      updates.push_back({prefix.parts, std::move(names), scale, layer.at(role), {}, {layer.at(role).name}});
  };
  add_whole(Role::diff, 1, {name + ".weight", name, name + ".scale"});
  add_whole(Role::bias_diff, 1, {name + ".bias"});
  add_whole(Role::modulation_diff, 1, {name + ".modulation"});

  if (!layer.contains(Role::up) || !layer.contains(Role::down) || layer.contains(Role::not_plain)) return;
  const StoredTensor& up = layer.at(Role::up);
  const StoredTensor& down = layer.at(Role::down);
  if (down.shape.rank() < 2 || down.shape.count() == 0) return;
  LoraUpdate update{prefix.parts, {name + ".weight"},  peft.scale(prefix.text, name, down.shape[0]), up,
                    down,         {up.name, down.name}};
  if (layer.contains(Role::alpha)) {
    update.scale = alpha_in(layer.at(Role::alpha)) / static_cast<float>(down.shape[0]);
    update.keys.push_back(layer.at(Role::alpha).name);
  }
  add_whole(Role::up_bias, update.scale, {name + ".bias"});
  updates.push_back(std::move(update));
}

}  // namespace

LoraFile read_lora(const std::filesystem::path& path) {
  TensorFile file = read_tensor_file(path);
  join_scales(file.tensors);
  const PeftScales peft(path, file);
  LoraFile lora;
  for (const auto& entry : file.tensors) lora.keys.push_back(entry.first);
  for (const auto& [name, layer] : by_layer(file.tensors)) add_updates(name, layer, peft, lora.updates);
  return lora;
}

}  // namespace upslope

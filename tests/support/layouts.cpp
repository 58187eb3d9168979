#include "support/layouts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "support/device_test.h"
#include "upslope/core/decode.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/nn/matrix.h"

namespace upslope::test {
namespace {

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string bytes_of(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

Array stored_as(const std::string& how, Array array) {
  if (how == "swapped") std::ranges::rotate(array.values, array.values.begin() + (std::ssize(array.values) / 2));
  if (how == "flat") array.shape = {array.shape.count()};
  while (how == "three_axes" && array.shape.rank() < 3) array.shape.insert(0, 1);
  while (how == "four_axes" && array.shape.rank() < 4) array.shape.push_back(1);
  if (how != "transposed") return array;
  const Tensor matrix = Tensor::from_host(array.values, array.shape, open_device("cpu")).transpose(0, 1);
  return {matrix.shape(), matrix.to_host()};
}

bool is_matrix(const std::string& name, const Array& array) {
  return array.shape.rank() == 2 && name.ends_with(".weight");
}

float largest(std::span<const float> values) {
  return std::max(std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); })), 1e-6F);
}

std::string as_fp8(const Array& matrix, std::vector<float>& scales) {
  std::array<float, 127> levels{};
  for (uint32_t i = 0; i < levels.size(); ++i) levels[i] = decode::from_e4m3(i);
  std::string bytes;
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    const auto values = std::span(matrix.values).subspan(row * matrix.shape[1], matrix.shape[1]);
    scales.push_back(largest(values) / 400);
    for (const float value : values) {
      const auto level = std::ranges::lower_bound(levels, std::abs(value) / scales.back()) - levels.begin();
      bytes += static_cast<char>(level + (value < 0 ? 128 : 0));
    }
  }
  return bytes;
}

std::string as_int8_convrot(Array matrix, int64_t group, std::vector<float>& scales) {
  decode::rotate_groups(matrix.values, group);
  std::string bytes;
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    const auto values = std::span(matrix.values).subspan(row * matrix.shape[1], matrix.shape[1]);
    scales.push_back(largest(values) / 127);
    for (const float value : values) bytes += static_cast<char>(std::lround(value / scales.back()));
  }
  return bytes;
}

/// Encodes a matrix as GGUF's Q8_0. Each block's scale is a power of two, which fp16 holds exactly.
std::string as_q8_0(const Array& matrix) {
  std::string bytes;
  for (size_t start = 0; start < matrix.values.size(); start += 32) {
    const auto values = std::span(matrix.values).subspan(start, 32);
    const int exponent = std::max(std::ilogb(largest(values) / 127) + 1, -14);
    bytes += bytes_of(static_cast<uint16_t>((exponent + 15) << 10));
    for (const float value : values) bytes += static_cast<char>(std::lround(std::ldexp(value, -exponent)));
  }
  return bytes;
}

}  // namespace

Array array_of(const Weight& weight) {
  return {weight.shape(), nn::load(weight, open_device("cpu"), DType::f32).to_host()};
}

Arrays arrays_of(const std::string& model, const std::string& component) {
  const StoredTensors tensors = read_component_folder(model_folder(model) / component, weights_file_stem(component));
  const bool lacks_prefix = tensors.contains("embeddings.token_embedding.weight");  // as transformers 5 saves it
  Arrays arrays;
  for (const auto& [name, tensor] : tensors) {
    if (name != "encoder.embed_tokens.weight")
      arrays[lacks_prefix ? "text_model." + name : name] = array_of(tensor.weight());
  }
  return arrays;
}

Arrays in_layout(const std::string& layout, const Arrays& arrays) {
  static const Json recipes = read_json_object(data("layouts.json"));
  Arrays made;
  size_t used = 0;
  for (const auto& [name, json] : recipes.at(layout).items()) {
    const auto recipe = json.get<std::vector<std::string>>();
    if (!arrays.contains(recipe[1])) continue;
    Array whole{arrays.at(recipe[1]).shape.with(0, 0), {}};
    for (size_t i = 1; i < recipe.size(); ++i, ++used) {
      const Array& piece = arrays.at(recipe[i]);
      whole.shape[0] += piece.shape[0];
      whole.values.insert(whole.values.end(), piece.values.begin(), piece.values.end());
    }
    made[name] = stored_as(recipe[0], std::move(whole));
  }
  require(used == arrays.size(), "the recipe for {} has {} of {} tensors. Run `make fixtures`", layout, used,
          arrays.size());
  return made;
}

Arrays prefixed(const std::string& prefix, const Arrays& arrays) {
  Arrays renamed;
  for (const auto& [name, array] : arrays) renamed[prefix + name] = array;
  return renamed;
}

Arrays as_stability_file(const std::string& model) {
  Arrays all = prefixed("model.diffusion_model.", in_layout("sd3", arrays_of(model, "transformer")));
  all.merge(prefixed("first_stage_model.", in_layout("image_vae", arrays_of(model, "vae"))));
  all.merge(prefixed("text_encoders.clip_l.transformer.", arrays_of(model, "text_encoder")));
  all.merge(prefixed("text_encoders.clip_g.transformer.", arrays_of(model, "text_encoder_2")));
  all.merge(prefixed("text_encoders.t5xxl.transformer.", arrays_of(model, "text_encoder_3")));
  all["text_encoders.clip_g.logit_scale"] = {{}, {4}};
  return all;
}

fs::path write_safetensors(const fs::path& path, const Arrays& arrays, Packing packing) {
  std::vector<std::string> entries;
  std::string values;
  const auto add = [&](const std::string& name, const char* dtype, const Shape& shape, const std::string& bytes) {
    entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, dtype, shape,
                                  values.size(), values.size() + bytes.size()));
    values += bytes;
  };
  for (const auto& [name, array] : arrays) {
    std::vector<float> scales;
    if (packing == Packing::fp8 && is_matrix(name, array)) {
      add(name, "F8_E4M3", array.shape, as_fp8(array, scales));
    } else if (packing == Packing::int8_convrot && is_matrix(name, array) && array.shape[1] % 16 == 0) {
      int64_t group = 256;
      while (array.shape[1] % group != 0) group /= 4;
      add(name, "I8", array.shape, as_int8_convrot(array, group, scales));
      const std::string marker =
          fmt::format(R"({{"format":"int8_tensorwise","convrot":true,"convrot_groupsize":{}}})", group);
      add(name.substr(0, name.rfind('.')) + ".comfy_quant", "U8", {std::ssize(marker)}, marker);
    } else {
      add(name, "F32", array.shape, bytes_of(array.values));
    }
    if (!scales.empty()) add(name + "_scale", "F32", {array.shape[0], 1}, bytes_of(scales));
  }
  const std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  fs::create_directories(path.parent_path());
  write_file(path, bytes_of(uint64_t{header.size()}) + header + values);
  return path;
}

fs::path write_gguf(const fs::path& path, const Arrays& arrays, Packing packing) {
  const auto pad = [](std::string& bytes) { bytes.resize(round_up(std::ssize(bytes), 32)); };
  std::string header = "GGUF" + bytes_of(uint32_t{3}) + bytes_of(uint64_t{arrays.size()}) + bytes_of(uint64_t{0});
  std::string values;
  for (const auto& [name, array] : arrays) {
    const bool is_packed = packing == Packing::q8_0 && is_matrix(name, array) && array.shape[1] % 32 == 0;
    header += bytes_of(uint64_t{name.size()}) + name + bytes_of(int32_t{array.shape.rank()});
    for (int axis = array.shape.rank() - 1; axis >= 0; --axis) header += bytes_of(array.shape[axis]);
    header += bytes_of(int32_t{is_packed ? 8 : 0}) + bytes_of(uint64_t{values.size()});
    values += is_packed ? as_q8_0(array) : bytes_of(array.values);
    pad(values);
  }
  pad(header);
  write_file(path, header + values);
  return path;
}

// The reader detects a format from the content, so safetensors files can stand in under the .pth files' names.
void write_wan_folder(const fs::path& folder, const std::string& model) {
  const fs::path source = model_folder(model);
  const Config transformer(source / "transformer/config.json");
  const int64_t heads = transformer.size("num_attention_heads", 0);
  const bool has_two = fs::exists(source / "transformer_2");
  const auto write_transformer = [&](const fs::path& place, const std::string& component) {
    write_safetensors(place / "diffusion_pytorch_model.safetensors",
                      in_layout("wan_transformer", arrays_of(model, component)));
    write_file(place / "config.json", fmt::format(R"({{"_class_name": "WanModel", "dim": {}, "num_heads": {}}})",
                                                  heads * transformer.size("attention_head_dim", 0), heads));
  };
  write_transformer(has_two ? folder / "high_noise_model" : folder, "transformer");
  if (has_two) write_transformer(folder / "low_noise_model", "transformer_2");

  // The tiny models differ from the real ones in the latents' statistics and CLIP's heads, which only configs state.
  const auto copy_config = [&](const std::string& component) {
    fs::create_directory(folder / component);
    fs::copy(source / component / "config.json", folder / component);
  };
  const bool is_newer = Config(source / "vae/config.json").flag("is_residual", false);
  write_safetensors(folder / (is_newer ? "Wan2.2_VAE.pth" : "Wan2.1_VAE.pth"),
                    in_layout(is_newer ? "wan2_2_vae" : "wan_vae", arrays_of(model, "vae")));
  if (is_newer) copy_config("vae");
  if (fs::exists(source / "image_encoder")) {
    Arrays clip = in_layout("wan_clip", arrays_of(model, "image_encoder"));
    clip["log_scale"] = {{}, {1}};
    clip["textual.token_embedding.weight"] = {{1, 1}, {1}};
    write_safetensors(folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth", clip);
    copy_config("image_encoder");
  }
  write_safetensors(folder / "models_t5_umt5-xxl-enc-bf16.pth", in_layout("wan_t5", arrays_of(model, "text_encoder")));
  fs::create_directory(folder / "google");
  fs::copy(source / "tokenizer", folder / "google/umt5-xxl");
}

Arrays taken_like(const ModelFiles& files, const std::string& component, const Arrays& like) {
  const std::shared_ptr<WeightSource> source = files.weights(component);
  Arrays taken;
  for (const auto& [name, array] : like) taken[name] = array_of(source->take(name, array.shape));
  source->require_all_taken({});
  source->require_finite();
  return taken;
}

testing::AssertionResult are_alike(const Arrays& arrays, const Arrays& exact, double bound) {
  if (arrays.size() != exact.size()) return testing::AssertionFailure() << "their names differ";
  for (const auto& [name, array] : exact) {
    const std::vector<float>& values = arrays.at(name).values;
    const double error =
        relative_error(Exact(values.begin(), values.end()), Exact(array.values.begin(), array.values.end()));
    if (std::isnan(error) || error > bound) return testing::AssertionFailure() << name << " is off by " << error;
  }
  return testing::AssertionSuccess();
}

}  // namespace upslope::test

#pragma once

#include <filesystem>
#include <optional>

#include "upslope/io/formats/tensor_file.h"
#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope {

/// A matrix that is stored as the product up * down, or in full as `up`.
struct LoraFactors {
  StoredTensor up;
  std::optional<StoredTensor> down{};
};

/// DoRA's magnitude vector.
struct LoraMagnitudes {
  StoredTensor values;
  bool of_inputs;
  /// In LyCORIS and ComfyUI a strength blends the whole result with the weight. In PEFT it scales the factors alone.
  bool strength_blends;
};

/// The update that a LoRA adds to one weight: scale * up * down, or scale * up. A LoHa or a LoKr has a second matrix.
struct LoraUpdate {
  std::vector<std::string> components;  // the components that the update may be for
  /// The weight may have any of these names, in any layout, and perhaps with underscores for dots.
  std::vector<std::string> names;
  float scale;
  StoredTensor up;
  std::optional<StoredTensor> down;
  std::vector<std::string> keys;  // the file's keys that the update is made from
  std::string layer{};            // the layer's name in the file
  Weight::Update::Kind kind = Weight::Update::Kind::plain;
  std::optional<LoraFactors> second{};
  std::optional<LoraMagnitudes> magnitudes{};
  bool replaces = false;  // `up` is the tensor's new value

  /// Returns whether the update is a plain LoRA's, which only adds scale * up * down.
  bool is_low_rank() const { return down && !second && !magnitudes; }
};

struct LoraFile {
  std::vector<LoraUpdate> updates;
  std::vector<std::string> keys;  // every key that has a meaning, even one that is in no update
};

LoraFile read_lora(const std::filesystem::path& path, const std::vector<LoraAlias>& aliases);
/// Reads tensors that may be in no file. `path` names them, and says where an adapter_config.json would be.
LoraFile read_lora(TensorFile file, const std::filesystem::path& path, const std::vector<LoraAlias>& aliases);

}  // namespace upslope

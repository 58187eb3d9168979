#include "upslope/io/layouts/leftovers.h"

#include <algorithm>

#include "upslope/core/error.h"

namespace upslope {
namespace {

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }
std::string root_of(const std::string& name) { return name.substr(0, name.find('.')); }

/// A batch norm may have its running statistics and nothing else.
bool is_layer_parameter(std::string_view name) {
  const std::string_view leaf = leaf_of(name);
  return leaf == "weight" || leaf == "bias" || leaf == "running_mean" || leaf == "running_var";
}

bool is_training_state(const std::string& name) { return has_word(name, {"ema", "optimizer", "optim", "exp.avg"}); }

/// Recognises an adapter's tensors. Dropping them cannot hide an unmerged PEFT model: PEFT renames the layers that it
/// wraps, so such a model is still refused for lacking its weights.
bool is_adapter_tensor(const std::string& name, const StoredTensor& tensor) {
  return has_word(name, {"lora", "lokr", "hada", "dora"}) || has_word(std::string(leaf_of(name)), {"diff"}) ||
         (leaf_of(name) == "alpha" && tensor.shape.count() == 1);
}

/// Recognises counters, masks and indices. No quantised format keeps its values in these types, but some keep a
/// weight_zero_point.
bool is_integer_buffer(const std::string& name, const StoredTensor& tensor) {
  return (tensor.dtype == "I64" || tensor.dtype == "BOOL") && !leaf_of(name).starts_with("weight") &&
         !is_layer_parameter(name);
}

bool is_rope_table(const std::string& name) {
  return !is_layer_parameter(name) && has_word(name, {"freq", "freqs", "rope", "rotary"});
}

}  // namespace

Names drop_leftovers(StoredTensors& tensors) {
  Names modules;  // the top-level modules that contain a layer
  for (const auto& entry : tensors) {
    if (is_layer_parameter(entry.first)) modules.insert(root_of(entry.first));
  }
  Names worth_warning;
  std::erase_if(tensors, [&](const auto& entry) {
    const std::string& name = entry.first;
    const StoredTensor& tensor = entry.second;
    if (is_integer_buffer(name, tensor) || is_rope_table(name)) return true;
    // A scalar or a vector that belongs to no module is metadata, such as a step count or a schedule. Position
    // embeddings have more axes. So do learned tokens, except in GGUF, whose converters drop leading axes of size 1.
    const bool is_metadata = tensor.shape.rank() <= 1 && !modules.contains(root_of(name)) && !name.ends_with("_token");
    if (!is_metadata && !is_training_state(name) && !is_adapter_tensor(name, tensor)) return false;
    if (tensor.shape.count() > 1 && tensor.dtype != "U8") worth_warning.insert(tensor.name);
    return true;
  });
  return worth_warning;
}

}  // namespace upslope

#include "upslope/io/layouts/layout.h"

#include "upslope/core/error.h"
#include "upslope/io/layouts/config_inference.h"

namespace upslope {
namespace {

/// Splits the weight or the bias of a fused layer, such as a QKV projection, into those of `count` layers.
std::vector<StoredRows> split_fused(const StoredRows& fused, int64_t count, const std::string& name,
                                    const StoredTensors& tensors) {
  const auto matrix = tensors.find(name.substr(0, name.rfind('.')) + ".weight");
  const int64_t width = matrix != tensors.end() && matrix->second.shape.rank() == 2 ? matrix->second.shape[1] : 0;
  const std::vector<int64_t> parts = rows_of_parts(fused.shape.rank() > 0 ? fused.shape[0] : 0, width, count);
  require_input(!parts.empty(), "{}: {} is {}, which is not {} layers in one. Check that it is the right file",
                fused.tensor.file, quote(name), fused.shape, count);
  std::vector<StoredRows> pieces;
  pieces.reserve(parts.size());
  for (int64_t first = 0; const int64_t rows : parts) {
    pieces.push_back(fused.rows(first, rows));
    first += rows;
  }
  return pieces;
}

StoredRows with_change(StoredTensor tensor, RenameRule::Change change) {
  if (change == RenameRule::Change::transpose && tensor.shape.rank() == 2 && block_of(tensor.dtype).values == 1) {
    const Shape strides = tensor.strides.rank() > 0 ? tensor.strides : contiguous_strides(tensor.shape);
    tensor.shape = {tensor.shape[1], tensor.shape[0]};
    tensor.strides = {strides[1], strides[0]};
  }
  StoredRows piece(std::move(tensor));
  piece.swaps_halves = change == RenameRule::Change::swap_halves;
  return piece;
}

}  // namespace

const WeightLayout* find_layout(const Names& names, const Architecture& architecture) {
  for (const WeightLayout& layout : architecture.layouts) {
    if (names.contains(layout.marker)) return &layout;
  }
  return nullptr;
}

const Architecture* detect_architecture(const Names& names, const KnownFamilies& families) {
  for (const Architecture* architecture : architectures_of(families)) {
    if (find_layout(names, *architecture) != nullptr) return architecture;
  }
  return nullptr;
}

std::string wrapper_prefix(const Names& names, const Architecture& architecture) {
  std::string shortest;
  for (const WeightLayout& layout : architecture.layouts) {
    const std::string ending = "." + layout.marker;
    for (const std::string& name : names) {
      if (!name.ends_with(ending)) continue;
      const size_t length = name.size() - ending.size() + 1;
      if (shortest.empty() || length < shortest.size()) shortest = name.substr(0, length);
    }
  }
  return shortest;
}

std::vector<int64_t> rows_of_parts(int64_t rows, int64_t width, int64_t count) {
  const int64_t each = count == 2 ? rows / 2 : width;
  if (width <= 0 || each <= 0 || rows <= (count - 1) * each) return {};
  std::vector<int64_t> parts(static_cast<size_t>(count), each);
  parts.back() = rows - ((count - 1) * each);
  return parts;
}

ComponentWeights in_diffusers_names(const StoredTensors& tensors, const Architecture* architecture) {
  const Names names = names_in(tensors);
  const WeightLayout* layout = architecture != nullptr ? find_layout(names, *architecture) : nullptr;
  const RenameRules rules = layout != nullptr && layout->rules != nullptr ? layout->rules(names) : RenameRules();
  ComponentWeights weights;
  for (const auto& [name, tensor] : tensors) {
    const ConvertedKey to = convert_key(name, rules);
    const StoredRows whole = with_change(tensor, to.change);
    const std::vector<StoredRows> pieces =
        to.names.size() > 1 ? split_fused(whole, std::ssize(to.names), name, tensors) : std::vector{whole};
    for (size_t i = 0; i < to.names.size(); ++i) {
      const auto [known, added] = weights.emplace(to.names[i], ComponentWeight{pieces[i]});
      require_input(added, "{} holds both {} and {}, which are one weight. Use a file in one layout", tensor.file,
                    quote(known->second.base.tensor.name), quote(tensor.name));
    }
  }
  if (layout != nullptr && architecture->restore_shapes != nullptr) architecture->restore_shapes(weights);
  return weights;
}

std::vector<RenameRules> rules_of_all_layouts(const Architecture* architecture, const Names& names) {
  std::vector<RenameRules> all{RenameRules()};
  if (architecture == nullptr) return all;
  for (const WeightLayout& layout : architecture->layouts) {
    if (layout.rules != nullptr) all.push_back(layout.rules(names));
  }
  return all;
}

Config infer_config(const Config& given, const Architecture* architecture, const ComponentWeights& weights,
                    const std::string& file, Names stored) {
  if (architecture == nullptr || architecture->infer_config == nullptr) return given;
  ConfigInference config(given, weights, file, std::move(stored));
  architecture->infer_config(config);
  return config.result();
}

}  // namespace upslope

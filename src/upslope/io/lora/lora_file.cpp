#include "upslope/io/lora/lora_file.h"

#include <algorithm>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/io/formats/scales.h"
#include "upslope/io/lora/lora_keys.h"
#include "upslope/io/lora/peft_scales.h"

namespace upslope {
namespace {

using LayerTensors = std::map<LoraRole, StoredTensor>;

std::map<std::string, LayerTensors> by_layer(const StoredTensors& tensors) {
  std::map<std::string, LayerTensors> layers;
  for (const auto& [key, tensor] : tensors) {
    const LoraKey parsed = parse_lora_key(key);
    const auto [known, is_new] = layers[parsed.layer].emplace(parsed.role, tensor);
    require_input(is_new, "{} holds two adapters of one layer, {} and {}. Save each adapter to a file of its own",
                  tensor.file, quote(known->second.name), quote(key));
  }
  return layers;
}

float alpha_in(const StoredTensor& tensor) {
  const float alpha = tensor.shape.count() == 1 ? tensor.values()[0] : NAN;
  require_input(std::isfinite(alpha), "{}: {} is not one finite number. Download or convert it again", tensor.file,
                quote(tensor.name));
  return alpha;
}

bool has_rows(const StoredTensor& tensor) { return tensor.shape.rank() >= 2 && tensor.shape.count() > 0; }

StoredTensor transposed(const StoredTensor& matrix) {
  const int64_t width = matrix.shape.without(0).count();
  StoredTensor flipped = matrix.with_values({width, matrix.shape[0]}, matrix.values());
  flipped.strides = {1, width};
  return flipped;
}

/// Multiplies a convolution's Tucker core [rank, inner rank, kernel...] by its factor [inner rank, inputs].
std::optional<StoredTensor> times_tucker_core(const StoredTensor& core, const StoredTensor& down) {
  if (!has_rows(core) || core.shape[1] != down.shape[0]) return {};
  const int64_t inner = down.shape[0];
  const int64_t inputs = down.shape.without(0).count();
  const int64_t taps = core.shape.without(0).without(0).count();
  constexpr int64_t max_values = int64_t{1} << 26;
  if (inputs > max_values / (core.shape[0] * taps)) return {};
  const std::vector<float> cores = core.values();
  const std::vector<float> downs = down.values();
  std::vector<float> values(static_cast<size_t>(core.shape[0] * inputs * taps));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t start = (i / taps / inputs * inner * taps) + (i % taps);
    for (int64_t j = 0; j < inner; ++j)
      values[i] += cores[start + (j * taps)] * downs[(j * inputs) + (i / taps % inputs)];
  }
  return down.with_values(core.shape.with(1, inputs), std::move(values));
}

/// Builds the updates of one layer from its tensors. A tensor whose partners are missing goes into no update.
class LayerReader {
 public:
  LayerReader(std::string layer, const LayerTensors& tensors, const PeftScales& peft,
              const std::vector<LoraAlias>& aliases)
      : layer_(std::move(layer)), place_(parse_lora_layer(layer_, aliases)), tensors_(&tensors), peft_(&peft) {}

  void add_to(std::vector<LoraUpdate>& updates) {
    const auto add_full_rank = [&](LoraRole role, float scale, std::initializer_list<const char*> leaves) {
      keys_.clear();
      const std::optional<StoredTensor> whole = take(role);
      if (!whole) return;
      updates.push_back({place_.components, names(leaves), scale, *whole, {}, keys_, layer_});
      updates.back().replaces = role == LoraRole::replacement;
    };
    add_full_rank(LoraRole::replacement, 1, {"", ".weight"});
    add_full_rank(LoraRole::diff, 1, {".weight", "", ".scale"});
    add_full_rank(LoraRole::bias_diff, 1, {".bias"});
    add_full_rank(LoraRole::modulation_diff, 1, {".modulation"});
    keys_.clear();
    std::optional<LoraUpdate> update = factored();
    if (!update) return;
    update->magnitudes = magnitudes();
    update->keys = keys_;
    add_full_rank(LoraRole::up_bias, update->scale, {".bias"});
    updates.push_back(std::move(*update));
  }

 private:
  bool has(LoraRole role) const { return tensors_->contains(role); }

  std::optional<StoredTensor> take(LoraRole role) {
    if (!has(role)) return {};
    keys_.push_back(tensors_->at(role).name);
    return tensors_->at(role);
  }

  std::vector<std::string> names(std::initializer_list<const char*> leaves) const {
    std::vector<std::string> all;
    for (const std::string& name : place_.names) {
      for (const char* leaf : leaves) all.push_back(name + leaf);
    }
    return all;
  }

  /// Reads a pair of factors. When there is a Tucker core, LoHa and LoKr store `up` transposed.
  std::optional<LoraFactors> pair(LoraRole up_role, LoraRole down_role, std::optional<LoraRole> core_role = {}) {
    const std::optional<StoredTensor> up = take(up_role);
    const std::optional<StoredTensor> down = take(down_role);
    if (!up || !down || !has_rows(*up) || !has_rows(*down)) return {};
    const std::optional<StoredTensor> core = core_role ? take(*core_role) : std::nullopt;
    if (!core) return LoraFactors{*up, down};
    const std::optional<StoredTensor> wide = times_tucker_core(*core, *down);
    if (!wide) return {};
    return LoraFactors{up_role == LoraRole::up ? *up : transposed(*up), wide};
  }

  std::optional<LoraFactors> whole_or_pair(LoraRole whole_role, LoraRole up_role, LoraRole down_role,
                                           std::optional<LoraRole> core_role = {}) {
    const std::optional<StoredTensor> whole = take(whole_role);
    if (!whole) return pair(up_role, down_role, core_role);
    return has_rows(*whole) ? std::optional(LoraFactors{*whole}) : std::nullopt;
  }

  std::optional<LoraUpdate> factored() {
    using enum LoraRole;
    using Kind = Weight::Update::Kind;
    Kind kind = Kind::plain;
    std::optional<LoraFactors> first;
    std::optional<LoraFactors> second;
    if (has(up)) {
      first = pair(up, down, middle);
      // PEFT's factors are those of the transposed embedding table.
    } else if (has(embedding_up)) {
      const std::optional<LoraFactors> flipped = pair(embedding_up, embedding_down);
      if (flipped && flipped->down) first = {transposed(*flipped->down), transposed(flipped->up)};
    } else if (has(hada_w1_a)) {
      kind = Kind::hadamard;
      first = pair(hada_w1_a, hada_w1_b, hada_t1);
      second = pair(hada_w2_a, hada_w2_b, hada_t2);
    } else {
      kind = Kind::kronecker;
      first = whole_or_pair(lokr_w1, lokr_w1_a, lokr_w1_b);
      second = whole_or_pair(lokr_w2, lokr_w2_a, lokr_w2_b, lokr_t2);
    }
    if (!first || (kind != Kind::plain && !second)) return {};
    const std::optional<StoredTensor>& ranked =
        kind == Kind::kronecker && second && second->down ? second->down : first->down;
    const float factor = scale(ranked ? ranked->shape[0] : 0);
    return LoraUpdate{place_.components, names({".weight"}), factor, first->up, first->down, {}, layer_, kind, second};
  }

  /// Returns alpha / rank. A LoKr of two full matrices has no rank, and LyCORIS then ignores its alpha.
  float scale(int64_t rank) {
    const std::optional<StoredTensor> alpha = take(LoraRole::alpha);
    if (alpha) return rank == 0 ? 1 : alpha_in(*alpha) / static_cast<float>(rank);
    return peft_->scale(place_.components.empty() ? "transformer." : place_.components[0] + ".", place_.names[0], rank);
  }

  std::optional<LoraMagnitudes> magnitudes() {
    if (const std::optional<StoredTensor> values = take(LoraRole::magnitude)) {
      return LoraMagnitudes{*values, has(LoraRole::embedding_up), false};
    }
    const std::optional<StoredTensor> values = take(LoraRole::dora_scale);
    if (!values) return {};
    return LoraMagnitudes{*values, values->shape.rank() >= 2 && values->shape[1] > 1, true};
  }

  std::string layer_;
  LoraLayer place_;
  const LayerTensors* tensors_;
  const PeftScales* peft_;
  std::vector<std::string> keys_;  // the file's keys that the current update has used
};

/// Keys that name no component are for both transformer and transformer_2, unless the second has keys of its own.
void assign_transformers(std::vector<LoraUpdate>& updates) {
  std::vector<std::string> components{"transformer_2"};
  const bool has_second =
      std::ranges::any_of(updates, [&](const LoraUpdate& update) { return update.components == components; });
  components.insert(components.begin(), "transformer");
  if (has_second) components.pop_back();
  for (LoraUpdate& update : updates) {
    if (update.components.empty()) update.components = components;
  }
}

}  // namespace

LoraFile read_lora(const std::filesystem::path& path, const std::vector<LoraAlias>& aliases) {
  return read_lora(read_tensor_file(path), path, aliases);
}

LoraFile read_lora(TensorFile file, const std::filesystem::path& path, const std::vector<LoraAlias>& aliases) {
  join_scales(file.tensors);
  const PeftScales peft(path, file);
  LoraFile lora;
  for (const auto& [layer, tensors] : by_layer(file.tensors)) {
    const size_t earlier = lora.updates.size();
    LayerReader(layer, tensors, peft, aliases).add_to(lora.updates);
    for (const auto& [role, tensor] : tensors) {
      // An alpha without factors scales nothing, so it does not count as a key.
      const auto is_used = [&name = tensor.name](const LoraUpdate& update) {
        return std::ranges::count(update.keys, name) > 0;
      };
      if (role != LoraRole::alpha || std::ranges::any_of(std::span(lora.updates).subspan(earlier), is_used)) {
        lora.keys.push_back(tensor.name);
      }
    }
  }
  assign_transformers(lora.updates);
  return lora;
}

}  // namespace upslope

#pragma once

#include "upslope/io/config.h"
#include "upslope/io/json.h"
#include "upslope/io/layouts/component_weights.h"
#include "upslope/io/layouts/names.h"

namespace upslope {

/// Infers a component's config from its weights' shapes. It starts as a copy of a given config, which may be empty, and
/// an Architecture's `infer_config` sets the keys that the shapes determine.
class ConfigInference {
 public:
  /// Messages call the weights `file`. `stored` names its tensors, including those that are not weights.
  ConfigInference(Config given, const ComponentWeights& weights, std::string file, Names stored);

  const Config& given() const { return given_; }
  const std::string& file() const { return file_; }
  Config result() const { return {json_, "the config that fits " + file_}; }

  bool has(const std::string& module) const { return any_starts_with(names_, module + "."); }
  bool has_weight(const std::string& name) const { return names_.contains(name); }
  /// Whether the file has a tensor of this name, which may be there only to mark a variant.
  bool has_marker(const std::string& name) const { return stored_.contains(name); }
  /// The number of modules in a ModuleList.
  int64_t length(const std::string& list) const { return module_list_length(names_, list); }
  /// Throws an InputError if the weight is missing, is empty or has fewer axes than `min_rank`.
  const Shape& shape(const std::string& weight, int min_rank = 1) const;
  int64_t out_features(const std::string& layer) const { return shape(layer + ".weight")[0]; }
  int64_t in_features(const std::string& layer) const { return shape(layer + ".weight", 2)[1]; }
  /// The first of the `candidates` that divides `width`. Shapes seldom show the size of a head.
  int64_t head_dim(int64_t width, std::initializer_list<int64_t> candidates) const;

  void set(const char* key, const Json& value) { json_[key] = value; }
  void set_or_null(const char* key, bool has_value, const Json& value) { set(key, has_value ? value : Json()); }
  /// Sets the key unless the given config has it.
  void set_default(const char* key, const Json& value);
  /// Sets attention_head_dim, as head_dim() chooses it, and num_attention_heads.
  void set_heads(int64_t width, std::initializer_list<int64_t> candidates);
  /// Sets the heads of `attention`, which has a norm_q, and forgets the given rotary axes if they were for other heads.
  void set_heads_of(const std::string& attention);
  void erase(const char* key) { json_.erase(key); }

 private:
  Config given_;
  const ComponentWeights* weights_;
  Names names_;
  Names stored_;
  std::string file_;
  Json json_;
};

/// The side of the square that has about this `area`.
int64_t square_side(int64_t area);

}  // namespace upslope

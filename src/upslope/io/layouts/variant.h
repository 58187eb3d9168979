#pragma once

#include <functional>
#include <optional>

#include "upslope/io/config.h"
#include "upslope/io/json.h"

namespace upslope {

class ModelFiles;

/// A published model, with the values that belong to it but that its weights do not hold.
struct Variant {
  /// How a variant was told from others whose tensors have the same names and shapes.
  struct Guess {
    enum class Evidence : uint8_t { none, name, marker };

    Evidence evidence;
    /// Whether a model's folder runs its transformer as this variant.
    std::function<bool(const ModelFiles& folder)> suits;
  };

  std::string name;                   // shared by all sizes of one model
  std::string repository;             // in diffusers' layout, on either hub; empty for the bundled model
  Json index;                         // its model_index.json, without a transformer_2
  Json scheduler;                     // its scheduler_config.json
  Json transformer = Json::object();  // the keys of its transformer's config that no shape shows
  std::optional<Guess> guess{};       // A folder overrules a guess.

  Config scheduler_config() const { return {scheduler, "the scheduler of " + name}; }
};

/// Gives a name in lower case and without punctuation, since files spell a model's name in many ways.
std::string letters_and_digits(const std::string& name);

/// Whether the letters and digits of a transformer's `_name_or_path` contain one of `words`.
bool is_named(const Config& transformer, std::initializer_list<std::string_view> words);

/// Evidence::name if is_named() holds, and otherwise Evidence::none.
inline Variant::Guess::Evidence evidence_of(const Config& transformer, std::initializer_list<std::string_view> words) {
  return is_named(transformer, words) ? Variant::Guess::Evidence::name : Variant::Guess::Evidence::none;
}

}  // namespace upslope

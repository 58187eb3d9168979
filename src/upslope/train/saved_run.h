#pragma once

#include <filesystem>
#include <optional>

#include "upslope/io/json.h"
#include "upslope/train/identity.h"

namespace upslope::train {

/// What a checkpoint's header says of its run.
struct SavedRun {
  static constexpr const char* metadata_key = "upslope_checkpoint";
  static constexpr int64_t newest_version = 2;

  int64_t version;
  Position position;
  Identity identity;
  Json config;

  static SavedRun of(const Trainer& trainer, const Identity& identity);
  /// Returns nothing if the file does not exist. Throws an InputError if it is not a checkpoint.
  static std::optional<SavedRun> read(const std::filesystem::path& checkpoint);
  Json json() const;

  /// Returns whether `--lora` is merged into the base weights when this run resumes. In version 1 it always is.
  bool merges_lora() const { return version == 1 || identity.lora_is_merged; }

  BaseQuantization quantize_base() const {
    return config.value("quantize_base", Json()) == "int8" ? BaseQuantization::int8 : BaseQuantization::none;
  }

  /// Throws an InputError if `trainer` has another model, data, adapter, seed or split, or has a changed config but no
  /// step left to take. The listener is told of other changes.
  void require_resumable(const Trainer& trainer, const Identity& present, const std::string& name,
                         Listener& listener) const;
};

}  // namespace upslope::train

#pragma once

#include <mutex>

#include "upslope/engine/lru_cache.h"
#include "upslope/engine/model_flags.h"
#include "upslope/io/json.h"
#include "upslope/io/lora/adapted_files.h"

namespace upslope {

/// A model that is opened once, and from which the same model with any LoRAs is made cheaply. An Engine swaps between
/// all of these in place. Any thread may use it.
class AdaptedModels {
 public:
  struct Adapted {
    std::shared_ptr<const Model> model;
    Json record;  // This is its model_record().
  };

  using Lora = ModelRequest::Lora;

  /// The request's own LoRAs are part of the base. `arguments` are those that named the model.
  AdaptedModels(const ModelRequest& request, const Arguments& arguments, Listener& listener);

  const Adapted& base() const { return base_; }
  /// Parses a LoRA's file, unless it is among the latest and has not been changed since. Deleting it changes nothing.
  Lora open(Lora lora);
  /// Returns the base with these LoRAs added. The listener is warned only if that is not among the latest.
  Adapted with(const std::vector<Lora>& loras, Listener& listener);

 private:
  struct File {
    std::string version;  // This changes with the file, and with its PEFT config.
    std::shared_ptr<const LoraFile> contents;
    std::string digest;
  };

  struct Combination {
    std::vector<Lora> loras;  // These keep alive the contents whose addresses are in the key.
    Adapted adapted;
  };

  AdaptedFiles files_;
  Adapted base_;
  std::mutex mutex_;
  LruCache<File> parsed_;
  LruCache<Combination> combinations_;
};

}  // namespace upslope

#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "upslope/io/config.h"
#include "upslope/io/layouts/checkpoint_tables.h"

namespace upslope {

/// Reports how many of a file's bytes have arrived. It is called often, and has `done` equal to `total` exactly once,
/// when the file is complete.
using DownloadProgress = std::function<void(std::string_view file, uint64_t done, uint64_t total)>;

struct HubOptions {
  std::string hub = "huggingface";  // or "modelscope"
  /// The weights of these components, or the files of these tokenizers, are not needed. They are named as in
  /// model_index.json.
  std::set<std::string> components_without_weights{};
  DownloadProgress progress{};
  /// Is called with a hub's model_index.json before anything else is fetched, and throws if the model is not supported.
  std::function<void(const Config& index)> check_index{};
  /// If this set is not empty, nothing is fetched for components outside it.
  std::set<std::string> only_components{};
  /// The families' tables recognise original repositories, and refuse weights that cannot be run before they are
  /// downloaded.
  KnownFamilies families{};
  /// Is called before the download of a model whose licence one of the families lists as restricted.
  std::function<void(const std::string& message)> warn{};
};

/// Returns `name` itself if that path exists. Otherwise `name` is a repository id, ORG/NAME, and the result is the
/// snapshot in either hub's cache that has every needed file. If there is none, the files are downloaded from
/// `options.hub`.
std::filesystem::path find_model(const std::string& name, const HubOptions& options);

/// Returns a LoRA's file, given that file, a folder or a repository id. In the last two it is `weight_name`, or if that
/// is empty the file that diffusers or PEFT saves, or else the only safetensors file.
std::filesystem::path find_lora(const std::string& name, const std::string& weight_name, const HubOptions& options);

}  // namespace upslope

#include "upslope/io/checkpoint.h"

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/json.h"

namespace upslope {

namespace fs = std::filesystem;

Checkpoint::Checkpoint(fs::path folder, const std::string& stem) : folder_(std::move(folder)) {
  for (const std::string_view variant : {"", ".bf16", ".fp16"}) {
    const fs::path index = folder_ / fmt::format("{}.safetensors.index{}.json", stem, variant);
    const fs::path single = folder_ / fmt::format("{}{}.safetensors", stem, variant);
    if (is_named(index)) {
      add_shards(index);
    } else if (is_named(single)) {
      add_file(single);
    }
    if (!files_.empty()) return;
  }
  throw InputError(
      "{0}.safetensors is missing, and so is {0}.safetensors.index.json, which would name its shards. "
      "Download this part of the model as safetensors",
      (folder_ / stem).string());
}

void Checkpoint::add_file(const fs::path& path) {
  for (const auto& [name, entry] : files_.emplace_back(path).entries()) {
    const auto [known, added] = file_of_.emplace(name, files_.size() - 1);
    require_input(added, "{} and {} both hold {}, so they are shards of different checkpoints. Download them again",
                  files_[known->second].path().string(), path.string(), excerpt(name));
  }
}

void Checkpoint::add_shards(const fs::path& index) {
  const Json weight_map = read_json_object(index).value("weight_map", Json());
  require_input(weight_map.is_object() && !weight_map.empty(), "{} has no weight_map. Download it again",
                index.string());
  std::set<std::string> shards;
  for (const auto& [name, value] : weight_map.items()) {
    const std::string shard = value.is_string() ? value.get<std::string>() : "";
    require_input(!shard.empty() && fs::path(shard).filename() == shard,
                  "{} names the shard {}, which is not a file name in its folder. Download it again", index.string(),
                  excerpt(value));
    if (shards.insert(shard).second) add_file(folder_ / shard);
    require_input(has(name), "{} lacks {}, which {} puts there. Download both again", (folder_ / shard).string(),
                  excerpt(name), index.string());
  }
}

Weight Checkpoint::take(const std::string& name, const Shape& shape) {
  const auto found = file_of_.find(name);
  require_input(found != file_of_.end(),
                "{} asks for {} {}, which the weights beside it lack. Use the config and the weights of one model",
                config_path(), name, shape);
  const Safetensors& file = files_[found->second];
  Weight weight = file.weight(name);
  require_input(weight.shape() == shape,
                "{} in {} is {}, but {} asks for {}. Use the config and the weights of one model", name,
                file.path().string(), weight.shape(), config_path(), shape);
  taken_.insert(name);
  return weight;
}

void Checkpoint::require_all_taken(std::span<const std::string_view> unneeded) const {
  for (const auto& entry : file_of_) {
    const std::string& name = entry.first;
    if (taken_.contains(name) || std::ranges::any_of(unneeded, [&](auto start) { return name.starts_with(start); })) {
      continue;
    }
    throw InputError("{} holds {}, for which {} has no place. Use the config and the weights of one model",
                     files_[entry.second].path().string(), excerpt(name), config_path());
  }
}

void Checkpoint::require_finite() const {
  for (const std::string& name : taken_) {
    throw_if_interrupted();
    const Safetensors& file = files_[file_of_.at(name)];
    require_input(file.weight(name).is_finite(), "{} in {} holds a NaN or an infinity. Download or convert it again",
                  name, file.path().string());
  }
}

}  // namespace upslope

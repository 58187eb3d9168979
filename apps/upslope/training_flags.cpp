#include "training_flags.h"

#include <algorithm>
#include <set>

#include "upslope/core/error.h"
#include "upslope/train/continued_lora.h"

namespace upslope::cli {

train::TrainingConfig read_training_config(const Arguments& arguments, const Model& model) {
  train::TrainingConfig config = train::TrainingConfig::defaults_for(model);
  train::training_options().read(arguments, config);
  if (config.lora_rank == 0) {
    require_input(model.training_info().transformer.has_value(),
                  "not all weights of {} can be trained, but only a LoRA. Give a --lora_rank above 0", model.name());
    for (const char* flag : {"lora_alpha", "lora_target_modules", "quantize_base"}) {
      require_input(!arguments.has(flag), "--{} cannot be used: --lora_rank 0 trains all weights. Leave one out", flag);
    }
    if (!arguments.has("learning_rate")) config.learning_rate /= 10;
    return config;
  }
  if (!arguments.has("lora_alpha")) config.lora_alpha = static_cast<double>(config.lora_rank);
  const std::set<std::string> targets(config.lora_target_modules.begin(), config.lora_target_modules.end());
  config.lora_target_modules.assign(targets.begin(), targets.end());
  return config;
}

std::vector<std::filesystem::path> adopt_loras(const Arguments& arguments, std::span<const ModelRequest::Lora> loras,
                                               const Model& model, train::TrainingConfig& config) {
  std::vector<std::filesystem::path> files;
  for (const std::string& transformer : model.transformer_names()) {
    std::vector<std::filesystem::path> own;
    for (const ModelRequest::Lora& lora : loras) {
      if (lora.transformer.empty() || lora.transformer == transformer) own.push_back(lora.file);
    }
    require_input(!own.empty(), "the {} has no LoRA to continue. Give both --lora_high_noise and --lora_low_noise",
                  transformer);
    require_input(own.size() == 1,
                  "--lora {} cannot be continued beside {}: a run has one LoRA. Give one, or --lora_rank 0 to merge "
                  "them and train all weights",
                  own.back().string(), own[0].string());
    files.push_back(own[0]);
  }
  std::vector<train::LoraSize> sizes(files.size());
  std::ranges::transform(files, sizes.begin(), train::size_of_continuable);
  const train::LoraSize size = std::ranges::max(sizes, {}, &train::LoraSize::rank);
  require_input(!arguments.has("lora_rank") || config.lora_rank == size.rank,
                "--lora {} is of rank {}, and cannot be continued at --lora_rank {}. Leave that flag out",
                files[0].string(), size.rank, config.lora_rank);
  config.lora_rank = size.rank;
  if (!arguments.has("lora_alpha")) config.lora_alpha = size.alpha;
  if (!arguments.has("lora_target_modules")) config.lora_target_modules.clear();
  return files;
}

std::string needed_folder(const Arguments& arguments, const std::string& flag) {
  require_input(!arguments.text(flag, "").empty(), "--{0} is needed. Give --{0} DIR", flag);
  return arguments.text(flag, "");
}

}  // namespace upslope::cli

#include "upslope/engine/prompt_cache.h"

#include "upslope/engine/job_record.h"

namespace upslope {

std::string PromptCache::key_for(std::span<const std::string> prompts, const JobPlan& plan, const Model& model) {
  const auto is_read = [](const SettingsTable::Row& row) { return row.stage == Stage::encode; };
  Json key = model.options().where(is_read).record(plan.settings);
  key["prompt"] = std::vector(prompts.begin(), prompts.end());
  for (const auto& [name, pictures] : model.prompt_inputs(plan.inputs)) {
    key[name] = {digests_of(pictures), sizes_of(pictures)};
  }
  return key.dump();
}

}  // namespace upslope

#pragma once

#include "serve/order.h"
#include "upslope/engine/adapted_models.h"
#include "upslope/engine/job_plan.h"
#include "upslope/parallel/mesh.h"

namespace upslope::serve {

/// What a server can make: its model, alone and with any of the named LoRAs. Any thread may use it.
struct Catalogue {
  static constexpr size_t most_loras = 8;  // One request may name this many.

  std::string name;
  std::unique_ptr<AdaptedModels> models;
  std::map<std::string, AdaptedModels::Lora> lora_modules;
  Arguments::Values default_shortcuts;  // These apply to a request that names no shortcut.
  std::optional<size_t> max_device_memory;
  int64_t max_pixels;
  bool has_metadata;
  Placement placement{};
  ParallelConfig parallel{};

  const Model& base() const { return *models->base().model; }
  bool is_called(const std::string& word) const { return word == name || word == base().name(); }
  std::vector<std::string> loras() const;

  /// These throw an InputError, which is an OptionError where a field is at fault.
  std::shared_ptr<const Model> model_for(const Order& order) const;
  JobPlan plan_for(const Order& order, Listener& listener) const;
  /// Rebuilds the plan from a stored `record`, which an earlier server may have written.
  JobPlan plan_of(const Order& order, const Json& record) const;

 private:
  AdaptedModels::Lora lora_called(const std::string& word) const;
  AdaptedModels::Adapted adapted_for(const Order& order) const;
  JobPlan completed(JobPlan plan, const Order& order) const;
};

}  // namespace upslope::serve

#include "serve/catalogue.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "serve/uploads.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/planning/presets.h"

namespace upslope::serve {
namespace {

std::string as_flag(const Json& record, const std::string& flag) {
  return record.contains(flag) ? fmt::format("--{} {}", flag, excerpt(record[flag])) : "no --" + flag;
}

}  // namespace

std::vector<std::string> Catalogue::loras() const {
  std::vector<std::string> names;
  names.reserve(lora_modules.size());
  for (const auto& entry : lora_modules) names.push_back(entry.first);
  return names;
}

// A module's own name may hold a colon.
AdaptedModels::Lora Catalogue::lora_called(const std::string& word) const {
  if (lora_modules.contains(word)) return lora_modules.at(word);
  const auto found = lora_modules.find(word.substr(0, word.rfind(':')));
  require_option(found != lora_modules.end(),
                 "{} {:.200?} is not among the names that this server was started with, {}", Field{"lora"}, word,
                 loras());
  AdaptedModels::Lora lora = found->second;
  lora.strength *= strength_in(word).value_or(NAN);
  require_option(std::abs(lora.strength) <= most_strength,
                 "{} {:.200?} gives no strength from -100 to 100. Give NAME or NAME:0.8", Field{"lora"}, word);
  return lora;
}

AdaptedModels::Adapted Catalogue::adapted_for(const Order& order) const {
  require_option(order.loras.size() <= most_loras, "{} names {} LoRAs. Give at most {}", Field{"lora"},
                 order.loras.size(), most_loras);
  std::vector<AdaptedModels::Lora> chosen;
  chosen.reserve(order.loras.size());
  for (const std::string& word : order.loras) chosen.push_back(lora_called(word));
  Listener nobody;  // Each module's warnings were given at the start.
  return models->with(chosen, nobody);
}

std::shared_ptr<const Model> Catalogue::model_for(const Order& order) const { return adapted_for(order).model; }

JobPlan Catalogue::completed(JobPlan plan, const Order& order) const {
  plan.max_device_memory = max_device_memory;
  plan.has_metadata = has_metadata;
  plan.quality = order.quality();
  const auto [model, record] = adapted_for(order);
  plan.record = job_record(record, *model, plan, placement.dtype, parallel);
  return plan;
}

JobPlan Catalogue::plan_for(const Order& order, Listener& listener) const {
  const Model& model = base();
  const Arguments arguments(order.flags);
  JobPlan plan = read_plan(arguments, model, listener, decode_uploads(order.uploads, model));
  const Settings& s = plan.settings;
  const int64_t pixels = s.width * s.height * s.num_frames * std::ssize(s.prompt);
  require_option(pixels <= max_pixels,
                 "{} {} {} {} {} {} make {} pixels in all; this server's limit is {}. Ask for less", Field{"width"},
                 s.width, Field{"height"}, s.height, Field{"num_frames"}, s.num_frames, pixels, max_pixels);

  plan.settings = with_shortcuts(arguments, model, plan.settings, placement, parallel, listener);
  return completed(std::move(plan), order);
}

JobPlan Catalogue::plan_of(const Order& order, const Json& record) const {
  const Model& model = base();
  Listener nobody;
  JobPlan plan{.settings = model.settings_in(record), .inputs = decode_uploads(order.uploads, model)};
  read_inputs(Arguments({}), model, nobody, plan);
  plan.settings.prompt = order.flags.at("prompt");
  plan = completed(std::move(plan), order);
  if (record.contains("digests")) {
    const std::string flag = flag_that_differs(record, plan.record);
    require_input(flag.empty(), "it was ordered with {}, and this server has {}", as_flag(record, flag),
                  record.value(flag, Json()) == plan.record.value(flag, Json()) ? "other contents under that name"
                                                                                : as_flag(plan.record, flag));
  }
  const Shortcuts& ordered = plan.settings.shortcuts;
  require_input(useful_shortcuts(model, plan.settings, placement, parallel, nobody) == ordered,
                "it was ordered with {}, which this server cannot give", flags_for(ordered));
  return plan;
}

}  // namespace upslope::serve

#include "serve/catalogue.h"

#include <fmt/ranges.h>

#include <algorithm>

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
  for (const auto& [lora, model] : models) {
    if (!lora.empty()) names.push_back(lora);
  }
  return names;
}

const std::shared_ptr<const Model>& Catalogue::model_for(const Order& order) const {
  if (const auto found = models.find(order.lora); found != models.end()) return found->second;
  throw OptionError(Message::format("{} {:?} is not among the names that this server was started with, {}",
                                    Field{"lora"}, order.lora, loras()));
}

JobPlan Catalogue::completed(JobPlan plan, const Order& order) const {
  plan.max_device_memory = max_device_memory;
  plan.has_metadata = has_metadata;
  plan.quality = order.quality();
  plan.record = job_record(records.at(order.lora), *model_for(order), plan, placement.dtype, parallel);
  return plan;
}

JobPlan Catalogue::plan_for(const Order& order, Listener& listener) const {
  const Model& model = *model_for(order);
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
  const Model& model = *model_for(order);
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

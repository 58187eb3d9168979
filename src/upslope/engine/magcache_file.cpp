#include "upslope/engine/magcache_file.h"

#include <algorithm>
#include <cmath>

#include "upslope/engine/job_record.h"

namespace upslope {
namespace {

constexpr const char* magcache_format = "upslope-magcache";
constexpr int magcache_version = 1;

Json to_five_places(const std::vector<float>& ratios) {
  Json rounded = Json::array();
  for (const double ratio : ratios) rounded.push_back(std::round(ratio * 1e5) / 1e5);
  return rounded;
}

bool is_list_of_ratios(const Json& list) {
  return list.is_array() && list.size() <= 1000 &&
         std::ranges::all_of(list, [](const Json& x) { return x.is_number() && x >= 0.001 && x <= 1000; });
}

}  // namespace

Json magcache_file(const MagCacheTable& table, const Model& model, const Settings& settings) {
  Json measured_with = settings;
  for (const char* key : {"prompt", "negative_prompt"}) measured_with.erase(key);
  return {{"format", magcache_format},
          {"version", magcache_version},
          {"model", model.name()},
          {"transformer_digest", transformer_fingerprint(model)},
          {"measured_with", measured_with},
          {"mag_ratios", to_five_places(table.ratios)},
          {"negative_mag_ratios", to_five_places(table.negative_ratios)}};
}

MagCacheTable read_magcache_file(const std::filesystem::path& path, const Model& model) {
  const Json file = read_json_object(path);
  const auto at = [&](const char* key) { return file.value(key, Json()); };
  require_input(at("format") == magcache_format,
                "--magcache {} is no MagCache table. Make one with `upslope calibrate`", path.string());
  require_input(
      at("version") == magcache_version,
      "--magcache {} has version {}, but this Upslope reads version {}. Make it again with `upslope calibrate`",
      path.string(), excerpt(at("version")), magcache_version);
  const Json ratios = at("mag_ratios");
  const Json negative = file.value("negative_mag_ratios", Json::array());
  require_input(is_list_of_ratios(ratios) && !ratios.empty() && is_list_of_ratios(negative) &&
                    (negative.empty() || negative.size() == ratios.size()),
                "--magcache {} is damaged: mag_ratios, and any negative_mag_ratios, must have one number from 0.001 to "
                "1000 for each step. Make it again with `upslope calibrate`",
                path.string());
  require_input(at("transformer_digest") == transformer_fingerprint(model),
                "--magcache {} was measured on {}, whose transformer is not this model's. Make a table for this one "
                "with `upslope calibrate`",
                path.string(), excerpt(at("model")));
  return {ratios.get<std::vector<float>>(), negative.get<std::vector<float>>()};
}

}  // namespace upslope

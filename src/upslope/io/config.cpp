#include "upslope/io/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/error.h"
#include "upslope/io/json.h"

namespace upslope {
namespace {

constexpr int64_t largest_size = int64_t{1} << 20;

bool is_size(const Json& value) { return value.is_number_integer() && value >= 1 && value <= largest_size; }

template <class Check>
auto list_of(Check check) {
  return [check](const Json& value) { return value.is_array() && std::all_of(value.begin(), value.end(), check); };
}

}  // namespace

Config::Config(const std::filesystem::path& path) : Config(read_json_object(path), path) {}

Config::Config(const Json& json, std::string origin)
    : origin_(std::move(origin)), json_(std::make_shared<Json>(json)) {}

bool Config::has(std::string_view key) const { return json_->contains(key) && !json_->at(key).is_null(); }

template <class T, class Check>
T Config::get(std::string_view key, T otherwise, const Check& check, std::string_view wanted) const {
  if (!has(key)) return otherwise;
  require(check(json_->at(key)), key, wanted);
  return json_->at(key).get<T>();
}

int64_t Config::size(std::string_view key, int64_t otherwise) const {
  return get(key, otherwise, is_size, fmt::format("a whole number from 1 to {}", largest_size));
}

std::vector<int64_t> Config::sizes(std::string_view key, std::vector<int64_t> otherwise) const {
  return get(key, std::move(otherwise), list_of(is_size), "a list of positive whole numbers");
}

double Config::positive(std::string_view key, double otherwise) const {
  return get(key, otherwise, [](const Json& value) { return value.is_number() && value > 0; }, "a number above 0");
}

double Config::number(std::string_view key, double otherwise) const {
  return get(key, otherwise, std::mem_fn(&Json::is_number), "a number");
}

std::vector<int64_t> Config::indices(std::string_view key) const {
  const auto is_index = [](const Json& value) { return is_size(value) || (value.is_number_integer() && value == 0); };
  return get(key, std::vector<int64_t>(), list_of(is_index), "a list of whole numbers from 0 up");
}

std::vector<float> Config::numbers(std::string_view key, std::vector<float> otherwise) const {
  return get(key, std::move(otherwise), list_of(std::mem_fn(&Json::is_number)), "a list of numbers");
}

bool Config::flag(std::string_view key, bool otherwise) const {
  return get(key, otherwise, std::mem_fn(&Json::is_boolean), "true or false");
}

std::vector<bool> Config::flags(std::string_view key, std::vector<bool> otherwise) const {
  return get(key, std::move(otherwise), list_of(std::mem_fn(&Json::is_boolean)), "a list of true and false");
}

std::string Config::text(std::string_view key, std::string otherwise) const {
  return get(key, std::move(otherwise), std::mem_fn(&Json::is_string), "text");
}

void Config::require_one_of(std::string_view key, std::initializer_list<std::string_view> supported) const {
  const auto found = json_->find(key);
  if (found == json_->end()) return;
  require_input(std::ranges::any_of(supported, [&](std::string_view value) { return Json::parse(value) == *found; }),
                "{}: {} is {}, but Upslope supports only {}. Use a model that docs/models.md lists", origin_, key,
                excerpt(*found), fmt::join(supported.begin(), supported.end(), " or "));
}

void Config::require_equal(std::string_view key, int64_t value, int64_t wanted, std::string_view source) const {
  require(value == wanted, key, fmt::format("{}, {}", wanted, source));
}

void Config::require(bool holds, std::string_view key, std::string_view wanted) const {
  if (holds) return;
  const auto found = json_->find(key);
  throw InputError("{}: {} is {}, but must be {}. Mend the file or download it again", origin_, key,
                   found == json_->end() ? "absent" : excerpt(*found), wanted);
}

}  // namespace upslope

#include "upslope/options/arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "upslope/core/error.h"
#include "upslope/options/suggestion.h"

namespace upslope {
namespace {

template <class T>
T parse(const std::string& flag, std::string_view text, std::string_view wanted) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  require_option(error == std::errc() && end == text.end(), "{} '{}' cannot be used. Give {}", Field{flag}, text,
                 wanted);
  return value;
}

}  // namespace

bool Arguments::has_any(const Flags& flags) const {
  return std::ranges::any_of(flags, [&](const Flag& flag) { return has(flag.name); });
}

std::vector<std::string> Arguments::list(const std::string& flag) const {
  return has(flag) ? values_.at(flag) : std::vector<std::string>();
}

std::string Arguments::text(const std::string& flag, const std::string& otherwise) const {
  return has(flag) ? values_.at(flag).back() : otherwise;
}

std::string Arguments::choice(const std::string& flag, const std::vector<std::string>& choices) const {
  static const std::map<std::string, std::string> pytorch_names{
      {"bf16", "bfloat16"}, {"fp16", "float16"}, {"fp32", "float32"}};
  const std::string chosen = text(flag, choices.front());
  std::vector<std::string> spellings = choices;
  for (const std::string& name : choices) {
    if (chosen == name) return name;
    if (!pytorch_names.contains(name)) continue;
    const std::string& longer = spellings.emplace_back(pytorch_names.at(name));
    if (chosen == longer || chosen == "torch." + longer) return name;
  }
  throw OptionError(Message::format("{} '{:.80}' is unknown. {}Give one of {}", Field{flag}, chosen,
                                    did_you_mean(nearest_name(chosen, spellings)),
                                    fmt::to_string(fmt::join(choices, ", "))));
}

int64_t Arguments::whole(const std::string& flag, int64_t otherwise) const {
  return has(flag) ? parse<int64_t>(flag, text(flag, ""), "a whole number below 2^63") : otherwise;
}

int64_t Arguments::whole(const std::string& flag, int64_t otherwise, int64_t least, int64_t most) const {
  const int64_t value = whole(flag, otherwise);
  if (has(flag)) require_between(flag, value, least, most);
  return value;
}

double Arguments::number(const std::string& flag, double otherwise) const {
  return has(flag) ? parse<double>(flag, text(flag, ""), "a number such as 4.5") : otherwise;
}

std::vector<float> Arguments::numbers(const std::string& flag) const {
  std::vector<float> numbers;
  for (const std::string& word : list(flag)) {
    std::istringstream parts(word);
    for (std::string part; std::getline(parts, part, ',');)
      numbers.push_back(parse<float>(flag, part, "numbers such as 1000 757 522"));
  }
  return numbers;
}

std::optional<size_t> Arguments::bytes(const std::string& flag) const {
  if (!has(flag)) return std::nullopt;
  static const std::map<std::string, double> units{{"", 0x1p30},  {"g", 0x1p30},   {"gib", 0x1p30}, {"gb", 1e9},
                                                   {"m", 0x1p20}, {"mib", 0x1p20}, {"mb", 1e6}};
  const std::string whole = text(flag, "");
  double count = 0;
  std::string unit = std::from_chars(whole.data(), whole.data() + whole.size(), count).ptr;
  std::erase(unit, ' ');
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::tolower(c); });
  require_input(units.contains(unit) && count > 0 && count * units.at(unit) <= 0x1p44,
                "--{} '{}' cannot be used. Give a size such as 16GiB or 900MiB", flag, whole);
  return static_cast<size_t>(count * units.at(unit));
}

}  // namespace upslope

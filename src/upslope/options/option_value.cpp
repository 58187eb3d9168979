#include "upslope/options/option_value.h"

#include <fmt/ranges.h>

#include <random>

namespace upslope {

Flag ValueType::flag(const std::string& name) const {
  switch (kind) {
    case Kind::on_off: return {name, "", "", Flag::Takes::nothing};
    case Kind::whole: return {name, "N"};
    case Kind::seed: return {name, "N|random"};
    case Kind::number: return {name, "X"};
    case Kind::numbers: return {name, "X", "", Flag::Takes::several};
    case Kind::text: return {name, "TEXT"};
    case Kind::texts: return {name, "TEXT", "", Flag::Takes::several};
    default: return {name, fmt::to_string(fmt::join(choices, "|"))};
  }
}

Json ValueType::parse(const Arguments& arguments, const std::string& name) const {
  switch (kind) {
    case Kind::on_off: return true;
    case Kind::whole: return arguments.whole(name, 0);
    case Kind::seed:  // The noise uses only 32 bits of a seed.
      require_option(arguments.text(name, "") != "-1", "{} -1 cannot be used. For a new seed, give random",
                     Field{name});
      return arguments.text(name, "") == "random" ? std::random_device()() : arguments.whole(name, 0, 0, INT64_MAX);
    case Kind::number: return arguments.number(name, 0);
    case Kind::numbers: return arguments.numbers(name);
    case Kind::text: return arguments.text(name, "");
    case Kind::texts: return arguments.list(name);
    default: return arguments.choice(name, choices);
  }
}

Json ValueType::from_record(const Json& value, const std::string& name) const {
  if (kind == Kind::choice)
    return Arguments(Arguments::Values{{name, {value.get<std::string>()}}}).choice(name, choices);
  return kind == Kind::texts && !value.is_array() ? Json::array({value}) : value;
}

void Limits::require(const Json& value, const std::string& name) const {
  if (value.is_array()) {
    for (const float each : value) require_between(name, each, static_cast<float>(least), static_cast<float>(most));
  } else if (value.is_number_integer()) {
    require_between(name, value.get<int64_t>(), static_cast<int64_t>(least), static_cast<int64_t>(most));
  } else if (!value.is_null()) {
    require_between(name, value.get<double>(), least, most);
  }
}

}  // namespace upslope

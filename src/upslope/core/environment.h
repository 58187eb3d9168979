#pragma once

#include <cstdlib>
#include <string_view>

namespace upslope {

/// The variable's value; empty where it is not set.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// Whether the variable is set to anything but 0.
inline bool switched_on(const char* name) { return !environment(name).empty() && environment(name) != "0"; }

}  // namespace upslope

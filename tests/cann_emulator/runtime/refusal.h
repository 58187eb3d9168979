#pragma once

#include <concepts>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cann_emulator/api.h"

namespace cann_emulator {

/// The vendor's status numbers.
namespace code {
constexpr int not_initialised = 100001;
constexpr int initialised_twice = 100002;
constexpr int bad_parameter = 107000;
constexpr int bad_device = 107001;
constexpr int no_context = 107002;
constexpr int foreign_stream = 107003;
constexpr int no_timestamp = 107006;
constexpr int capture_dependency = 107024;
constexpr int stream_captured = 107027;
constexpr int event_captured = 107028;
constexpr int stream_not_captured = 107029;
constexpr int unsafe_in_capture = 107030;
constexpr int null_argument = 161001;
constexpr int bad_argument = 161002;
constexpr int unsupported = 207000;
constexpr int out_of_memory = 207001;
constexpr int internal = 500000;
constexpr int event_pending = 507006;
constexpr int core_fault = 507015;
constexpr int driver = 507899;
constexpr int no_kernel = 561003;
}  // namespace code

using Shape = std::vector<int64_t>;

/// Becomes a status and a recent error message at the C boundary.
struct Refusal : std::runtime_error {
  Refusal(int number, const std::string& message) : std::runtime_error(message), status(number) {}
  int status;
};

std::string text(std::string_view words);
template <std::integral T>
std::string text(T number) {
  return std::to_string(number);
}
std::string text(const Shape& shape);
std::string text(aclDataType type);

template <class... Parts>
[[noreturn]] void refuse(int status, const Parts&... parts) {
  std::string message;
  (message.append(text(parts)), ...);
  throw Refusal(status, message);
}

template <class... Parts>
void require(bool holds, int status, const Parts&... parts) {
  if (!holds) refuse(status, parts...);
}

template <class T>
T& result(T* pointer) {
  if (!pointer) refuse(code::bad_parameter, "a pointer for a result is null");
  return *pointer;
}

}  // namespace cann_emulator

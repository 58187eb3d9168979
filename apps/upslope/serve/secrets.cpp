#include "serve/secrets.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <random>

namespace upslope::serve {

std::string random_token() {
  std::random_device random("/dev/urandom");
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

bool is_same_secret(std::string_view guess, std::string_view secret) {
  if (secret.empty()) return false;
  size_t difference = guess.size() ^ secret.size();
  for (size_t i = 0; i < guess.size(); ++i) difference |= static_cast<uint8_t>(guess[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

std::string without_folders(std::string message) {
  constexpr std::string_view before_a_path = " \n\"'[(:=";
  for (size_t at = message.find('/'); at != std::string::npos; at = message.find('/', at + 1)) {
    if (at > 0 && before_a_path.find(message[at - 1]) == std::string_view::npos) continue;
    // A folder's name may hold spaces, so a path is taken to last to the final slash of its clause.
    const size_t clause_end = std::min(message.find(": ", at), message.find('\n', at));
    message.erase(at, message.rfind('/', clause_end) + 1 - at);
  }
  return message;
}

}  // namespace upslope::serve

#include "serve/guard.h"

#include <arpa/inet.h>
#include <strings.h>

#include <algorithm>

#include "serve/secrets.h"

namespace upslope::serve {
namespace {

std::string without_port(const std::string& authority) {
  if (authority.starts_with('[')) return authority.substr(1, authority.find(']') - 1);
  return authority.substr(0, authority.find(':'));
}

}  // namespace

std::string in_lower_case(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

bool is_loopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  in6_addr long_address{};
  if (inet_pton(AF_INET6, host.c_str(), &long_address) == 1) return IN6_IS_ADDR_LOOPBACK(&long_address);
  const std::string name = in_lower_case(host);
  return name == "localhost" || name == "localhost.";
}

void Guard::operator()(const HttpRequest& request) const {
  if (request.path == "/health" || request.path == "/" || request.path.starts_with("/page/")) return;
  if (!api_key.empty()) {
    constexpr std::string_view scheme = "Bearer ";
    const std::string given = request.header("Authorization");
    if (strncasecmp(given.c_str(), scheme.data(), scheme.size()) == 0 &&
        is_same_secret(std::string_view(given).substr(scheme.size()), api_key)) {
      return;
    }
    throw Refusal(401, "", "this server needs its API key, in the header `Authorization: Bearer KEY`");
  }
  const std::string host = in_lower_case(request.header("Host"));
  const std::string origin = in_lower_case(request.header("Origin"));
  if (!origin.empty() && origin != "http://" + host && origin != "https://" + host) {
    throw Refusal(403, "", "a page of another site may not use this server, unless it is started with --api_key");
  }
  // The Host check stops DNS rebinding, in which another site points its own name at this machine.
  if (listens_on_loopback && !host.empty() && !is_loopback(without_port(host))) {
    throw Refusal(403, "", "Host {:.80?} is not this machine. To serve through a proxy, start with --api_key", host);
  }
}

}  // namespace upslope::serve

#include "upslope/io/hub/client.h"

#include <algorithm>
#include <charconv>
#include <thread>

#include "upslope/core/environment.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/stopwatch.h"

namespace upslope {
namespace {

constexpr size_t largest_reply = 16'000'000;
constexpr int most_tries = 6;

double number_or(std::string_view text, double otherwise) {
  std::from_chars(text.begin(), text.end(), otherwise);
  return otherwise;
}

}  // namespace

HttpReply HubClient::get(const std::string& path, uint64_t from, const decltype(HttpRequest::receive)& receive) const {
  HttpRequest request{
      .url = endpoint + path, .headers = {}, .most_silent_seconds = most_silent_seconds, .receive = receive};
  if (from > 0) request.headers.push_back(fmt::format("Range: bytes={}-", from));
  if (!token.empty()) {
    require_input(std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; }),
                  "the token for {} holds a space or a strange character. Copy it again, and {}", endpoint,
                  how_to_log_in);
    request.headers.push_back("Authorization: Bearer " + token);
    if (!token_cookie.empty()) request.headers.push_back(fmt::format("Cookie: {}={}", token_cookie, token));
  }
  return network().get(request);
}

std::pair<Json, HttpReply> HubClient::get_json(const std::string& path) const {
  for (int tries = 1;; ++tries) {
    std::string body;
    const HttpReply reply = get(path, 0, [&](const HttpReply& /*reply*/, std::string_view bytes) {
      if (body.append(bytes).size() > largest_reply) refuse_reply(fmt::format("over {} bytes", largest_reply));
    });
    if (!reply.succeeded()) {
      wait_or_give_up(reply, reply.status == 0 ? most_tries : tries);  // with no network, say so at once
      continue;
    }
    try {  // wrapped, since a list of files is an array
      return {parse_json_object(R"({"reply":)" + body + "}", path).at("reply"), reply};
    } catch (const InputError&) {
      refuse_reply(excerpt(body.substr(0, 100)));
    }
  }
}

void HubClient::wait_or_give_up(const HttpReply& reply, int failures_in_a_row) const {
  const std::string code = reply.header("x-error-code");
  if (code == "GatedRepo") refuse_as_gated();
  const bool may_pass = reply.status < 400 || reply.status == 408 || reply.status == 429 || reply.status >= 500;
  require_input(may_pass,
                "--model {} is not a folder, and {} does not have it or does not show it {} (HTTP {}). Check the name "
                "and --hub. If it is private or gated, get access at {} and {}",
                model, endpoint, token.empty() ? "without a token" : "for your token", reply.status, page,
                how_to_log_in);
  require<Error>(failures_in_a_row < most_tries,
                 "fetching {} from {} failed: {}. Run again to go on from where it stopped, or set {} to a mirror, or "
                 "try the other --hub",
                 model, endpoint, reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure,
                 endpoint_variable);
  const int usual = (1 << failures_in_a_row) / 2 - 1;
  pause_for(std::min(60.0, number_or(reply.header("retry-after"), usual)));
}

void HubClient::refuse_as_gated() const {
  throw InputError("--model {} is gated, and {}. Accept its terms at {}, and {}", model,
                   token.empty() ? "no token is set" : "your token does not open it", page, how_to_log_in);
}

void HubClient::refuse_reply(std::string_view flaw) const {
  throw Error("{} sent a reply about {} that cannot be used: {:.200}. Check {} and any proxy", endpoint, model, flaw,
              endpoint_variable);
}

std::string endpoint_from(std::initializer_list<const char*> variables, std::string_view otherwise) {
  const auto* set = std::ranges::find_if(variables, [](const char* name) { return !environment(name).empty(); });
  std::string url(set == variables.end() ? otherwise : environment(*set));
  url.erase(url.find_last_not_of('/') + 1);
  return url.find("://") == std::string::npos ? "https://" + url : url;
}

double timeout_from(const char* variable) {
  const double seconds = number_or(environment(variable), 0);
  return seconds > 0 ? seconds : 30;
}

void pause_for(double seconds) {
  for (const Stopwatch watch; watch.seconds() < seconds;) {
    throw_if_interrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace upslope

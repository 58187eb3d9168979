#pragma once

#include <string>
#include <vector>

#include "upslope/io/hub/network.h"
#include "upslope/io/json.h"

namespace upslope {

/// Asks a hub about one model, and words its refusals.
struct HubClient {
  std::string model;
  std::string endpoint;
  std::string token;
  std::string token_cookie;  // its name, where the hub wants the token as a cookie too
  double most_silent_seconds;

  // For messages.
  std::string page;
  std::string how_to_log_in;
  std::string endpoint_variable;
  std::string cache_variable;

  /// One try at the endpoint's `path`, from a byte on. Where the hub rejects the token, one more without it.
  HttpReply get(const std::string& path, uint64_t from, const decltype(HttpRequest::receive)& receive) const;
  /// At most 16 MB. Tries again while the hub is busy.
  std::pair<Json, HttpReply> get_json(const std::string& path) const;

  /// After a failure: waits if another try is worth making, and throws what went wrong if not.
  void wait_or_give_up(const HttpReply& reply, int failures_in_a_row) const;
  [[noreturn]] void refuse_as_gated(std::string_view detail = "") const;
  [[noreturn]] void refuse_reply(std::string_view flaw) const;
};

/// The first of these variables that is set, or `otherwise`, as a URL with no slash at its end.
std::string endpoint_from(std::initializer_list<const char*> variables, std::string_view otherwise);
/// The seconds in a variable, or 30.
double timeout_from(const char* variable);
/// Whether a variable is 1, on, yes or true, as huggingface_hub reads it.
bool says_yes(const char* variable);
bool is_offline();

/// Sleeps, but throws Interrupted.
void pause_for(double seconds);

}  // namespace upslope

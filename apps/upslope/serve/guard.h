#pragma once

#include "serve/http.h"

namespace upslope::serve {

std::string in_lower_case(std::string name);
bool is_loopback(const std::string& host);

/// The server's access control. With an API key, it admits whoever has the key. Without one, it admits any program, but
/// refuses the cross-origin requests that a browser would send for another site's page.
struct Guard {
  std::string api_key;
  bool listens_on_loopback;

  /// Throws a Refusal unless the request is allowed.
  void operator()(const HttpRequest& request) const;
};

}  // namespace upslope::serve

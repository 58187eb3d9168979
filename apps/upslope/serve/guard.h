#pragma once

#include "serve/http.h"

namespace upslope::serve {

bool is_loopback(const std::string& host);

/// Who may use a server. With a key, whoever has it. Without one, any program, but no page of another site, which a
/// browser would otherwise let send requests to this machine.
struct Guard {
  std::string api_key;
  bool listens_on_loopback;

  /// A Refusal unless the request may go on.
  void operator()(const HttpRequest& request) const;
};

}  // namespace upslope::serve

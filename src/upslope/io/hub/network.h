#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace upslope {

struct HttpReply {
  int status = 0;                                // 0 where none came
  std::map<std::string, std::string> headers{};  // by their names in lower case
  std::string failure{};                         // why the transfer broke off, if it did

  bool succeeded() const { return status / 100 == 2 && failure.empty(); }
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;  // Authorization and Cookie do not follow a redirect to another host or port
  double most_silent_seconds;
  std::function<void(const HttpReply& reply, std::string_view bytes)> receive;  // the body of a success; may throw
};

class Digest {
 public:
  virtual ~Digest() = default;
  virtual void add(std::string_view bytes) = 0;
  /// In hexadecimal digits.
  virtual std::string finish() = 0;
};

/// What lib/libupslope_downloads.so exports as `upslope_network`. It is a module so that the program starts without
/// libcurl and OpenSSL.
struct HttpModule {
  const char* build_id;
  /// Follows redirects, and throws Interrupted.
  HttpReply (*get)(const HttpRequest& request);
  /// "SHA256" or "SHA1".
  std::unique_ptr<Digest> (*digest)(const char* algorithm);
};

/// Opens the module on first use; an InputError where the build has none.
const HttpModule& network();

}  // namespace upslope

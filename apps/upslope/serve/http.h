#pragma once

// All that the server needs of cpp-httplib, which is slow to compile.

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "upslope/core/error.h"

namespace upslope::serve {

struct HttpRequest {
  struct Part {
    std::string name;
    std::string_view content;
    bool is_file;
  };

  std::string method;
  std::string path;
  std::string id;  // This is the route's :id, or the first group of its regular expression.
  std::map<std::string, std::string> query;
  std::function<std::string(const std::string& name)> header;  // Returns an empty string for a missing header.
  std::string_view body;
  std::vector<Part> form;
  std::function<bool()> has_hung_up;
};

struct HttpReply {
  std::string type;
  std::string body{};
  std::filesystem::path file{};  // If this is set, the file is sent in place of the body.
  int status = 200;
  std::map<std::string, std::string> headers{};
};

/// An HTTP error reply, with the name of the field at fault, if there is one.
class Refusal : public Error {
 public:
  template <class... Args>
  Refusal(int code, std::string blamed, fmt::format_string<Args...> message, Args&&... args)
      : Error(message, std::forward<Args>(args)...), status(code), field(std::move(blamed)) {}

  int status;
  std::string field;
};

class HttpServer {
 public:
  using Handler = std::function<HttpReply(const HttpRequest&)>;

  struct Route {
    std::string method;
    std::string pattern;
  };

  struct Policy {
    size_t most_connections;  // Clients beyond this limit wait, or take a slow client's place.
    size_t most_body_bytes;
    /// The guard runs before the body is read, and may throw a Refusal.
    std::function<void(const HttpRequest&)> guard;
    std::function<HttpReply(const Refusal&)> explain;
    std::function<void(int status)> count;
  };

  /// Binds the port, or any free one if it is 0. Connections wait until start().
  HttpServer(const std::string& host, int port);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  int port() const { return port_; }
  /// `method` is GET, POST or DELETE.
  void route(std::string_view method, const std::string& pattern, const Handler& handler);
  const std::vector<Route>& routes() const { return routes_; }
  /// Serves on threads of its own.
  void start(const Policy& policy);
  /// Returns once the requests in progress have been answered, or their slow clients dropped.
  void stop();

 private:
  struct Library;

  std::unique_ptr<Library> library_;
  int port_;
  std::vector<Route> routes_;
};

std::string to_base64(const std::string& bytes);

}  // namespace upslope::serve

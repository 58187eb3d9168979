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
  std::string id;  // what stood for :id in the route, or for its regular expression's group
  std::map<std::string, std::string> query;
  std::function<std::string(const std::string& name)> header;  // empty where there is none
  std::string_view body;
  std::vector<Part> form;
  std::function<bool()> has_hung_up;
};

struct HttpReply {
  std::string type;
  std::string body{};
  std::filesystem::path file{};  // in place of the body
  int status = 200;
  std::map<std::string, std::string> headers{};
};

/// A request that is turned away, and the field that is to blame, if one is.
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

  struct Policy {
    size_t most_connections;  // that are served at once; others wait, or take a slow one's place
    size_t most_body_bytes;
    std::function<void(const HttpRequest&)> guard;  // throws a Refusal, before the body is read
    std::function<HttpReply(const Refusal&)> explain;
    std::function<void(int status)> count;
  };

  /// Takes the port, or at 0 any that is free. Connections wait until start().
  HttpServer(const std::string& host, int port);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  int port() const { return port_; }
  /// `method` is GET, POST or DELETE.
  void route(std::string_view method, const std::string& pattern, const Handler& handler);
  /// Serves on threads of its own.
  void start(const Policy& policy);
  /// Returns once the requests in hand have been answered, or their slow clients dropped.
  void stop();

 private:
  struct Library;

  std::unique_ptr<Library> library_;
  int port_;
};

std::string to_base64(const std::string& bytes);

}  // namespace upslope::serve

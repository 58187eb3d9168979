#include "serve/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
#include <httplib.h>

#include <thread>

#include "serve/connections.h"
#include "serve/secrets.h"
#include "upslope/io/descriptor.h"

namespace upslope::serve {
namespace {

using Outcome = httplib::Server::HandlerResponse;

HttpRequest view_of(const httplib::Request& request) {
  HttpRequest view{.method = request.method,
                   .path = request.path,
                   .id = request.path_params.contains("id") ? request.path_params.at("id") : "",
                   .query = {request.params.begin(), request.params.end()},
                   .header = [&request](const std::string& name) { return request.get_header_value(name); },
                   .body = request.body,
                   .form = {},
                   .has_hung_up = request.is_connection_closed};
  if (request.matches.size() > 1) view.id = request.matches.str(1);
  for (const auto& [name, field] : request.form.fields) view.form.push_back({name, field.content, false});
  for (const auto& [name, file] : request.form.files) view.form.push_back({name, file.content, true});
  // `curl -d` labels JSON as a form too.
  if (view.header("Content-Type").starts_with("application/x-www-form-urlencoded") && !view.body.starts_with('{')) {
    for (const auto& [name, value] : request.params) view.form.push_back({name, value, false});
  }
  return view;
}

void fill(httplib::Response& response, HttpReply reply) {
  for (const auto& [name, value] : reply.headers) response.set_header(name, value);
  if (reply.file.empty()) {
    response.status = reply.status;
    response.set_content(std::move(reply.body), reply.type);
  } else {
    // The library picks the status, according to the requested range.
    response.set_file_content(reply.file, reply.type);
  }
}

Refusal too_large(size_t limit) {
  return {413, "", "the request's body is over the limit of {} MiB. Send smaller files, or a shorter prompt",
          limit >> 20};
}

/// Explains an error status that cpp-httplib produced by itself.
Refusal refusal_of(const httplib::Request& request, int status, size_t most_body_bytes) {
  if (status == 404) return {status, "", "there is no {} {:.200?}", request.method, request.path};
  if (status == 413 && !request.body.empty() && request.body.size() < most_body_bytes / 2) {
    return {status, "", "a URL-encoded body may have {} bytes. Send Content-Type: application/json",
            CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH};
  }
  if (status == 413) return too_large(most_body_bytes);
  return {status, "", "the request cannot be read: {}", httplib::status_message(status)};
}

/// Enforces a minimum transfer rate. cpp-httplib times out on silence, but not on a transfer of a byte at a time.
class PacedStream final : public httplib::Stream {
 public:
  PacedStream(httplib::Stream& stream, Connections::Connection& connection)
      : stream_(&stream), connection_(&connection) {}

  ssize_t read(char* bytes, size_t size) override {
    return connection_->pace([&] { return stream_->read(bytes, size); });
  }
  ssize_t write(const char* bytes, size_t size) override {
    constexpr size_t piece = size_t{1} << 16;  // Without this limit, one call could last as long as the client likes.
    return connection_->pace([&] { return stream_->write(bytes, std::min(size, piece)); });
  }

  bool is_readable() const override { return stream_->is_readable(); }
  bool wait_readable() const override { return stream_->wait_readable(); }
  bool wait_writable() const override { return stream_->wait_writable(); }
  bool is_peer_alive() const override { return stream_->is_peer_alive(); }
  void get_remote_ip_and_port(std::string& ip, int& port) const override { stream_->get_remote_ip_and_port(ip, port); }
  void get_local_ip_and_port(std::string& ip, int& port) const override { stream_->get_local_ip_and_port(ip, port); }
  socket_t socket() const override { return stream_->socket(); }
  time_t duration() const override { return stream_->duration(); }

 private:
  httplib::Stream* stream_;
  Connections::Connection* connection_;
};

class ConnectionQueue final : public httplib::TaskQueue {
 public:
  explicit ConnectionQueue(Connections& connections) : connections_(&connections) {}

  bool enqueue(std::function<void()> serve) override {
    try {
      connections_->start(std::move(serve));
      return true;
    } catch (const std::system_error&) {
      return false;  // No thread could be started, so the library closes the socket.
    }
  }
  void shutdown() override { connections_->close(); }

 private:
  Connections* connections_;
};

class PacedServer final : public httplib::Server {
 public:
  std::unique_ptr<Connections> connections;

 private:
  bool process_and_close_socket(socket_t socket) override {
    const Descriptor closed_at_the_end(socket);
    Connections::Connection connection(*connections, socket);
    const auto await_request = [&] {
      return httplib::detail::keep_alive(svr_sock_, socket, keep_alive_timeout_sec_) ? 0 : -1;
    };
    for (bool is_last = false; !is_last && connection.pace(await_request) == 0;) {
      connection.begin_request();
      httplib::detail::SocketStream plain(socket, read_timeout_sec_, 0, write_timeout_sec_, 0);
      PacedStream stream(plain, connection);
      if (!process_request(stream, "", 0, "", 0, false, is_last, nullptr)) break;
    }
    httplib::detail::shutdown_socket(socket);
    return true;
  }
};

}  // namespace

struct HttpServer::Library {
  PacedServer server;
  std::thread listener;
};

HttpServer::HttpServer(const std::string& host, int port) : library_(std::make_unique<Library>()), port_(port) {
  httplib::Server& server = library_->server;
  server.set_tcp_nodelay(true);
  // By default two servers could share a port, and each would get some of the other's requests.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  errno = 0;
  if (port == 0) port_ = server.bind_to_any_port(host);
  if (port == 0 ? port_ < 0 : !server.bind_to_port(host, port)) {
    throw InputError("--host {} --port {} cannot be listened on: {}. Give another", host, port,
                     errno == 0 ? "there is no such address" : system_reason());
  }
}

HttpServer::~HttpServer() { stop(); }

void HttpServer::route(std::string_view method, const std::string& pattern, const Handler& handler) {
  const httplib::Server::Handler answer = [handler](const httplib::Request& request, httplib::Response& response) {
    fill(response, handler(view_of(request)));
  };
  routes_.push_back({std::string(method), pattern});
  if (method == "GET") library_->server.Get(pattern, answer);
  if (method == "POST") library_->server.Post(pattern, answer);
  if (method == "DELETE") library_->server.Delete(pattern, answer);
}

void HttpServer::start(const Policy& policy) {
  using httplib::Request, httplib::Response;
  httplib::Server& server = library_->server;
  Connections& connections = *(library_->server.connections = std::make_unique<Connections>(policy.most_connections));
  server.new_task_queue = [&connections] { return new ConnectionQueue(connections); };
  server.set_payload_max_length(policy.most_body_bytes);
  server.set_default_headers({{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
  server.set_pre_routing_handler([policy](const Request& request, Response& response) {
    // Such a request has no body (RFC 9112), but the library would take the connection's next one for it.
    if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding")) {
      const_cast<Request&>(request).set_header("Content-Length", "0");
    }
    try {  // The library catches no exception during a WebSocket request.
      policy.guard(view_of(request));
      if (request.get_header_value_u64("Content-Length") <= policy.most_body_bytes) return Outcome::Unhandled;
      fill(response, policy.explain(too_large(policy.most_body_bytes)));
    } catch (const Refusal& refusal) {
      fill(response, policy.explain(refusal));
    }
    return Outcome::Handled;
  });
  server.set_exception_handler([policy](const Request& /*request*/, Response& response, const auto& thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Refusal& refusal) {
      fill(response, policy.explain(refusal));
    } catch (const std::exception& error) {
      fill(response, policy.explain({500, "", "{}", without_folders(error.what())}));
    }
  });
  server.set_error_handler([policy](const Request& request, Response& response) {
    if (!response.body.empty()) return;
    fill(response, policy.explain(refusal_of(request, response.status, policy.most_body_bytes)));
  });
  server.set_post_routing_handler(
      [policy](const Request& /*request*/, Response& response) { policy.count(response.status); });
  library_->listener = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

void HttpServer::stop() {
  if (!library_->listener.joinable()) return;
  library_->server.connections->begin_closing();
  library_->server.stop();
  library_->listener.join();
}

std::string to_base64(const std::string& bytes) { return httplib::detail::base64_encode(bytes); }

}  // namespace upslope::serve

#include "serve/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 1024
#include <httplib.h>

#include <thread>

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
  for (const auto& [name, field] : request.form.fields) view.form.push_back({name, field.content, false});
  for (const auto& [name, file] : request.form.files) view.form.push_back({name, file.content, true});
  // `curl -d` calls JSON a form too.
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
    response.set_file_content(reply.file, reply.type);  // the library picks the status, by the range that is asked for
  }
}

Refusal too_large(size_t limit) {
  return {413, "", "the request's body is over the limit of {} MiB. Send a smaller input_reference or prompt",
          limit >> 20};
}

/// For a status that the library has come to by itself.
Refusal refusal_of(const httplib::Request& request, int status, size_t most_body_bytes) {
  if (status == 404) return {status, "", "there is no {} {:.200?}", request.method, request.path};
  if (status == 413 && !request.body.empty() && request.body.size() < most_body_bytes / 2) {
    return {status, "", "a URL-encoded body may have {} bytes. Send Content-Type: application/json",
            CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH};
  }
  if (status == 413) return too_large(most_body_bytes);
  return {status, "", "the request cannot be read: {}", httplib::status_message(status)};
}

}  // namespace

struct HttpServer::Library {
  httplib::Server server;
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
  if (method == "GET") library_->server.Get(pattern, answer);
  if (method == "POST") library_->server.Post(pattern, answer);
  if (method == "DELETE") library_->server.Delete(pattern, answer);
}

void HttpServer::start(const Policy& policy) {
  using httplib::Request, httplib::Response;
  httplib::Server& server = library_->server;
  server.new_task_queue = [most = policy.most_connections] { return new httplib::ThreadPool(most); };
  server.set_payload_max_length(policy.most_body_bytes);
  server.set_default_headers({{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
  server.set_pre_routing_handler([policy](const Request& request, Response& /*response*/) {
    // Such a request has no body (RFC 9112), but the library would take the connection's next one for it.
    if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding")) {
      const_cast<Request&>(request).set_header("Content-Length", "0");
    }
    policy.guard(view_of(request));
    if (request.get_header_value_u64("Content-Length") > policy.most_body_bytes)
      throw too_large(policy.most_body_bytes);
    return Outcome::Unhandled;
  });
  server.set_exception_handler([policy](const Request& /*request*/, Response& response, const auto& thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Refusal& refusal) {
      fill(response, policy.explain(refusal));
    } catch (const std::exception& error) {
      fill(response, policy.explain({500, "", "{}", error.what()}));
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
  library_->server.stop();
  library_->listener.join();
}

std::string to_base64(const std::string& bytes) { return httplib::detail::base64_encode(bytes); }

}  // namespace upslope::serve

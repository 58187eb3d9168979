#pragma once

#include "serve/catalogue.h"
#include "serve/guard.h"
#include "serve/job_store.h"
#include "upslope/engine/engine.h"

namespace upslope::serve {

class Fields;

/// Answers a server's requests for as long as it lives. docs/server.md has the routes.
class Routes {
 public:
  Routes(HttpServer& server, const Guard& guard, const Catalogue& catalogue, Engine& engine, JobStore& store);
  Routes(const Routes&) = delete;
  Routes& operator=(const Routes&) = delete;
  ~Routes();

 private:
  void add_job_routes(bool is_video);
  /// Returns whether the request follows a link to a result, which a browser must be able to open without the API key.
  bool is_link(const HttpRequest& request) const;
  /// Checks all that can be checked, and queues the job.
  StoredJob admit(const Fields& fields, bool is_video);
  /// Admits a job on a route that takes no response_format.
  StoredJob admit(const HttpRequest& request, bool is_video);
  /// Waits for the job to finish, and cancels it if the client disconnects first.
  StoredJob await(const StoredJob& admitted, const HttpRequest& request);
  StoredJob find(const HttpRequest& request, bool is_video) const;
  static Json describe(const StoredJob& job);
  Json describe_model() const;

  HttpReply pictures(const HttpRequest& request, bool is_edit);
  HttpReply list(const HttpRequest& request, bool is_video) const;
  HttpReply content(const StoredJob& job, const HttpRequest& request) const;
  HttpReply metrics();

  HttpServer* server_;
  const Catalogue* catalogue_;
  Engine* engine_;
  JobStore* store_;
  Json openapi_;
  int64_t started_at_ = std::time(nullptr);

  std::mutex admitting_;  // Jobs are admitted one at a time, since decoding a picture and a dry run take memory.
  std::mutex counting_;
  std::map<int, int64_t> replies_;  // Replies are counted by their status.
};

}  // namespace upslope::serve

#include "serve/routes.h"

#include <algorithm>
#include <cmath>

#include "serve/fields.h"
#include "serve/openapi.h"
#include "serve/page.h"
#include "serve/result_settings.h"
#include "serve/secrets.h"
#include "serve/uploads.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/platform.h"
#include "upslope/io/mapped_file.h"

namespace upslope::serve {
namespace {

constexpr size_t most_body_bytes = size_t{32} << 20;
constexpr size_t spare_connections = 256;  // These are in addition to the connections that wait for queued jobs.

struct WarningList final : Listener {
  std::vector<Message> warnings;

  void warn(const Message& message) override { warnings.emplace_back(message); }
};

HttpReply as_reply(const Json& json) {
  return {.type = "application/json", .body = json.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

Json or_null(bool is_there, Json value) { return is_there ? std::move(value) : Json(); }

HttpReply explain(const Refusal& refusal) {
  static const std::map<int, const char*> types{
      {401, "authentication_error"}, {403, "permission_error"}, {429, "rate_limit_error"}};
  const char* const usual_type = refusal.status >= 500 ? "server_error" : "invalid_request_error";
  HttpReply reply = as_reply({{"error",
                               {{"message", refusal.what()},
                                {"type", types.contains(refusal.status) ? types.at(refusal.status) : usual_type},
                                {"param", or_null(!refusal.field.empty(), refusal.field)},
                                {"code", nullptr}}}});
  reply.status = refusal.status;
  if (refusal.status == 401) reply.headers["WWW-Authenticate"] = "Bearer";
  if (refusal.status == 429) reply.headers["Retry-After"] = "1";
  // OpenAI's clients would retry after a 409 or a 5xx, and each retry would queue another job.
  if (refusal.status != 429) reply.headers["x-should-retry"] = "false";
  return reply;
}

std::string query_text(const HttpRequest& request, const std::string& name, const std::string& otherwise) {
  return request.query.contains(name) ? request.query.at(name) : otherwise;
}

size_t query_count(const HttpRequest& request, const std::string& name, size_t otherwise, size_t least, size_t most) {
  const std::string text = query_text(request, name, std::to_string(otherwise));
  for (size_t count = least; count <= most; ++count) {
    if (text == std::to_string(count)) return count;
  }
  throw Refusal(400, name, "{} {:.80?} is out of range. Give a number from {} to {}", name, text, least, most);
}

}  // namespace

Routes::Routes(HttpServer& server, const Guard& guard, const Catalogue& catalogue, Engine& engine, JobStore& store)
    : server_(&server), catalogue_(&catalogue), engine_(&engine), store_(&store) {
  server.route("GET", "/", [](const HttpRequest& /*request*/) { return page_file("index.html"); });
  server.route("GET", "/page/:id", [](const HttpRequest& request) { return page_file(request.id); });
  server.route("GET", "/openapi.json", [this](const HttpRequest& /*request*/) { return as_reply(openapi_); });
  server.route("GET", "/health", [](const HttpRequest& /*request*/) { return as_reply({{"status", "ok"}}); });
  server.route("GET", "/metrics", [this](const HttpRequest& /*request*/) { return metrics(); });
  server.route("GET", "/v1/models", [this](const HttpRequest& /*request*/) {
    return as_reply({{"object", "list"}, {"data", Json::array({describe_model()})}});
  });
  // A model's name on a hub has a slash.
  server.route("GET", "/v1/models/(.{1,300})", [this](const HttpRequest& request) {
    if (catalogue_->is_called(request.id)) return as_reply(describe_model());
    throw Refusal(404, "model", "model {:?} is not here. This server has {:?}", request.id, catalogue_->name);
  });
  server.route("POST", "/v1/images/generations",
               [this](const HttpRequest& request) { return pictures(request, false); });
  server.route("POST", "/v1/images/edits", [this](const HttpRequest& request) { return pictures(request, true); });
  server.route("POST", "/v1/videos/sync",
               [this](const HttpRequest& request) { return content(await(admit(request, true), request), {}); });
  server.route("POST", "/v1/settings",
               [this](const HttpRequest& request) { return as_reply(settings_in_upload(request, *catalogue_)); });
  add_job_routes(true);
  add_job_routes(false);
  openapi_ = openapi_description(server.routes(), catalogue);
  const auto count = [this](int status) {
    const std::scoped_lock lock(counting_);
    ++replies_[status];
  };
  const auto guard_but_links = [this, guard](const HttpRequest& request) {
    if (!is_link(request)) guard(request);
  };
  server.start({store.limits().queue + spare_connections, most_body_bytes, guard_but_links, explain, count});
}

Routes::~Routes() {
  store_->close();
  server_->stop();
}

void Routes::add_job_routes(bool is_video) {
  const std::string jobs = is_video ? "/v1/videos" : "/v1/images";
  server_->route("POST", jobs,
                 [=, this](const HttpRequest& request) { return as_reply(describe(admit(request, is_video))); });
  server_->route("GET", jobs, [=, this](const HttpRequest& request) { return list(request, is_video); });
  server_->route("GET", jobs + "/:id",
                 [=, this](const HttpRequest& request) { return as_reply(describe(find(request, is_video))); });
  server_->route("DELETE", jobs + "/:id", [=, this](const HttpRequest& request) {
    store_->remove(find(request, is_video).id);
    return as_reply({{"id", request.id}, {"object", is_video ? "video.deleted" : "image.deleted"}, {"deleted", true}});
  });
  server_->route("GET", jobs + "/:id/content",
                 [=, this](const HttpRequest& request) { return content(find(request, is_video), request); });
  server_->route("GET", jobs + "/:id/preview", [=, this](const HttpRequest& request) {
    const std::string picture = store_->preview(find(request, is_video).id);
    return HttpReply{.type = "image/png", .body = picture, .status = picture.empty() ? 204 : 200};
  });
}

bool Routes::is_link(const HttpRequest& request) const {
  constexpr std::string_view images = "/v1/images/";
  if (!request.path.starts_with(images) || !request.query.contains("token") || request.query.contains("variant"))
    return false;
  const std::string id = request.path.substr(images.size(), request.path.find('/', images.size()) - images.size());
  return (request.method == "GET" || request.method == "HEAD") &&
         request.path == fmt::format("{}{}/content", images, id) &&
         is_same_secret(request.query.at("token"), store_->link_token(id));
}

StoredJob Routes::admit(const HttpRequest& request, bool is_video) {
  const Fields fields(request);
  fields.require_no_response_format();
  return admit(fields, is_video);
}

StoredJob Routes::admit(const Fields& fields, bool is_video) {
  StoredJob job{
      .model = catalogue_->name, .link_token = fields.wants_urls() ? random_token() : "", .labels = fields.labels()};
  WarningList heard;
  try {
    job.order = fields.order(is_video, *catalogue_);
    const std::scoped_lock lock(admitting_);
    if (fields.is_edit()) translate_edit(job.order, *catalogue_->model_for(job.order), heard);
    const JobPlan plan = catalogue_->plan_for(job.order, heard);
    engine_->dry_run(catalogue_->model_for(job.order), plan);
    job.settings = plan.record_of(0, 1);
  } catch (const OptionError& error) {
    throw fields.refusal_for(error.message());
  } catch (const InputError& error) {
    throw fields.refusal_for(error.what());
  } catch (const Interrupted&) {
    request_interrupt();  // The dry run consumed an interrupt that was meant for the worker.
    throw Refusal(503, "", "the server is stopping");
  }
  if (job.order.flags.contains("preset")) job.settings["preset"] = job.order.flags["preset"][0];
  for (const Message& warning : heard.warnings) job.warnings.push_back(fields.reworded(warning));
  return store_->add(std::move(job));
}

StoredJob Routes::await(const StoredJob& admitted, const HttpRequest& request) {
  while (true) {
    StoredJob job = store_->await(admitted.id);
    if (job.status == StoredJob::failed) throw Error("{}", job.error);
    if (job.is_finished()) return job;
    if (request.has_hung_up()) {
      store_->remove(job.id);
      throw Refusal(499, "", "the client hung up");
    }
  }
}

StoredJob Routes::find(const HttpRequest& request, bool is_video) const {
  StoredJob job = store_->find(request.id);
  if (job.order.is_video != is_video) throw Refusal(404, "id", "{} is not of this route's kind", job.id);
  return job;
}

Json Routes::describe(const StoredJob& job) {
  const auto whole = [](double seconds) { return static_cast<int64_t>(seconds); };
  const auto setting = [&](const char* name) { return job.settings.at(name).get<double>(); };
  Json json{
      {"id", job.id},
      {"object", job.order.is_video ? "video" : "image"},
      {"model", job.model},
      {"status", job.status},
      {"progress", job.status == StoredJob::completed ? 100 : job.progress},
      {"stage", or_null(!job.stage.empty(), job.stage)},
      {"step", or_null(job.steps > 0, job.step)},
      {"steps", or_null(job.steps > 0, job.steps)},
      {"seconds_left", or_null(job.seconds_left > 0, job.seconds_left)},
      {"prompt", job.order.flags.at("prompt")[0]},
      {"size", fmt::format("{}x{}", setting("width"), setting("height"))},
      {"n", job.results()},
      {"created_at", whole(job.created_at)},
      {"completed_at", or_null(job.is_finished(), whole(job.finished_at))},
      {"expires_at", or_null(job.expires(), whole(job.expires_at()))},
      {"inference_time_s", or_null(job.is_finished(), job.finished_at - job.started_at)},
      {"error", or_null(!job.error.empty(), {{"code", "generation_failed"}, {"message", without_folders(job.error)}})},
      {"has_input_reference", job.uploads.contains("image")},
      {"uploads", Json::object()},
      {"request", job.order.fields()},
      {"settings", job.settings},
      {"warnings", job.warnings},
      {"waits_for", or_null(!job.waits_for.empty(), without_folders(job.waits_for))}};
  for (const auto& [input, count] : job.uploads) json["uploads"][upload_field(input)] = count;
  json.update(job.labels);
  if (job.order.is_video) json["seconds"] = fmt::format("{:g}", setting("num_frames") / setting("fps"));
  return json;
}

HttpReply Routes::pictures(const HttpRequest& request, bool is_edit) {
  const Fields fields(request, is_edit);
  const bool wants_urls = fields.wants_urls();
  const StoredJob job = await(admit(fields, false), request);
  Json json = describe(job);
  json["created"] = json["created_at"];
  json["output_format"] = job.order.ending();
  const char* const scheme = request.header("X-Forwarded-Proto") == "https" ? "https" : "http";
  for (size_t i = 0; i < job.results(); ++i) {
    json["data"][i][wants_urls ? "url" : "b64_json"] =
        wants_urls ? fmt::format("{}://{}/v1/images/{}/content?index={}&token={}", scheme, request.header("Host"),
                                 job.id, i, job.link_token)
                   : to_base64(std::string(MappedFile(store_->folder().result_of(job, i)).text()));
  }
  return as_reply(json);
}

HttpReply Routes::list(const HttpRequest& request, bool is_video) const {
  const std::string order = query_text(request, "order", "desc");
  if (order != "asc" && order != "desc") throw Refusal(400, "order", "order {:.80?} must be asc or desc", order);
  const size_t limit = query_count(request, "limit", 20, 1, 100);
  const std::vector<StoredJob> jobs = store_->list({is_video, query_text(request, "after", ""), limit, order == "asc"});
  Json data = Json::array();
  for (size_t i = 0; i < std::min(jobs.size(), limit); ++i) data.push_back(describe(jobs[i]));
  return as_reply({{"object", "list"},
                   {"data", data},
                   {"first_id", data.empty() ? Json() : data.front()["id"]},
                   {"last_id", data.empty() ? Json() : data.back()["id"]},
                   {"has_more", jobs.size() > limit}});
}

HttpReply Routes::content(const StoredJob& job, const HttpRequest& request) const {
  const std::string variant = query_text(request, "variant", "video");
  // The variant `video` is the result, so an uploaded clip has another name.
  const std::string input = input_uploaded_as(variant == "input_video" ? "video" : variant);
  if (variant != "video" && job.uploads.contains(input)) {
    const size_t index = query_count(request, "index", 0, 0, job.uploads.at(input) - 1);
    return {.type = "application/octet-stream", .file = store_->folder().upload_of(job, input, index)};
  }
  if (variant != "video") throw Refusal(400, "variant", "{} has no variant {:.80?}", job.id, variant);
  if (job.status != StoredJob::completed) throw Refusal(409, "id", "{} has no content: it is {}", job.id, job.status);
  return {.type = job.order.media_type(),
          .file = store_->folder().result_of(job, query_count(request, "index", 0, 0, job.results() - 1))};
}

Json Routes::describe_model() const {
  const Model& model = catalogue_->base();
  Json defaults = model.defaults();
  defaults.erase("prompt");
  defaults.erase("seed");
  Json json{{"id", catalogue_->name},
            {"object", "model"},
            {"created", started_at_},
            {"owned_by", "upslope"},
            {"makes_video", model.geometry().temporal_scale > 0},
            {"input_reference", "none"},
            {"inputs", Json::array()},
            {"takes_strength", model.image_to_image().has_value()},
            {"loras", catalogue_->loras()},
            {"max_body_bytes", most_body_bytes},
            {"defaults", defaults}};
  json.update(form_hints(model));
  for (const Flag& flag : model.options().flags()) json["options"].push_back(flag.name);
  for (const InputSpec& input : model.inputs()) {
    const bool is_own = std::ranges::count(model.own_inputs(), input.name, &InputSpec::name) > 0;
    json[upload_field(input.name)] = input.is_required ? "needed" : "optional";
    json["inputs"].push_back({{"field", upload_field(input.name)},
                              {"required", input.is_required},
                              {"max_files", input.most},
                              {"clip", model.is_clip(input.name)},
                              {"needs_strength", !is_own && input.name == model.start_input()}});
  }
  return json;
}

HttpReply Routes::metrics() {
  std::string text;
  const auto open = [&](const char* name, const char* type, const char* help) {
    text += fmt::format("# HELP upslope_{0} {1}\n# TYPE upslope_{0} {2}\n", name, help, type);
  };
  const auto sample = [&](const std::string& name, auto value) { text += fmt::format("upslope_{} {}\n", name, value); };
  const auto gauge = [&](const char* name, const char* help, size_t value) {
    open(name, "gauge", help);
    sample(name, value);
  };
  const JobStore::Counts counts = store_->counts();
  const auto summary = [&](const std::string& name, const char* help, double seconds) {
    open(name.c_str(), "summary", help);
    sample(name + "_sum", seconds);
    sample(name + "_count", counts.runs);
  };
  gauge("jobs_queued", "Jobs that wait.", counts.queued);
  gauge("jobs_running", "Jobs that run.", counts.running);
  gauge("jobs_stored", "Jobs that have neither expired nor been deleted.", counts.stored);
  const MemoryPool::Statistics memory = catalogue_->placement.device->pool().statistics();
  gauge("device_memory_used_bytes", "In tensors, on the first rank.", memory.in_use);
  gauge("device_memory_reserved_bytes", "Held for tensors, on the first rank.", memory.reserved);
  summary("job_running_seconds", "The time that finished jobs ran.", counts.running_seconds);
  summary("job_waiting_seconds", "The time that finished jobs waited.", counts.waiting_seconds);
  open("jobs_total", "counter", "Jobs that have ended.");
  for (const auto& [status, count] : counts.ended) sample(fmt::format("jobs_total{{status=\"{}\"}}", status), count);
  open("http_responses_total", "counter", "Replies sent.");
  const std::scoped_lock lock(counting_);
  for (const auto& [code, count] : replies_) sample(fmt::format("http_responses_total{{code=\"{}\"}}", code), count);
  return {.type = "text/plain; version=0.0.4; charset=utf-8", .body = text};
}

}  // namespace upslope::serve

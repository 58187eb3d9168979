#include <sys/stat.h>

#include <algorithm>

#include "degree_flags.h"
#include "model_flags.h"
#include "ranks.h"
#include "serve/routes.h"
#include "serve/secrets.h"
#include "serve/worker.h"
#include "upslope/core/environment.h"
#include "upslope/engine/job_record.h"
#include "upslope/engine/shortcut_flags.h"
#include "upslope/io/media/clip_writer.h"

namespace upslope::cli {
namespace {

using namespace serve;

constexpr int64_t default_max_pixels = int64_t{1} << 28;

Catalogue read_catalogue(const Arguments& arguments, Console& console) {
  Catalogue catalogue{
      .name = arguments.text("model", ""),
      .models = std::make_unique<AdaptedModels>(find_model_files(arguments, console), arguments, console),
      .lora_modules = {},
      .default_shortcuts = {},
      .max_device_memory = arguments.bytes("max_device_memory"),
      .max_pixels = arguments.whole("max_pixels", default_max_pixels, 1, INT64_MAX),
      .has_metadata = !arguments.has("no_metadata")};
  // Clients see a model's name on a hub, but never a path on this machine.
  if (catalogue.name.empty() || std::filesystem::exists(catalogue.name)) catalogue.name = catalogue.base().name();
  for (const std::string& word : arguments.list("lora_modules")) {
    const std::string name = word.substr(0, word.find('='));
    require_input(name != word && !name.empty() && !catalogue.lora_modules.contains(name),
                  "--lora_modules '{}' cannot be used. Give NAME=FILE, with a name of its own", word);
    const AdaptedModels::Lora lora = catalogue.models->open(read_lora("lora_modules", word.substr(name.size() + 1)));
    catalogue.models->with({lora}, console);  // This checks that it fits the model.
    catalogue.lora_modules.emplace(name, lora);
  }
  const Arguments shortcuts = with_magcache_ratios(arguments, catalogue.base());
  for (const Flag& flag : shortcut_flags()) {
    if (!shortcuts.has(flag.name)) continue;
    catalogue.default_shortcuts[flag.name] =
        flag.takes == Flag::Takes::nothing ? std::vector<std::string>{"true"} : shortcuts.list(flag.name);
  }
  return catalogue;
}

Settings default_job(const Model& model) {
  Settings settings = model.defaults();
  settings.prompt = {""};
  // A small model may not reach its pipeline's default size, and can still serve requests that give one.
  const Geometry geometry = model.geometry();
  const int64_t longest = geometry.most_patches * geometry.patch * geometry.spatial_scale;
  settings.height = std::min(settings.height, longest);
  settings.width = std::min(settings.width, longest);
  Listener nobody;
  return model.fit(settings, nobody);
}

/// Returns an empty string if no key is given.
std::string read_api_key(const Arguments& arguments) {
  std::string key = arguments.text("api_key", std::string(environment("UPSLOPE_API_KEY")));
  require_input(!arguments.has("api_key") || !key.empty(), "--api_key is empty. Give a key, or `none`");
  require_input(std::ranges::all_of(key, [](char c) { return c > ' ' && c <= '~'; }),
                "--api_key cannot go in a header. Give one of ASCII letters, digits and signs, with no spaces");
  return key;
}

Guard make_guard(const std::string& key, const std::string& host, Console& console) {
  Guard guard{key == "none" ? "" : key, is_loopback(host)};
  if (key.empty() && !guard.listens_on_loopback) {
    guard.api_key = random_token();
    console.say("Other machines can reach this server, so it has made a key. --api_key sets a lasting one, or `none`");
    console.say("API key: " + guard.api_key);
  }
  return guard;
}

std::filesystem::path read_job_folder(const Arguments& arguments, int port) {
  if (arguments.has("output_dir")) return arguments.text("output_dir", "");
  return user_folder("XDG_STATE_HOME", ".local/state") / "upslope" / fmt::format("jobs-{}", port);
}

void warn_if_no_ffmpeg(const Model& model, Console& console) {
  try {
    if (model.geometry().temporal_scale > 0) require_ffmpeg("libx264");
  } catch (const InputError&) {
    console.warn("videos will fail: there is no ffmpeg with libx264. Install one, or name it in UPSLOPE_FFMPEG");
  }
}

void run_server(const Arguments& arguments) {
  const std::string host = arguments.text("host", "127.0.0.1");
  require_input(!host.empty(), "--host is empty. Give an address, or 0.0.0.0 for all of this machine's");
  const auto port = static_cast<int>(arguments.whole("port", 8000, 0, 65535));
  const std::string api_key = read_api_key(arguments);
  const JobStore::Limits limits{static_cast<size_t>(arguments.whole("max_queue", 32, 1, 1024)),
                                arguments.whole("expire_after", 0, 1, 10'000'000'000)};
  Console console;
  std::optional<Catalogue> read;
  const auto opened = [&]() -> Catalogue& { return read ? *read : read.emplace(read_catalogue(arguments, console)); };
  const auto workload = [&](DType dtype) {
    const auto& model = opened().models->base().model;
    const Settings settings = default_job(*model);
    return Workload::of(model, settings, model->blank_inputs(settings), dtype);
  };
  start_ranks_if_asked(arguments, workload);

  // The port and the folder come before the model, which may take an hour to fetch.
  std::unique_ptr<HttpServer> server;
  std::unique_ptr<JobStore> store;
  if (launched_rank() == 0) {
    server = std::make_unique<HttpServer>(host, port);
    store = std::make_unique<JobStore>(read_job_folder(arguments, server->port()), limits, console);
  }
  Catalogue& catalogue = opened();
  const RankContext rank_context = join_parallel_job(arguments, workload, console);
  catalogue.placement = rank_context.placement;
  catalogue.parallel = rank_context.mesh.parallel();
  const Model& model = catalogue.base();
  const Settings usual =
      with_shortcuts(arguments, model, default_job(model), rank_context.placement, catalogue.parallel, console);
  Engine engine(rank_context.placement, rank_context.mesh,
                {.ranks_on_device = rank_context.ranks_on_device, .hosts = job_hosts()});
  engine.load(catalogue.models->base().model, catalogue.max_device_memory, console, usual.shortcuts.quantize);
  Worker worker(catalogue, engine, job_hosts());
  if (!server) worker.follow();

  if (!arguments.has("model")) console.say(demo_notice);
  warn_if_no_ffmpeg(model, console);
  umask(S_IRWXG | S_IRWXO);  // Prompts and results are private, unlike a downloaded model.
  worker.queue_stored_jobs(*store);
  const Routes routes(*server, make_guard(api_key, host, console), catalogue, engine, *store);
  console.say(fmt::format(
      "Jobs are kept in {}, {}", read_job_folder(arguments, server->port()).string(),
      limits.expire_after == 0 ? "until they are deleted" : fmt::format("new ones for {} s", limits.expire_after)));
  console.say(fmt::format("Serving {} on {} in {} at http://{}:{}", catalogue.name,
                          rank_context.placement.device->name(), rank_context.placement.dtype,
                          host.find(':') == std::string::npos ? host : "[" + host + "]", server->port()));
  worker.lead(*store);
}

}  // namespace

Command serve_command() {
  const Flags own{
      {"host", "ADDRESS", "The address to listen on; by default 127.0.0.1, which only this machine can reach"},
      {"port", "N", "8000 by default. 0 takes any port that is free"},
      {"api_key", "KEY|none",
       "The key that clients must send. The default is UPSLOPE_API_KEY, or a new key where other machines can reach "
       "the server"},
      {"lora_modules", "NAME=FILE[:STRENGTH]", "LoRAs that a request may ask for by name", Flag::Takes::several},
      {"output_dir", "DIR", "The folder where jobs are kept; ~/.local/state/upslope/jobs-PORT by default"},
      {"expire_after", "SECONDS", "Delete each new job this long after it finishes; by default, never"},
      {"no_metadata", "", "Leave the prompt and the settings out of the results' files", Flag::Takes::nothing},
      {"max_queue", "N", "The number of jobs that may wait; 32 by default"},
      {"max_pixels", "N", "The most pixels in all frames of a job; 268435456 by default"}};
  return {.name = "serve",
          .help = "Keep a model loaded, and serve OpenAI's image and video routes and a page to use them from",
          .examples = {"--port 8000", "--model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --host 0.0.0.0 --preset fast"},
          .flags = own + model_flags() + device_flags() + shortcut_flags() + degree_flags() + rank_flags(),
          .run = run_server};
}

}  // namespace upslope::cli

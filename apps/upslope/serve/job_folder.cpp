#include "serve/job_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include "serve/secrets.h"
#include "upslope/io/pending_file.h"

namespace upslope::serve {
namespace {

namespace fs = std::filesystem;

constexpr const char* deleted_ending = ".deleted";

bool is_job_id(std::string_view name) {
  return (name.starts_with("video_") || name.starts_with("image_")) && name.size() == 38 &&
         name.find_first_not_of("0123456789abcdef", 6) == std::string_view::npos;
}

void write_whole(const fs::path& path, std::string_view bytes) {
  PendingFile file(path);
  file.write(bytes);
  file.commit();
}

Json upgraded(Json stored) {
  if (stored.value("version", 0) == 1) {
    Json whole = StoredJob();  // Version 1 stored no expiry, so its jobs never expire.
    whole.update(stored);
    stored = std::move(whole);
    stored["version"] = 2;
  }
  if (stored.value("version", 0) == 2) {
    stored["uploads"] = stored.at("has_image").get<bool>() ? Json{{"image", 1}} : Json::object();
    stored["version"] = 3;
  }
  if (stored.value("version", 0) == 3) {
    Json& order = stored.at("order");
    const std::string lora = order.value("lora", "");
    order["loras"] = lora.empty() ? Json::array() : Json::array({lora});
    stored["version"] = 4;
  }
  return stored;
}

StoredJob read_record(const fs::path& folder) {
  const Json stored = upgraded(read_json_object(folder / "job.json"));
  require_input(stored.value("version", 0) == StoredJob::stored_version,
                "it is not of version 1 to {}, so a later release of Upslope may have stored it",
                StoredJob::stored_version);
  auto job = stored.get<StoredJob>();
  const bool is_pending = job.status == StoredJob::queued || job.status == StoredJob::in_progress;
  const auto is_count = [&](const char* name) { return job.settings.value(name, 0) > 0; };
  const auto is_upload = [](const auto& upload) {
    return upload.second > 0 && !input_uploaded_as(upload_field(upload.first)).empty();
  };
  require_input(job.id == folder.filename() && (is_pending || job.is_finished()) && job.results() > 0 &&
                    is_count("width") && is_count("height") && is_count("num_frames") && is_count("fps") &&
                    std::ranges::none_of(job.order.flags, [](const auto& flag) { return flag.second.empty(); }) &&
                    std::ranges::all_of(job.uploads, is_upload),
                "its job.json is damaged");
  return job;
}

}  // namespace

JobFolder::JobFolder(fs::path root) : root_(std::move(root)) {
  std::error_code error;
  if (fs::create_directories(root_, error)) fs::permissions(root_, fs::perms::owner_all, error);
  if (!error) lock_ = Descriptor(open((root_ / "upslope.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  require_input(static_cast<bool>(lock_), "--output_dir {} cannot be written: {}. Name another folder", root_.string(),
                error ? error.message() : system_reason());
  // On a file system with no locks, the folder stays unlocked.
  require_input(flock(lock_.number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
                "--output_dir {} is in use by another server. Give each its own", root_.string());
}

std::string JobFolder::new_id(bool is_video) { return (is_video ? "video_" : "image_") + random_token(); }

std::vector<StoredJob> JobFolder::read_all(Listener& listener) const {
  std::vector<StoredJob> jobs;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_)) {
    const std::string id = entry.path().filename();
    if (entry.path().extension() == deleted_ending && is_job_id(entry.path().stem().native())) {
      std::error_code left_for_the_next_start;
      fs::remove_all(entry.path(), left_for_the_next_start);
    }
    if (!is_job_id(id)) continue;
    try {
      if (fs::is_empty(entry.path())) {
        remove(id);  // The server ended while it was creating this job.
        continue;
      }
      jobs.push_back(read_record(entry.path()));
      std::error_code is_anothers;
      fs::permissions(entry.path(), fs::perms::owner_all, is_anothers);
    } catch (const std::exception& error) {
      listener.warn(fmt::format("{} is passed over: {}", entry.path().string(), error.what()));
    }
  }
  return jobs;
}

void JobFolder::create(const StoredJob& job, const Uploads& uploads) const {
  try {
    fs::create_directory(root_ / job.id);
    fs::permissions(root_ / job.id, fs::perms::owner_all);  // A default ACL would override the umask.
    for (const auto& [input, files] : uploads) {
      for (size_t i = 0; i < files.size(); ++i) write_whole(upload_of(job, input, i), files[i]);
    }
    save(job);
  } catch (const std::exception& error) {
    remove(job.id);
    throw Error("the job cannot be stored: {}", error.what());
  }
}

void JobFolder::save(const StoredJob& job) const {
  Json stored = job;
  stored["version"] = StoredJob::stored_version;
  write_whole(root_ / job.id / "job.json", stored.dump(1, ' ', false, Json::error_handler_t::replace));
}

void JobFolder::remove(const std::string& id) const {
  std::error_code left_for_the_next_start;
  const fs::path doomed = root_ / (id + deleted_ending);
  // Renaming first means that a crash leaves no partial job.
  fs::rename(root_ / id, doomed, left_for_the_next_start);
  fs::remove_all(left_for_the_next_start ? root_ / id : doomed, left_for_the_next_start);
}

fs::path JobFolder::upload_of(const StoredJob& job, const std::string& input, size_t index) const {
  return root_ / job.id / (upload_field(input) + (index == 0 ? "" : fmt::format("_{}", index)));
}

fs::path JobFolder::output_of(const StoredJob& job) const {
  return root_ / job.id / fmt::format("result.{}", job.order.ending());
}

fs::path JobFolder::result_of(const StoredJob& job, size_t index) const {
  return job.results() == 1 ? output_of(job) : root_ / job.id / fmt::format("result_{}.{}", index, job.order.ending());
}

}  // namespace upslope::serve

#include "serve/job_store.h"

#include <algorithm>
#include <chrono>

namespace upslope::serve {
namespace {

constexpr auto short_while = std::chrono::milliseconds(100);
constexpr double seconds_between_previews = 0.25;
constexpr double seconds_of_interest = 3;

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

bool is_older(const StoredJob& a, const StoredJob& b) {
  return std::tie(a.created_at, a.id) < std::tie(b.created_at, b.id);
}

bool has_expired(const StoredJob& job) { return job.expires() && now() >= job.expires_at(); }

Refusal stopping() { return {503, "", "the server is stopping"}; }

}  // namespace

JobStore::JobStore(const std::filesystem::path& root, Limits limits, Listener& log)
    : folder_(root), limits_(limits), log_(&log) {
  std::vector<StoredJob> found = folder_.read_all(log);
  std::ranges::sort(found, is_older);
  for (StoredJob& job : found) {
    if (job.status == StoredJob::queued) queue_.push_back(job.id);
    // A job that was running may be what ended the server, so it is not tried again.
    if (job.status == StoredJob::in_progress) {
      job.status = StoredJob::failed;
      job.error = "the server ended while this job ran";
      job.finished_at = now();
      try_to_save(job);
    }
    jobs_.emplace(job.id, job);
  }
}

void JobStore::review_queue(const std::function<void(StoredJob&)>& review) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(queue_, [&](const std::string& id) {
    StoredJob& job = jobs_.at(id);
    review(job);
    if (!job.waits_for.empty()) log_->warn(fmt::format("{} waits for another server: {}", id, job.waits_for));
    return !job.waits_for.empty();
  });
}

const StoredJob& JobStore::known(const std::string& id) const {
  const auto found = jobs_.find(id);
  if (found != jobs_.end() && !has_expired(found->second)) return found->second;
  throw Refusal(404, "id", "there is no job {:.80?}. It may have expired or been deleted", id);
}

void JobStore::try_to_save(const StoredJob& job) const {
  try {
    folder_.save(job);
  } catch (const std::exception& error) {
    log_->warn(fmt::format("{} will not be as it is now after a restart: {}", job.id, error.what()));
  }
}

void JobStore::sweep() {
  swept_at_ = now();
  std::erase_if(jobs_, [&](const auto& entry) {
    const bool goes = has_expired(entry.second);
    if (goes) folder_.remove(entry.first);
    return goes;
  });
}

StoredJob JobStore::add(StoredJob job) {
  const Uploads uploads = std::exchange(job.order.uploads, {});
  for (const auto& [input, files] : uploads) job.uploads[input] = files.size();
  job.id = JobFolder::new_id(job.order.is_video);
  const std::scoped_lock lock(mutex_);
  if (is_closed_) throw stopping();
  if (queue_.size() >= limits_.queue) {
    throw Refusal(429, "", "the queue is full, with {} jobs waiting. Try again later", queue_.size());
  }
  job.created_at = now();
  job.expire_after = limits_.expire_after;
  folder_.create(job, uploads);
  jobs_.emplace(job.id, job);
  queue_.push_back(job.id);
  changed_.notify_all();
  return job;
}

StoredJob JobStore::find(const std::string& id) const {
  const std::scoped_lock lock(mutex_);
  return known(id);
}

std::string JobStore::link_token(const std::string& id) const {
  const std::scoped_lock lock(mutex_);
  return jobs_.contains(id) ? jobs_.at(id).link_token : "";
}

StoredJob JobStore::await(const std::string& id) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, short_while, [&] { return known(id).is_finished(); }) && is_closed_) throw stopping();
  return known(id);
}

std::vector<StoredJob> JobStore::list(const Page& page) const {
  const std::scoped_lock lock(mutex_);
  const auto comes_first = [&](const StoredJob* a, const StoredJob* b) {
    return page.is_oldest_first ? is_older(*a, *b) : is_older(*b, *a);
  };
  const StoredJob* const after = page.after.empty() ? nullptr : &known(page.after);
  std::vector<const StoredJob*> chosen;
  for (const auto& [id, job] : jobs_) {
    if (job.order.is_video != page.is_video || has_expired(job)) continue;
    if (after == nullptr || comes_first(after, &job)) chosen.push_back(&job);
  }
  std::ranges::sort(chosen, comes_first);
  std::vector<StoredJob> jobs(std::min(chosen.size(), page.limit + 1));
  for (size_t i = 0; i < jobs.size(); ++i) jobs[i] = *chosen[i];
  return jobs;
}

void JobStore::remove(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  if (!known(id).is_finished()) ++counts_.ended["cancelled"];
  folder_.remove(id);
  if (id == running_) is_cancelled_ = true;
  std::erase(queue_, id);
  jobs_.erase(id);
  changed_.notify_all();
}

std::string JobStore::preview(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  if (known(id).status != StoredJob::in_progress || id != running_) return "";
  preview_asked_at_ = now();
  return preview_;
}

JobStore::Counts JobStore::counts() const {
  const std::scoped_lock lock(mutex_);
  Counts counts = counts_;
  counts.queued = queue_.size();
  counts.running = running_.empty() ? 0 : 1;
  counts.stored = jobs_.size();
  return counts;
}

void JobStore::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
}

std::optional<StoredJob> JobStore::take() {
  std::unique_lock lock(mutex_);
  if (std::abs(now() - swept_at_) > 1) sweep();
  if (!changed_.wait_for(lock, short_while, [&] { return !queue_.empty(); })) return std::nullopt;
  running_ = queue_.front();
  denoising_since_ = now();
  queue_.pop_front();
  is_cancelled_ = false;
  preview_.clear();
  return jobs_.at(running_);
}

void JobStore::start(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  const auto job = jobs_.find(id);
  if (job == jobs_.end()) return;
  job->second.status = StoredJob::in_progress;
  job->second.started_at = now();
  try_to_save(job->second);
}

std::optional<StoredJob> JobStore::peek() const {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || queue_.empty()) return std::nullopt;
  return jobs_.at(queue_.front());
}

void JobStore::report(Stage stage, double done, int64_t total, double share) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  const auto found = jobs_.find(running_);
  if (found == jobs_.end() || found->second.status != StoredJob::in_progress) return;
  StoredJob& job = found->second;
  job.stage = stage_names[static_cast<size_t>(stage)];
  job.progress = std::max(job.progress, static_cast<int>(99 * share));
  job.step = static_cast<int64_t>(done);
  job.steps = stage == Stage::denoise ? total : 0;
  // Loading and encoding count for no share, so the pace is measured from their end.
  if (share == 0) denoising_since_ = now();
  job.seconds_left = share > 0 ? (now() - denoising_since_) * (1 - share) / share : 0;
}

bool JobStore::wants_preview() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && now() - preview_asked_at_ < seconds_of_interest && now() - preview_made_at_ > seconds_between_previews;
}

void JobStore::show(std::string preview) {
  const std::scoped_lock lock(mutex_);
  preview_ = std::move(preview);
  preview_made_at_ = now();
}

void JobStore::finish(const std::string& id, const std::string& error) {
  const std::scoped_lock lock(mutex_);
  if (id == running_) running_.clear();
  if (!jobs_.contains(id)) {
    folder_.remove(id);  // The job may have written a result after it was deleted.
    log_->note(id + " was cancelled");
    return;
  }
  StoredJob& job = jobs_.at(id);
  job.status = error.empty() ? StoredJob::completed : StoredJob::failed;
  job.error = error;
  job.stage.clear();
  job.steps = 0;
  job.seconds_left = 0;
  job.finished_at = now();
  try_to_save(job);
  ++counts_.ended[job.status];
  ++counts_.runs;
  counts_.running_seconds += job.finished_at - job.started_at;
  counts_.waiting_seconds += job.started_at - job.created_at;
  changed_.notify_all();
  log_->note(fmt::format("{} {} in {:.2f} s{}", id, job.status, job.finished_at - job.started_at,
                         error.empty() ? "" : fmt::format(": {:?}", error)));
}

void JobStore::put_back() {
  const std::scoped_lock lock(mutex_);
  const auto job = jobs_.find(std::exchange(running_, {}));
  if (job == jobs_.end()) return;
  job->second.status = StoredJob::queued;
  ++job->second.interruptions;
  try_to_save(job->second);
}

}  // namespace upslope::serve

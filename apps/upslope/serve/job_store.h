#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "serve/job_folder.h"

namespace upslope::serve {

/// Every job that a server knows, and the queue of those that wait. Requests' threads and one worker share it.
class JobStore {
 public:
  struct Limits {
    size_t queue;
    int64_t expire_after;  // The expiry applies only to new jobs.
  };

  struct Page {
    bool is_video;
    std::string after;
    size_t limit;
    bool is_oldest_first;
  };

  struct Counts {
    size_t queued = 0;
    size_t running = 0;
    size_t stored = 0;
    // These count from the server's start.
    std::map<std::string, int64_t> ended{{"completed", 0}, {"failed", 0}, {"cancelled", 0}};
    int64_t runs = 0;
    double running_seconds = 0;
    double waiting_seconds = 0;
  };

  /// Loads the jobs that are stored in `root`. Only this constructor and the worker's calls write to `log`.
  JobStore(const std::filesystem::path& root, Limits limits, Listener& log);

  const JobFolder& folder() const { return folder_; }
  const Limits& limits() const { return limits_; }

  /// Call this before serving any request. A job whose `waits_for` is set by `review` leaves the queue, but stays
  /// queued on the disk.
  void review_queue(const std::function<void(StoredJob&)>& review);

  // Requests' threads call the functions from here to close(). A full queue or an unknown job throws a Refusal.
  StoredJob add(StoredJob job);
  StoredJob find(const std::string& id) const;
  /// Returns an empty string if the job has no token, or is unknown.
  std::string link_token(const std::string& id) const;
  /// Returns once the job has finished, or a short while has passed.
  StoredJob await(const std::string& id);
  /// Returns up to `limit` + 1 jobs, so that the caller can tell whether more follow.
  std::vector<StoredJob> list(const Page& page) const;
  /// Deletes a job, and cancels it if it is running.
  void remove(const std::string& id);
  /// Returns a PNG file, or an empty string if there is none yet. Previews are made only while a client asks for them.
  std::string preview(const std::string& id);
  Counts counts() const;
  /// Refuses new jobs from now on, and ends the requests that wait for a job.
  void close();

  // The worker calls the functions below. take() waits a short while for a job, and those with no `id` apply to that
  // job. Another thread may hold the lock while it waits for the disk, so those that run between the steps do nothing
  // if it is held.
  std::optional<StoredJob> take();
  /// Marks the job as in progress.
  void start(const std::string& id);
  /// Returns the job that take() would return next.
  std::optional<StoredJob> peek() const;
  bool is_cancelled() const { return is_cancelled_; }
  /// `done` and `total` are the stage's, and `share` is how much of the whole job is done, from 0 to 1.
  void report(Stage stage, double done, int64_t total, double share);
  bool wants_preview();
  void show(std::string preview);
  /// Marks the job as completed if `error` is empty, and otherwise as failed.
  void finish(const std::string& id, const std::string& error);
  /// Queues the job to run again when the server next starts.
  void put_back();

 private:
  const StoredJob& known(const std::string& id) const;
  void try_to_save(const StoredJob& job) const;
  void sweep();

  JobFolder folder_;
  Limits limits_;
  Listener* log_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, StoredJob> jobs_;
  std::deque<std::string> queue_;
  std::string running_;
  std::atomic<bool> is_cancelled_ = false;  // Kernels poll this flag, so it takes no lock.
  double denoising_since_ = 0;
  std::string preview_;
  double preview_asked_at_ = 0;
  double preview_made_at_ = 0;
  double swept_at_ = 0;
  bool is_closed_ = false;
  Counts counts_;
};

}  // namespace upslope::serve

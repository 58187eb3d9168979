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
    int64_t expire_after;  // for new jobs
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
    // Since the start.
    std::map<std::string, int64_t> ended{{"completed", 0}, {"failed", 0}, {"cancelled", 0}};
    int64_t runs = 0;
    double running_seconds = 0;
    double waiting_seconds = 0;
  };

  /// Takes up the jobs that were left in `root`. `log` hears only from this call and from the worker's.
  JobStore(const std::filesystem::path& root, Limits limits, Listener& log);

  const JobFolder& folder() const { return folder_; }
  const Limits& limits() const { return limits_; }

  /// Before any request. A job that `review` gives something to wait for is set aside, and stays queued on the disk.
  void review_queue(const std::function<void(StoredJob&)>& review);

  // For requests. A full queue and an unknown job are Refusals.
  StoredJob add(StoredJob job);
  StoredJob find(const std::string& id) const;
  /// Empty for an unknown job too.
  std::string link_token(const std::string& id) const;
  /// Returns once the job has finished, or a short while has passed.
  StoredJob await(const std::string& id);
  /// One more than the limit, if there are more.
  std::vector<StoredJob> list(const Page& page) const;
  /// A job that is running is cancelled.
  void remove(const std::string& id);
  /// A PNG file; empty where there is none yet. Previews are made only while somebody asks for them.
  std::string preview(const std::string& id);
  Counts counts() const;
  /// Turns away new jobs, and those who wait for one.
  void close();

  // For the worker. All but the first are about the job that it has taken.
  /// Waits a short while for a job.
  std::optional<StoredJob> take();
  bool is_cancelled() const { return is_cancelled_; }
  void report(std::string_view stage, int progress);
  bool wants_preview();
  void show(std::string preview);
  /// It has completed, if there is no `error`.
  void finish(const std::string& error);
  /// It is to run again when the server next starts.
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
  std::atomic<bool> is_cancelled_ = false;  // kernels ask, so it takes no lock
  std::string preview_;
  double preview_asked_at_ = 0;
  double preview_made_at_ = 0;
  double swept_at_ = 0;
  bool is_closed_ = false;
  Counts counts_;
};

}  // namespace upslope::serve

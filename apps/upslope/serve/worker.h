#pragma once

#include "serve/catalogue.h"
#include "serve/job_store.h"
#include "upslope/engine/engine.h"

namespace upslope::serve {

/// Runs a server's jobs, one at a time, on the main thread of every rank. It ends only by throwing: Interrupted, or
/// whatever leaves the device or the ranks unfit for another job.
///
/// While a job has the device, other threads prepare the next one, and finish the last one's file and record.
class Worker {
 public:
  /// `hosts` is null for a lone rank.
  Worker(const Catalogue& catalogue, Engine& engine, HostCommunicator* hosts)
      : catalogue_(&catalogue), engine_(&engine), hosts_(hosts) {}

  /// Queues an earlier server's jobs, except those that this server cannot run as they were requested.
  void queue_stored_jobs(JobStore& store) const;

  /// The first rank takes jobs from the store, and broadcasts them to the others.
  [[noreturn]] void lead(JobStore& store);
  /// The other ranks run the jobs that the first one broadcasts.
  [[noreturn]] void follow();

 private:
  struct PreparedJob;
  class Preparer;

  /// Returns the job once the device is done with it. Its last file may not be finished yet.
  std::shared_ptr<PreparedJob> run(const StoredJob& job, JobStore& store, Preparer& preparer);

  const Catalogue* catalogue_;
  Engine* engine_;
  HostCommunicator* hosts_;
};

}  // namespace upslope::serve

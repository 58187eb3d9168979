#pragma once

#include "upslope/engine/job_plan.h"
#include "upslope/engine/lru_cache.h"
#include "upslope/sampling/host_conditioning.h"

namespace upslope {

class Pipeline;

/// The conditioning of recent prompts and pictures, in host memory, so that a job which repeats one skips its encoder.
/// All ranks of a replica hold the same entries, so they skip the same work.
class ConditioningCache {
 public:
  /// The job that asks for conditioning.
  struct Request {
    std::shared_ptr<const Model> model;
    const JobPlan* plan;
    Pipeline* pipeline;
  };

  explicit ConditioningCache(size_t most_bytes) : is_used_(most_bytes > 0), entries_(most_bytes) {}

  /// These return what the pipeline's functions of the same names would, and give the listener the same warnings.
  std::vector<HostConditioning> encode_prompts(std::span<const std::string> prompts, const Request& request);
  HostConditioning encode_inputs(const Request& request);

 private:
  struct Entry {
    HostConditioning encoded;
    std::vector<Message> warnings;  // The encoders gave these, such as of a prompt that was cut.
  };

  bool is_used() const;
  void add(const std::string& key, const Entry& entry);

  bool is_used_;
  LruCache<Entry> entries_;
};

}  // namespace upslope

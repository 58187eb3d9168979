#pragma once

#include "serve/order.h"

namespace upslope::serve {

/// A job as it is stored. Times are seconds since 1970.
struct StoredJob {
  static constexpr int stored_version = 4;
  static constexpr std::string_view queued = "queued";
  static constexpr std::string_view in_progress = "in_progress";
  static constexpr std::string_view completed = "completed";
  static constexpr std::string_view failed = "failed";

  std::string id{};
  std::string model{};
  Order order{};                            // The uploads are left out here, and stored as files of their own.
  std::map<std::string, size_t> uploads{};  // This counts the files of each input.
  Json settings{};                          // This is the job's record, with the settings in force.
  std::vector<std::string> warnings{};
  std::string status{queued};
  double created_at = 0;
  double started_at = 0;
  double finished_at = 0;
  std::string error{};
  int64_t expire_after = 0;      // The job is deleted this many seconds after it finishes, or never if it is 0.
  std::string link_token{};      // If the client asked for links, this token opens the results without the API key.
  Json labels = Json::object();  // These are the client's own fields, such as `user`.
  int interruptions = 0;

  // The members below are not stored.
  std::string waits_for{};  // This is the reason that this server cannot run the job as it was requested.
  std::string stage{};
  int progress = 0;
  int64_t step = 0;         // The result that is being denoised has finished this many of its `steps`.
  int64_t steps = 0;        // This is 0 outside denoising.
  double seconds_left = 0;  // This is 0 if there is no estimate.

  bool is_finished() const { return status == completed || status == failed; }
  double expires_at() const { return finished_at + static_cast<double>(expire_after); }
  bool expires() const { return is_finished() && expire_after > 0; }
  size_t results() const { return order.flags.at("prompt").size(); }

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(StoredJob, id, model, order, uploads, settings, warnings, status, created_at,
                                 started_at, finished_at, error, expire_after, link_token, labels, interruptions)
};

}  // namespace upslope::serve

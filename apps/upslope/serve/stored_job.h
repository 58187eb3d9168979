#pragma once

#include "serve/order.h"

namespace upslope::serve {

/// A job as it is stored. Times are seconds since 1970.
struct JobRecord {
  static constexpr int stored_version = 1;
  static constexpr std::string_view queued = "queued";
  static constexpr std::string_view in_progress = "in_progress";
  static constexpr std::string_view completed = "completed";
  static constexpr std::string_view failed = "failed";

  std::string id{};
  std::string model{};
  Order order{};  // without its image, which is a file of its own
  bool has_image = false;
  Json settings{};  // those in force
  std::vector<std::string> warnings{};
  std::string status{queued};
  double created_at = 0;
  double started_at = 0;
  double finished_at = 0;
  std::string error{};

  // Not stored.
  std::string stage{};
  int progress = 0;

  bool is_finished() const { return status == completed || status == failed; }
  size_t results() const { return order.flags.at("prompt").size(); }

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(JobRecord, id, model, order, has_image, settings, warnings, status, created_at,
                                 started_at, finished_at, error)
};

}  // namespace upslope::serve

#pragma once

#include <string>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/core/dispatch.h"

namespace upslope {

/// Computes each distinct kernel call of its thread again, from the same inputs in fp32, on a device that it trusts.
/// So an error belongs to one kernel, and whatever a model calls is checked at the model's own shapes and strides.
class CrossCheck final : public Observer {
 public:
  struct Row {
    std::string op;
    std::string arguments;
    bool can_be_composed;
    double error = 0;
    double bound = 0;
    double seconds = 0;
    double flops = 0;
    std::string failure{};  // what the device said, if the call threw

    bool passed() const { return failure.empty() && error <= bound; }
  };

  /// With the name of an op, it compares that one alone.
  explicit CrossCheck(Device& trusted, std::string_view only = {}) : trusted_(&trusted), only_(only) {}

  /// Runs `work`. If a kernel throws, that is its row's result, and the rest of the work is left out.
  void watch(const std::function<void()>& work, bool composed);

  /// Where the right result is not finite, an earlier kernel has already failed.
  static double relative_error(std::span<const float> values, std::span<const float> right);
  /// For what has been compared by other means.
  void add(Row row) { rows_.push_back(std::move(row)); }
  const std::vector<Row>& rows() const { return rows_; }

  bool wants_composed(const Call& /*call*/) const override { return composes_; }
  void begin(const Call& call, Device& device) override;
  void end(const Call& call, Device& device, bool composed) override;

 private:
  void compare(const Call& call, Device& device, Row& row) const;

  Device* trusted_;
  std::string_view only_;
  bool composes_ = false;
  bool is_comparing_ = false;  // the comparison's own ops are not looked at
  std::vector<Row> open_;      // the calls that have begun, outermost first
  std::vector<Row> rows_;
};

}  // namespace upslope

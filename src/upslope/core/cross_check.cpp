#include "upslope/core/cross_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "upslope/core/copy.h"
#include "upslope/core/interrupt.h"

namespace upslope {
namespace {

std::string describe(const Call& call) {
  std::string text;
  for (const Tensor& tensor : call.inputs.empty() ? call.outputs : call.inputs) {
    if (!text.empty()) text += ", ";
    text += tensor ? fmt::format("{}{}{}", tensor.dtype(), tensor.shape(), tensor.is_contiguous() ? "" : " view") : "-";
  }
  return text;
}

/// In 16 bits, about four times the error of one rounding.
double bound_for(DType dtype) {
  if (dtype == DType::f32) return 1e-5;
  return dtype == DType::bf16 ? 0x1p-7 : 0x1p-10;
}

/// Widened, if it is floating.
Tensor moved_to(Device& host, const Tensor& tensor) {
  if (!tensor) return tensor;
  const Tensor plain = contiguous(tensor);
  const Tensor moved(plain.spec(), host);
  if (plain.count() > 0) plain.device().stream().download(moved.data(), plain.data(), plain.bytes());
  return is_floating(moved.dtype()) ? cast(moved, DType::f32) : moved;
}

/// Where the right result is not finite, an earlier kernel has already failed.
double relative_error(std::span<const float> values, std::span<const float> right) {
  double off = 0;
  double size = 0;
  for (size_t i = 0; i < right.size(); ++i) {
    if (!std::isfinite(right[i])) continue;
    off += (double{values[i]} - right[i]) * (double{values[i]} - right[i]);
    size += double{right[i]} * right[i];
  }
  return off == 0 ? 0 : std::sqrt(off / size);
}

}  // namespace

void CrossCheck::watch(const std::function<void()>& work, bool composed) {
  composes_ = composed;
  try {
    work();
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    rows_.push_back(open_.empty() ? Row{.op = "job", .arguments = "", .can_be_composed = false} : open_.back());
    rows_.back().failure = error.what();
  }
  open_.clear();
  is_comparing_ = false;
}

void CrossCheck::begin(const Call& call, Device& /*device*/) {
  if (is_comparing_) return;
  open_.push_back({.op = std::string(call.name),
                   .arguments = describe(call),
                   .can_be_composed = call.can_be_composed,
                   .flops = call.flops});
}

void CrossCheck::end(const Call& call, Device& device, bool composed) {
  if (is_comparing_) return;
  device.stream().synchronize();  // so that a fault is this call's
  Row& row = open_.back();
  const auto known = std::ranges::find_if(
      rows_, [&](const Row& other) { return other.op == row.op && other.arguments == row.arguments; });
  // A small call is checked each time, since its attributes may differ.
  const int64_t count = call.outputs[0].count();
  if (!composed && count > 0 && (known == rows_.end() || count < (1 << 16))) {
    is_comparing_ = true;
    compare(call, device, row);
    is_comparing_ = false;
    if (known == rows_.end()) {
      rows_.push_back(row);
    } else if (known->passed() && row.error * known->bound > known->error * row.bound) {
      *known = row;
    }
  }
  open_.pop_back();
}

void CrossCheck::compare(const Call& call, Device& device, Row& row) const {
  const auto start = device.stream().record();
  device.run(call);  // again, now that its plans are made
  row.seconds = device.stream().record()->seconds_since(*start);

  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (const Tensor& input : call.inputs) inputs.push_back(moved_to(*trusted_, input));
  for (const Tensor& y : call.outputs) {
    outputs.push_back(y ? Tensor({y.shape(), is_floating(y.dtype()) ? DType::f32 : y.dtype()}, *trusted_) : y);
  }
  Call again = call;
  again.inputs = inputs;
  again.outputs = outputs;
  require<Error>(trusted_->run(again), "{} has no kernel to compare with", trusted_->name());

  row.bound = bound_for(call.outputs[0].dtype());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) continue;
    const Tensor result = moved_to(*trusted_, call.outputs[i]);
    if (!is_floating(result.dtype())) {
      if (std::memcmp(result.data(), outputs[i].data(), result.bytes()) != 0) row.error = HUGE_VAL;
      continue;
    }
    const auto count = static_cast<size_t>(result.count());
    const double error = relative_error({result.data<float>(), count}, {outputs[i].data<float>(), count});
    row.error = std::isnan(error) ? HUGE_VAL : std::max(row.error, error);
  }
}

}  // namespace upslope

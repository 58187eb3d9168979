#include "upslope/core/cross_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "upslope/core/copy.h"
#include "upslope/core/decode.h"
#include "upslope/core/interrupt.h"
#include "upslope/core/lossy_attributes.h"
#include "upslope/core/product_attributes.h"
#include "upslope/core/training_attributes.h"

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

/// Returns the allowed relative error. For a 16-bit type it is about four times the error of one rounding.
double bound_for(DType dtype) {
  if (dtype == DType::f32) return 1e-5;
  return dtype == DType::bf16 ? 0x1p-7 : 0x1p-10;
}

/// Copies a tensor to the host, and converts it to fp32 if it is floating-point.
Tensor moved_to(Device& host, const Tensor& tensor) {
  if (!tensor) return tensor;
  const Tensor plain = contiguous(tensor);
  const Tensor moved(plain.spec(), host);
  if (plain.count() > 0) plain.device().stream().download(moved.data(), plain.data(), plain.bytes());
  return is_floating(moved.dtype()) ? cast(moved, DType::f32) : moved;
}

/// Returns values times scales, in fp32. Both must be on the host.
Tensor dequantized(const Tensor& values, const Tensor& scales) {
  Tensor y({values.shape(), DType::f32}, values.device());
  const int64_t width = values.count() / scales.count();
  for (int64_t i = 0; i < values.count(); ++i) {
    const uint8_t* byte = values.data<uint8_t>() + i;
    const float value =
        values.dtype() == DType::i8 ? static_cast<float>(decode::signed_at(byte)) : decode::from_e4m3(*byte);
    y.data<float>()[i] = value * scales.data<float>()[i / width];
  }
  return y;
}

template <class Op>
bool run_plain(const Op& op, const std::vector<Tensor>& inputs, Tensor y) {
  return y.device().run({Op::name, &op, inputs, std::span(&y, 1)});
}

void row_lengths_on_host(const Tensor& rows, const Tensor& line, const Tensor& lengths) {
  for (int64_t i = 0; i < lengths.count(); ++i) {
    const float* row = rows.data<float>() + (i * rows.size(-1));
    const auto length = static_cast<float>(std::sqrt(std::inner_product(row, row + rows.size(-1), row, 0.0)));
    lengths.data<float>()[i] = line ? (length * line.data<float>()[0]) + line.data<float>()[1] : length;
  }
}

bool norm_on_host(const op::NormQuantize& norm, std::span<const Tensor> in, const Tensor& y) {
  if (!norm.centres) return run_plain(op::RmsModulate{norm.epsilon}, {in[0], in[1], in[2]}, y);
  const Tensor scale(in[1].spec(), y.device());
  return run_plain(op::Unary{UnaryFunction::affine, 1, norm.scale_offset - 1}, {in[1]}, scale) &&
         run_plain(op::NormModulate{norm.epsilon}, {in[0], scale, in[2]}, y);
}

void rotate_on_host(const Tensor& y, int64_t group) {
  decode::rotate_groups({y.data<float>(), static_cast<size_t>(y.count())}, group);
}

bool is_fused_linear(const Call& call) {
  return call.name == op::LinearSwiGlu::name || call.name == op::LinearQkv::name;
}

/// The trusted device may have no 8-bit type, so unquantised ops run on the dequantised values instead.
bool run_trusted(const Call& call, Device& trusted) {
  const std::span<const Tensor> in = call.inputs;
  const Tensor& y = call.outputs[0];
  if (call.name == op::Quantize::name || call.name == op::QuantizeAbove::name) return run_plain(op::Copy{}, {in[0]}, y);
  if (call.name == op::RowLengths::name) {
    row_lengths_on_host(dequantized(in[0], in[1]), in[2], y);
    return true;
  }
  const auto run_wide = [&](auto wide) {
    wide.gives_fp8 = false;
    Call changed = call;
    changed.attributes = &wide;
    return run_trusted(changed, trusted);
  };
  if (const auto* dense = call.as<op::LossyAttention>(); dense != nullptr && dense->gives_fp8) return run_wide(*dense);
  if (const auto* sparse = call.as<op::SparseAttention>(); sparse != nullptr && sparse->gives_fp8)
    return run_wide(*sparse);
  if (const auto* rotating = call.as<op::RotateQuantize>()) {
    copy(in[0], y);
    rotate_on_host(y, rotating->group);
    return true;
  }
  if (const auto* norm = call.as<op::NormQuantize>()) {
    if (!norm_on_host(*norm, in, y)) return false;
    rotate_on_host(y, norm->rotation);
    return true;
  }
  if (const auto* linear = call.as<op::QuantizedLinear>()) {
    return run_plain(op::Linear{linear->activation},
                     {dequantized(in[0], in[1]), dequantized(in[2], in[3]), in[4], in[5], in[6]}, y);
  }
  if (is_fused_linear(call)) {
    std::vector<Tensor> inputs(in.begin(), in.end());
    for (const size_t factor : {0, 2}) {
      if (in[factor + 1]) inputs[factor] = dequantized(in[factor], std::exchange(inputs[factor + 1], {}));
    }
    Call changed = call;
    changed.inputs = inputs;
    call.rules.compose(changed);
    return true;
  }
  if (trusted.run(call)) return true;
  if (call.rules.compose != nullptr) call.rules.compose(call);
  return call.rules.compose != nullptr;
}

/// Converts inputs from the layouts that only some devices take to the standard ones. The inputs must be on the host,
/// and contiguous.
void make_plain(const Call& call, std::vector<Tensor>& inputs) {
  if (call.name == op::Linear::name) inputs[1] = inputs[1].flatten(1, -1);
  if (call.name == op::QuantizedLinear::name) inputs[2] = inputs[2].flatten(1, -1);
  if (call.name == op::QkNormRotate::name && inputs[4].rank() == 4) inputs[4] = contiguous(inputs[4].select(3, 0));
}

bool is_quantized(const Tensor& x) { return x && (x.dtype() == DType::i8 || x.dtype() == DType::fp8); }

/// Returns the extra error that a call may have because it multiplies in lower precision.
double allowance_for(const Call& call) {
  const auto* attention = call.as<op::LossyAttention>();
  const auto* sparse = call.as<op::SparseAttention>();
  if ((attention != nullptr && attention->eight_bit) || (sparse != nullptr && sparse->eight_bit)) return 0x1p-3;
  if (attention != nullptr && attention->in_fp16) return 0x1p-8;  // fp16's rounding error at a score of 8
  if (is_quantized(call.outputs[0])) return call.name == op::Copy::name ? 0 : 0x1p-4;  // e4m3's largest rounding error
  const bool is_gated = call.name == op::LinearSwiGlu::name;
  if ((!is_fused_linear(call) && call.name != op::QuantizedLinear::name) || call.inputs[0].dtype() != DType::fp8)
    return 0;
  // Tensor cores truncate fp8 sums, and a GLU multiplies two of them.
  return static_cast<double>(divide_up(call.inputs[0].size(-1), 32)) * (is_gated ? 0x1p-13 : 0x1p-14);
}

}  // namespace

double CrossCheck::relative_error(std::span<const float> values, std::span<const float> right) {
  double off = 0;
  double size = 0;
  for (size_t i = 0; i < right.size(); ++i) {
    if (!std::isfinite(right[i])) continue;
    off += (double{values[i]} - right[i]) * (double{values[i]} - right[i]);
    size += double{right[i]} * right[i];
  }
  return off == 0 ? 0 : std::sqrt(off / size);
}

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
                   .can_be_composed = call.rules.compose != nullptr,
                   .flops = call.flops});
}

void CrossCheck::end(const Call& call, Device& device, bool composed) {
  if (is_comparing_) return;
  device.stream().synchronize();  // This attributes a device fault to the call that caused it.
  Row& row = open_.back();
  const auto known = std::ranges::find_if(
      rows_, [&](const Row& other) { return other.op == row.op && other.arguments == row.arguments; });
  // A small call is checked each time, since its attributes may differ.
  const int64_t count = call.outputs[0].count();
  if (!composed && count > 0 && (only_.empty() || only_ == call.name) && (known == rows_.end() || count < (1 << 16))) {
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
  std::vector<Tensor> inputs;  // The inputs are copied first, since an op may write to them.
  for (const Tensor& input : call.inputs) inputs.push_back(moved_to(*trusted_, input));
  make_plain(call, inputs);
  const auto start = device.stream().record();
  device.run(call);  // The second run is timed, since the first one built the library's plans.
  row.seconds = device.stream().record()->seconds_since(*start);

  std::vector<Tensor> outputs;
  std::vector<Tensor> results;
  for (const Tensor& y : call.outputs) results.push_back(moved_to(*trusted_, y));
  if (call.name == op::Copy::name && is_quantized(inputs[0])) {
    const Tensor one = Tensor::from_host(std::vector{1.0F}, {1}, *trusted_);  // A copy has no scales.
    inputs[0] = dequantized(inputs[0], one);
    results[0] = dequantized(results[0], one);
  } else if (is_quantized(results[0])) {
    results[0] = dequantized(results[0], results.size() > 1 ? std::exchange(results[1], {}) : inputs.back());
  }
  outputs.reserve(results.size());
  for (const Tensor& y : results) outputs.push_back(y ? Tensor(y.spec(), *trusted_) : y);
  Call again = call;
  again.inputs = inputs;
  again.outputs = outputs;
  require<Error>(run_trusted(again, *trusted_), "{} has no kernel to compare with", trusted_->name());

  row.bound = bound_for(call.outputs[0].dtype()) + allowance_for(call);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) continue;
    outputs[i] = contiguous(outputs[i]);
    const Tensor& result = results[i];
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

#include "upslope/nn/linear.h"

#include "upslope/core/copy.h"
#include "upslope/nn/adapted_linear.h"
#include "upslope/nn/columns.h"
#include "upslope/nn/lora_swapper.h"
#include "upslope/nn/quantized_weight.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear_training.h"
#include "upslope/ops/tape.h"

namespace upslope::nn {
namespace {

std::vector<Adapter> adapters_of(std::span<const Parameters> layers, const Shape& matrix) {
  std::vector<Adapter> found;
  for (const Parameters& layer : layers) {
    if (const Adapter adapter = layer.adapter(matrix); adapter.up) found.push_back(adapter);
  }
  return found;
}

}  // namespace

Linear::Linear(std::span<const Parameters> layers, const LinearShape& shape) {
  load(layers, shape);
  if (LoraSwapper* const swapper = layers[0].swapper()) swapper->add(layers, shape, *this);
}

// Every tensor that load() makes must be listed here.
Swap Linear::overwrite(const Linear& fresh) const {
  if (!weight_ != !fresh.weight_ || rotation_ != fresh.rotation_) return Swap::refused;
  return std::max({weight_ ? weight_->overwrite(*fresh.weight_) : Swap::in_place,
                   nn::overwrite(quantized_.values, fresh.quantized_.values),
                   nn::overwrite(quantized_.scales, fresh.quantized_.scales), nn::overwrite(bias_, fresh.bias_),
                   nn::overwrite(output_bound_, fresh.output_bound_)});
}

void Linear::load(std::span<const Parameters> layers, const LinearShape& shape) {
  const Parameters& first = layers[0];
  if (!shape.own_inputs.empty()) reduce_group_ = first.group();
  const Range rows = shape.own_outputs.value_or(Range{0, shape.out});
  out_ = rows.count * std::ssize(layers);
  Shape stored{shape.out, shape.in};
  for (const int64_t size : shape.kernel) stored.push_back(size);

  if (const Tensor trained = first.trainable_weight("weight", stored, first.dtype())) {
    weight_ = std::make_shared<Matrix>(trained.flatten(1, -1));
    // This matches prepare().
    const DType bias_type = first.device().traits().maps_weights ? DType::f32 : first.dtype();
    if (shape.bias) bias_ = first.trainable_weight("bias", {shape.out}, bias_type);
    return;
  }
  if (stored.rank() == 2) adapters_ = adapters_of(layers, stored);

  std::vector<Weight> weights;
  std::vector<Weight> biases;
  for (const Parameters& layer : layers) {
    const Weight whole = layer.weight("weight", stored).with_row_shape({shape.in * shape.kernel.count()});
    weights.push_back(whole.rows(rows.first, rows.count));
    if (shape.bias) biases.push_back(layer.weight("bias", {shape.out}).rows(rows.first, rows.count));
  }
  const auto is_empty = [](const Range& range) { return range.count == 0; };
  if (out_ == 0 || (reduce_group_ != nullptr && std::ranges::all_of(shape.own_inputs, is_empty))) return;

  Weight weight = Weight::stack(weights);
  if (reduce_group_ != nullptr) weight = columns_of(weight, shape.own_inputs, first.device());
  keep(weight, first);
  if (shape.bias && (reduce_group_ == nullptr || reduce_group_->rank() == 0)) {
    bias_ = first.prepare(Weight::stack(biases), WeightUse::bias);
  }
  if (weight_ && reduce_group_ != nullptr) fuse_all_reduce_if_even(shape, first.placement());
  if (quantized_.values && quantized_.values.dtype() == DType::fp8 && shape.own_inputs.empty() &&
      first.device().traits().bounds_fp8) {
    output_bound_ = output_bound_of(quantized_, bias_);
  }
}

void Linear::keep(const Weight& weight, const Parameters& first) {
  const auto arranged = [&](const Tensor& values) {
    return first.is_streamed() || first.is_trainable() ? values : first.device().arrange(values);
  };
  if (const auto type = first.quantized_type(); type && fits_quantized(weight.shape()[1], out_)) {
    const Quantization form = quantization_for(weight, *type, first.stored_rotation());
    rotation_ = form.rotation;
    quantized_ = load_quantized(weight, form, first);
    quantized_.values = arranged(quantized_.values);
    first.count_kept(quantized_.values.bytes());
  } else {
    Matrix matrix = first.matrix(weight);
    if (matrix.is_whole() || first.unpacks()) matrix = Matrix(arranged(matrix.values()));
    first.count_kept(matrix.bytes());
    weight_ = std::make_shared<Matrix>(std::move(matrix));
  }
}

// If this rank's single range of inputs is exactly an equal share, then so is every other rank's, and all decide alike.
void Linear::fuse_all_reduce_if_even(const LinearShape& shape, Placement placement) {
  fuses_all_reduce_ = shape.own_inputs.size() == 1 && shape.own_inputs[0].count * reduce_group_->size() == shape.in &&
                      reduce_group_->fuses_matmul_all_reduce(placement.dtype);
  if (!fuses_all_reduce_ || !shape.bias) return;
  bias_ = bias_ ? cast(bias_, placement.dtype) : zeros({{out_}, placement.dtype}, *placement.device);
}

Tensor Linear::zeros_for(const Operand& x) const {
  return zeros({x.like().shape().with(-1, out_), x.like().dtype()}, x.like().device());
}

Tensor Linear::product(const Operand& x, const Epilogue& epilogue) const {
  if (!weight_ && !quantized_.values) return zeros_for(x);
  const Quantized rows = input(x);  // This comes first, so that no unpacked weight waits in memory meanwhile.
  if (!adapters_.empty()) return adapted_linear(rows.values, matrix(), adapters_, bias_, epilogue);
  return rows.scales ? linear(rows, quantized_, bias_, epilogue, x.like().dtype())
                     : linear(rows.values, matrix(), bias_, epilogue);
}

// The residual is added last, so that it is rounded only once.
Tensor Linear::reduced_product(const Operand& x, const Epilogue& epilogue) const {
  Tensor sum;
  if (fuses_all_reduce_) {
    const Tensor& rows = x.plain();
    sum = Tensor({rows.shape().with(-1, out_), rows.dtype()}, rows.device());
    reduce_group_->matmul_all_reduce({rows, matrix(), bias_}, sum).wait();
    if (epilogue.gate) return gated_add(sum, epilogue.gate, epilogue.residual);
  } else {
    sum = product(x, {.gate = epilogue.gate, .residual = epilogue.gate ? zeros_for(x) : Tensor()});
    reduce_group_->all_reduce(sum).wait();
  }
  return epilogue.residual ? epilogue.residual + sum : sum;
}

Tensor Linear::operator()(const Operand& x, const Epilogue& epilogue) const {
  if (reduce_group_ == nullptr) return product(x, epilogue);
  Tensor sum = reduced_product(x, epilogue);
  if (!epilogue.into) return sum;
  copy(sum, epilogue.into);
  return epilogue.into;
}

Quantized Linear::input(const Operand& x) const {
  return quantized_.values ? x.quantized({quantized_.values.dtype(), rotation_}) : Quantized{x.plain()};
}

Quantized Linear::factor() const {
  if (quantized_.values) return quantized_;
  return {adapters_.empty() ? matrix() : merged_weight(matrix(), adapters_)};
}

bool Linear::reads_input(const Epilogue& epilogue) const {
  if (!is_left_out(epilogue) || !has_fused_backward(epilogue)) return true;
  if (!weight_ || !adapters_.empty() || is_reduced()) return true;
  return weight_->is_whole() && Tape::following({matrix()}) != nullptr;  // A packed matrix is never trained.
}

Tensor Linear::swiglu(const Operand& x, const Tensor& into, bool is_read) const {
  if (out_ == 0) return zeros_for(x);
  if (!adapters_.empty() && Tape::is_recording()) {
    const auto [gate, up] = product(x, {}).chunk<2>(-1);
    return activate(gate, up, {op::Curve::silu}, into);
  }
  const Quantized rows = input(x);
  return linear_swiglu(rows, factor(), x.like().dtype(), into, is_read);
}

void Linear::qkv(const Operand& x, const QkNormRotation& then, const Tensor& into) const {
  if (out_ == 0) return;
  const Quantized rows = input(x);
  linear_qkv(rows, factor(), bias_, then, x.like().dtype(), into);
}

std::vector<Linear> fused_if_faster(std::span<const Parameters> layers, const LinearShape& shape) {
  const DeviceTraits& traits = layers[0].device().traits();
  const auto form_of = [&](const Parameters& layer) {
    return layer.weight("weight", {shape.out, shape.in}).quantization();
  };
  const auto is_like_first = [&](const Parameters& layer) { return form_of(layer) == form_of(layers[0]); };
  const auto can_train_as_one = [&] {
    const Shape matrix{shape.out, shape.in};
    const auto is_frozen = [&](const Parameters& layer) {
      return !layer.trainable_weight("weight", matrix, layer.dtype());
    };
    if (!std::ranges::all_of(layers, is_frozen)) return false;
    const size_t adapted = adapters_of(layers, matrix).size();
    return adapted == 0 || adapted == layers.size();
  };
  if (!traits.maps_weights && !traits.copies_views && (!layers[0].is_trainable() || can_train_as_one()) &&
      (!layers[0].quantized_type() || std::ranges::all_of(layers.subspan(1), is_like_first))) {
    return {Linear(layers, shape)};
  }
  std::vector<Linear> products;
  for (const Parameters& layer : layers) products.emplace_back(layer, shape);
  return products;
}

Tensor SwiGlu::operator()(const Operand& x, const Tensor& into, bool is_read) const {
  if (products_.size() == 1) return products_[0].swiglu(x, into, is_read);
  const Tensor gate = products_[0](x);
  return activate(gate, products_[1](x), {op::Curve::silu}, into);
}

}  // namespace upslope::nn

#include "upslope/nn/parameters.h"

#include "upslope/core/copy.h"
#include "upslope/nn/lora_swapper.h"

namespace upslope::nn {

Parameters Parameters::operator/(std::string_view name) const {
  Parameters inner = *this;
  inner.prefix_.append(name).push_back('.');
  return inner;
}

Parameters Parameters::slice(Range rows, int64_t all) const {
  Parameters other = *this;
  other.rows_ = rows;
  other.stored_rows_ = all;
  return other;
}

Parameters Parameters::in(DType dtype) const {
  Parameters other = *this;
  other.placement_.dtype = dtype;
  return other;
}

Parameters Parameters::streamed() const {
  Parameters other = *this;
  other.is_streamed_ = true;
  return other;
}

Parameters Parameters::sharded_across(Communicator& group) const {
  Parameters other = *this;
  other.group_ = group.size() > 1 ? &group : nullptr;
  return other;
}

Parameters Parameters::quantized(std::optional<DType> type) const {
  Parameters other = *this;
  other.quantized_ = type;
  return other;
}

Parameters Parameters::unpacked() const {
  Parameters other = *this;
  other.unpacks_ = true;
  return other;
}

Parameters Parameters::trainable(TrainableWeightProvider& provider) const {
  Parameters other = *this;
  other.provider_ = &provider;
  return other;
}

Parameters Parameters::swappable(LoraSwapper& swapper) const {
  Parameters other = *this;
  other.swapper_ = &swapper;
  return other;
}

Range Parameters::share(int64_t width, int64_t grain) const {
  const Range all{0, width};
  return group_ == nullptr ? all : all.share(group_->rank(), group_->size(), grain);
}

void Parameters::count_kept(size_t bytes) const {
  if (!is_streamed_) *kept_bytes_ += bytes;
}

Weight Parameters::weight(std::string_view name, const Shape& shape) const {
  const Shape stored = stored_rows_ == 0 ? shape : shape.with(0, stored_rows_);
  Weight taken = swapper_ != nullptr ? swapper_->take(full_name(name), stored) : source_->take(full_name(name), stored);
  if (stored_rows_ != 0) taken = taken.rows(rows_.first, rows_.count);
  return is_streamed_ ? taken.staying_resident() : taken;
}

Matrix Parameters::matrix(const Weight& weight) const {
  return swapper() != nullptr ? swapper()->matrix(weight, placement_) : Matrix(weight, placement_);
}

Tensor Parameters::prepare(const Weight& weight, WeightUse use) const {
  const DType type = use == WeightUse::precise ? DType::f32 : dtype();
  count_kept(weight.shape().count() * size_of(type));
  if (weight.is_plain()) return device().prepare(weight, use, dtype());
  // A device may keep biases in a wider type, and a LoRA must not change that.
  if (use == WeightUse::bias) return load(weight, device(), device().prepare(Weight({1}, {0.0F}), use, type).dtype());
  const Tensor values = load(weight, device(), type);
  return use == WeightUse::convolution ? contiguous(values.permute({0, 2, 3, 4, 1})) : values;
}

Tensor Parameters::precise(std::string_view name, const Shape& shape) const {
  if (Tensor trained = trainable_weight(name, shape, DType::f32)) return trained;
  Tensor values = prepare(weight(name, shape), WeightUse::precise);
  if (swapper() != nullptr) swapper()->add(*this, name, values);
  return values;
}

Tensor Parameters::trainable_weight(std::string_view name, const Shape& shape, DType dtype) const {
  return is_trainable() ? provider_->trainable_weight(full_name(name), weight(name, shape), dtype) : Tensor();
}

// The slices of a fused layer share one adapter, as in PEFT.
Adapter Parameters::adapter(const Shape& matrix) const {
  if (!is_trainable()) return {};
  const Shape stored = stored_rows_ == 0 ? matrix : matrix.with(0, stored_rows_);
  Adapter whole = provider_->adapter(prefix_.substr(0, prefix_.size() - 1), {stored, dtype()});
  if (stored_rows_ != 0) whole.up = rows_.of(whole.up, 0);
  return whole;
}

}  // namespace upslope::nn

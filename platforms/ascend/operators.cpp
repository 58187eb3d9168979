#include "ascend/operators.h"

#include "ascend/stream.h"
#include "upslope/core/device.h"

namespace upslope::ascend {

Enum type_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return cann::f32;
    case DType::bf16: return cann::bf16;
    case DType::f16: return cann::f16;
    case DType::i32: return cann::i32;
    case DType::u8: return cann::u8;
    case DType::i8: return cann::i8;
    case DType::fp8: break;
  }
  throw Error("CANN has no type for {}", dtype);
}

// A view is described from its storage's start, since only that is sure to be aligned.
Argument<cann::Out>::Argument(const Tensor& tensor, Enum format) {
  if (!tensor) return;
  tensor_ = tensor;
  int64_t reach = tensor.offset() + 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) reach += (tensor.size(axis) - 1) * tensor.stride(axis);
  std::byte* storage = tensor.data<std::byte>() - (tensor.offset() * size_of(tensor.dtype()));
  own(need(cann::aclCreateTensor)(tensor.shape().begin(), tensor.rank(), type_of(tensor.dtype()),
                                  tensor.strides().begin(), tensor.offset(), format, &reach, 1, storage),
      cann::aclDestroyTensor);
}

Argument<cann::Out>::Argument(const Longs& longs) {
  tensor_ = longs.halves;
  const Shape shape = tensor_.shape().with(-1, tensor_.size(-1) / 2);
  const int64_t reach = shape.count();
  own(need(cann::aclCreateTensor)(shape.begin(), shape.rank(), cann::i64, contiguous_strides(shape).begin(), 0,
                                  cann::any_axes, &reach, 1, tensor_.data()),
      cann::aclDestroyTensor);
}

Argument<cann::Out>::Argument(const Fractal& fractal) {
  tensor_ = fractal.stored;
  own(need(cann::aclCreateTensor)(fractal.shape.begin(), fractal.shape.rank(), type_of(tensor_.dtype()),
                                  contiguous_strides(fractal.shape).begin(), 0, cann::fractal, tensor_.shape().begin(),
                                  tensor_.rank(), tensor_.data()),
      cann::aclDestroyTensor);
}

Argument<cann::List>::Argument(std::vector<Argument<cann::In>> tensors) {
  std::vector<cann::In> descriptors(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) descriptors[i] = tensors[i].get();
  own(need(cann::aclCreateTensorList)(descriptors.data(), descriptors.size()), cann::aclDestroyTensorList);
  for (Argument<cann::In>& tensor : tensors) tensor.release();
}

Argument<cann::List>::Argument(Argument<cann::In> tensor) {
  const cann::In descriptor = tensor.get();
  own(need(cann::aclCreateTensorList)(&descriptor, 1), cann::aclDestroyTensorList);
  tensor.release();
}

Argument<cann::Scalar>::Argument(float value) {
  own(need(cann::aclCreateScalar)(&value, cann::f32), cann::aclDestroyScalar);
}

Argument<cann::Ints>::Argument(const Shape& values) {
  own(need(cann::aclCreateIntArray)(values.begin(), values.rank()), cann::aclDestroyIntArray);
}

Argument<cann::Bools>::Argument(std::initializer_list<bool> values) {
  own(need(cann::aclCreateBoolArray)(values.begin(), values.size()), cann::aclDestroyBoolArray);
}

void launch(Function<Operator<>::Launch> function, aclOpExecutor* executor, uint64_t workspace_bytes, Device& device) {
  const Shape floats{divide_up(static_cast<int64_t>(workspace_bytes), sizeof(float))};
  const Tensor workspace = workspace_bytes > 0 ? Tensor({floats, DType::f32}, device) : Tensor();
  call(function, workspace.data(), workspace_bytes, executor, dynamic_cast<AscendStream&>(device.stream()).handle());
}

}  // namespace upslope::ascend

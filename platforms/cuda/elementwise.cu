#include "cuda/elements.cuh"
#include "cuda/epilogue.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/copy.h"
#include "upslope/core/strided_layout.h"

namespace upslope::cuda {
namespace {

/// A StridedLayout as a kernel takes it, innermost axis first.
template <size_t Count>
struct Walk {
  int rank;
  int64_t sizes[Shape::max_rank];
  int64_t strides[Count][Shape::max_rank];
};

template <class Index, size_t Count, class Body>
__global__ void walk_kernel(Index count, const __grid_constant__ Walk<Count> walk, Body body) {
  for_each_item(count, [&](Index item) {
    int64_t offsets[Count] = {};
    for (int axis = 0; axis < walk.rank; ++axis) {
      const Index rest = axis + 1 < walk.rank ? item / static_cast<Index>(walk.sizes[axis]) : 0;
      const Index position = item - (rest * static_cast<Index>(walk.sizes[axis]));
      for (size_t i = 0; i < Count; ++i) offsets[i] += static_cast<int64_t>(position) * walk.strides[i][axis];
      item = rest;
    }
    body(offsets);
  });
}

/// Calls body(offsets) on the device for each element, with its offset in each tensor.
template <size_t Count, class Body>
void for_each_element(const StridedLayout<Count>& layout, cudaStream_t stream, Body body) {
  Walk<Count> walk{.rank = layout.shape.rank(), .sizes = {}, .strides = {}};
  for (int axis = 0; axis < walk.rank; ++axis) {
    walk.sizes[axis] = layout.shape[-1 - axis];
    for (size_t i = 0; i < Count; ++i) walk.strides[i][axis] = layout.strides[i][-1 - axis];
  }
  const int64_t count = layout.shape.count();
  if (count <= INT32_MAX) {  // 64-bit division is several times slower
    walk_kernel<<<blocks_for(count), block_threads, 0, stream>>>(static_cast<uint32_t>(count), walk, body);
  } else {
    walk_kernel<<<blocks_for(count), block_threads, 0, stream>>>(count, walk, body);
  }
}

/// Counts the layout in whole vectors, if the innermost runs allow it.
bool widen_to_vectors(StridedLayout<2>& layout, const Tensor& from, const Tensor& to) {
  const int64_t elements = vector_bytes / static_cast<int64_t>(size_of(from.dtype()));
  if ((reinterpret_cast<uintptr_t>(from.data()) | reinterpret_cast<uintptr_t>(to.data())) % vector_bytes != 0)
    return false;
  StridedLayout<2> wide = layout;
  for (Shape& strides : wide.strides) {
    if (strides[-1] != 1 || wide.shape[-1] % elements != 0) return false;
    for (int axis = 0; axis < strides.rank() - 1; ++axis) {
      if (strides[axis] % elements != 0) return false;
      strides[axis] /= elements;
    }
  }
  wide.shape[-1] /= elements;
  layout = wide;
  return true;
}

template <class From, class To = From>
void move_bits(const StridedLayout<2>& layout, const Tensor& from, const Tensor& to) {
  const auto* in = from.data<From>();
  auto* out = to.data<To>();
  for_each_element(layout, stream_of(to),
                   [=] __device__(const int64_t* at) { out[at[1]] = static_cast<To>(in[at[0]]); });
}

void copy(const op::Copy& /*op*/, const Tensor& from, const Tensor& to) {
  StridedLayout<2> layout({from, to});
  if (from.dtype() == DType::u8 && to.dtype() == DType::i32) {
    move_bits<uint8_t, int32_t>(layout, from, to);
  } else if (from.dtype() == DType::u8 && to.dtype() == DType::f32) {
    move_bits<uint8_t, float>(layout, from, to);
  } else if (from.dtype() == DType::i32 && to.dtype() == DType::f32) {
    move_bits<int32_t, float>(layout, from, to);
  } else if (from.dtype() != to.dtype()) {
    const Elements in(from);
    const Elements out(to);
    for_each_element(layout, stream_of(to), [=] __device__(const int64_t* at) { out.store(at[1], in.load(at[0])); });
  } else if (widen_to_vectors(layout, from, to)) {
    move_bits<uint4>(layout, from, to);
  } else if (size_of(to.dtype()) == sizeof(uint32_t)) {
    move_bits<uint32_t>(layout, from, to);
  } else if (size_of(to.dtype()) == sizeof(uint16_t)) {
    move_bits<uint16_t>(layout, from, to);
  } else {
    move_bits<uint8_t>(layout, from, to);
  }
}

void fill(const op::Fill& op, const Tensor& to) {
  if (op.value == 0 && to.is_contiguous()) {
    check(cudaMemsetAsync(to.data(), 0, to.bytes(), stream_of(to)), "clearing memory");
    return;
  }
  const Elements out(to);
  const float value = op.value;
  for_each_element(StridedLayout<1>({to}), stream_of(to),
                   [=] __device__(const int64_t* at) { out.store(at[0], value); });
}

__device__ float apply(const op::Unary& op, float x) {
  switch (op.function) {
    case UnaryFunction::affine: return (op.a * x) + op.b;
    case UnaryFunction::clamp: return x != x ? x : fminf(fmaxf(x, op.a), op.b);
    case UnaryFunction::exp: return expf(x);
    case UnaryFunction::log: return logf(x);
    case UnaryFunction::rsqrt: return rsqrtf(x);
    case UnaryFunction::silu: return silu(x);
    case UnaryFunction::gelu_tanh: return gelu_tanh(x);
    case UnaryFunction::gelu: return x * normcdff(x);
    case UnaryFunction::tanh: return tanhf(x);
    case UnaryFunction::erf: return erff(x);
    case UnaryFunction::sqrt: return sqrtf(x);
    case UnaryFunction::step: return x > op.a ? 1 : 0;
  }
  return x;
}

__device__ float apply(const op::Binary& op, float a, float b) {
  switch (op.function) {
    case BinaryFunction::add: return a + b;
    case BinaryFunction::subtract: return a - b;
    case BinaryFunction::multiply: return a * b;
    case BinaryFunction::divide: return a / b;
  }
  return a;
}

void binary(const op::Binary& op, const Tensor& a, const Tensor& b, const Tensor& y) {
  const Elements left(a);
  const Elements right(b);
  const Elements out(y);
  for_each_element(StridedLayout<3>({a, b, y}), stream_of(y), [=] __device__(const int64_t* at) {
    out.store(at[2], apply(op, left.load(at[0]), right.load(at[1])));
  });
}

__global__ void gather_kernel(Elements table, int64_t width, const int32_t* indices, Elements y, int64_t count) {
  for_each_item(count, [&](int64_t i) { y.store(i, table.load((indices[i / width] * width) + (i % width))); });
}

void gather(const op::Gather& /*op*/, const Tensor& table, const Tensor& indices, const Tensor& y) {
  const Tensor rows = contiguous(table);
  const Tensor chosen = contiguous(indices);
  gather_kernel<<<blocks_for(y.count()), block_threads, 0, stream_of(y)>>>(
      Elements(rows), rows.size(1), chosen.data<int32_t>(), Elements(y), y.count());
}

}  // namespace

void unary(const op::Unary& op, const Tensor& x, const Tensor& y) {
  const Elements in(x);
  const Elements out(y);
  for_each_element(StridedLayout<2>({x, y}), stream_of(y),
                   [=] __device__(const int64_t* at) { out.store(at[1], apply(op, in.load(at[0]))); });
}

void add_elementwise_kernels(KernelTable& table) {
  table.add(copy, KernelTable::Outputs::any_strides);
  table.add(fill, KernelTable::Outputs::any_strides);
  table.add(unary);
  table.add(binary);
  table.add(gather);
}

}  // namespace upslope::cuda

#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "cpu/vector_math.h"
#include "upslope/core/copy.h"
#include "upslope/core/decode.h"
#include "upslope/core/strided_layout.h"

namespace upslope::cpu {
namespace {

constexpr int64_t longest_run = 2048;

/// Calls body(buffers, runs...) with matching runs of tensors of one shape. There is a buffer for each tensor.
template <class Body, class... Tensors>
void for_each_run(const Body& body, const Tensors&... tensors) {
  constexpr size_t count = sizeof...(Tensors);
  const std::array<Tensor, count> all{tensors...};
  const StridedLayout<count> layout(all);
  const int64_t width = layout.shape[-1];
  const int64_t pieces = divide_up(width, longest_run);
  const int outer_axes = layout.shape.rank() - 1;

  // NOLINTNEXTLINE(readability-non-const-parameter): the body writes to the scratch memory
  const auto visit = [&]<size_t... I>(int64_t index, float* scratch, std::index_sequence<I...> /*tensors*/) {
    const int64_t first = index % pieces * longest_run;
    const std::array<int64_t, count> steps{layout.strides[I].begin()[outer_axes]...};
    std::array<int64_t, count> starts{first * steps[I]...};
    index /= pieces;
    for (int axis = outer_axes - 1; axis >= 0; --axis) {
      const int64_t size = layout.shape.begin()[axis];
      ((starts[I] += index % size * layout.strides[I].begin()[axis]), ...);
      index /= size;
    }
    body(std::array<float*, count>{scratch + (I * longest_run)...},
         Run(all[I], starts[I], std::min(longest_run, width - first), steps[I])...);
  };
  parallel_for(all[0].device(), layout.shape.count() / width * pieces, std::min(width, longest_run),
               count * longest_run,
               [&](int64_t index, float* scratch) { visit(index, scratch, std::make_index_sequence<count>()); });
}

void copy(const op::Copy& /*op*/, const Tensor& from, const Tensor& to) {
  const bool converts = from.dtype() != to.dtype() && is_floating(to.dtype());
  const auto move = [&](auto buffers, const Run& in, const Run& out) {
    converts ? out.write(in.read(out.target(buffers[0]))) : out.copy_from(in);
  };
  for_each_run(move, from, to);
}

void fill(const op::Fill& op, const Tensor& to) {
  const auto set = [&](auto buffers, const Run& out) {
    float* values = out.target(buffers[0]);
    std::fill_n(values, out.length(), op.value);
    out.write(values);
  };
  for_each_run(set, to);
}

void unary(const op::Unary& op, const Tensor& x, const Tensor& y) {
  const auto apply = [&](auto buffers, const Run& in, const Run& out) {
    float* values = out.target(buffers[1]);
    math::unary(op, in.read(buffers[0]), values, out.length());
    out.write(values);
  };
  for_each_run(apply, x, y);
}

void binary(const op::Binary& op, const Tensor& a, const Tensor& b, const Tensor& y) {
  const auto apply = [&](auto buffers, const Run& left, const Run& right, const Run& out) {
    float* values = out.target(buffers[2]);
    math::binary(op.function, left.read(buffers[0]), right.read(buffers[1]), values, out.length());
    out.write(values);
  };
  for_each_run(apply, a, b, y);
}

void reduce(const op::Reduce& op, const Tensor& x, const Tensor& y) {
  const Tensor rows = as_rows(x);
  const int64_t width = rows.size(1);
  const int64_t stride = rows.stride(0);
  parallel_for(x.device(), rows.size(0), width, width, [&](int64_t row, float* buffer) {
    const float total = math::reduce(op.reduction, Run(rows, row * stride, width).read(buffer), width);
    Run(y, row, 1).write(&total);
  });
}

void gather(const op::Gather& /*op*/, const Tensor& table, const Tensor& indices, const Tensor& y) {
  const Tensor rows = contiguous(table);
  const Tensor chosen = contiguous(indices);
  const size_t row_bytes = rows.size(1) * size_of(rows.dtype());
  parallel_for(y.device(), chosen.count(), rows.size(1), 0, [&](int64_t i, float* /*scratch*/) {
    std::memcpy(y.data<std::byte>() + (i * row_bytes), rows.data<std::byte>() + (chosen.data<int32_t>()[i] * row_bytes),
                row_bytes);
  });
}

void unpack(const op::Unpack& op, const Tensor& packed, const Tensor& row_scales, const Tensor& block_scales,
            const Tensor& column_scales, const Tensor& y) {
  const Tensor rows = contiguous(packed);
  const Tensor factors = contiguous(row_scales);
  const Tensor blocks = contiguous(block_scales);
  const Tensor columns = contiguous(column_scales);
  const int64_t width = y.size(1);
  const int64_t row_bytes = rows.size(1);
  parallel_for(y.device(), y.size(0), width, width, [&](int64_t row, float* buffer) {
    const Run out(y, row * width, width);
    float* values = out.target(buffer);
    decode::run(op.encoding, rows.data<uint8_t>() + (row * row_bytes), width, values);
    const std::span whole(values, width);
    if (blocks) decode::scale_runs(whole, std::span(blocks.data<float>() + (row * blocks.size(1)), blocks.size(1)));
    if (factors) math::unary({UnaryFunction::affine, factors.data<float>()[row], 0}, values, values, width);
    decode::rotate_groups(whole, op.rotation);
    if (columns) decode::scale_runs(whole, std::span(columns.data<float>(), width));
    out.write(values);
  });
}

}  // namespace

void add_elementwise_kernels(KernelTable& table) {
  table.add(copy, KernelTable::Outputs::any_strides);
  table.add(fill, KernelTable::Outputs::any_strides);
  table.add(unary);
  table.add(binary);
  table.add(reduce);
  table.add(gather);
  table.add(unpack);
}

}  // namespace upslope::cpu

#include "cuda/elements.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "upslope/core/decode.h"

namespace upslope::cuda {
namespace {

/// Rows are whole blocks, so all of them together are one run.
template <Encoding E, int Size>
__global__ void unpack_kernel(const uint8_t* packed, const float* scales, int64_t width, Elements y, int64_t count) {
  for_each_item(count / Size, [&](int64_t item) {
    Octet values;
    decode::values<E, Size>(packed, item * Size, values.at);
    const float scale = scales == nullptr ? 1 : scales[item * Size / width];
    for (int i = 0; i < Size; ++i) values.at[i] *= scale;
    Size == 1 ? y.store(item, values.at[0]) : y.store(item * Size, values);
  });
}

void unpack(const op::Unpack& op, const Tensor& bytes, const Tensor& scales, const Tensor& y) {
  const Tensor rows = packed(bytes, DType::u8);
  const Tensor factors = packed(scales, DType::f32);
  const bool is_even = y.size(1) % octet_size == 0 && has_aligned_rows(y);
  decode::with_encoding(op.encoding, [&]<Encoding E>() {
    const auto kernel = is_even ? unpack_kernel<E, octet_size> : unpack_kernel<E, 1>;
    kernel<<<blocks_for(is_even ? y.count() / octet_size : y.count()), block_threads, 0, stream_of(y)>>>(
        rows.data<uint8_t>(), factors.data<float>(), y.size(1), Elements(y), y.count());
  });
}

}  // namespace

void add_unpack_kernels(KernelTable& table) { table.add(unpack); }

}  // namespace upslope::cuda

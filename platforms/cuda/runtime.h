#pragma once

// What every kernel needs of the CUDA runtime.

#include <cuda_runtime_api.h>

#include <string_view>

#include "upslope/core/staged_stream.h"
#include "upslope/core/tensor.h"

namespace upslope::cuda {

/// Throws with CUDA's own words. `doing` ends the sentence "CUDA failed while ...".
void check(cudaError_t status, std::string_view doing);

class CudaStream final : public StagedStream {
 public:
  /// The blocks of a `high_priority` stream are scheduled ahead of those that other streams have queued.
  explicit CudaStream(int device, bool high_priority = false);
  CudaStream(int device, cudaStream_t adopted) : device_(device), stream_(adopted) {}

  /// Returns the stream, and makes its device the thread's current device.
  cudaStream_t handle() const;

  std::unique_ptr<Event> record() override;
  void wait_for(const Event& event) override;
  void synchronize() override;
  bool begin_capture() override;
  std::unique_ptr<Graph> end_capture() override;
  void queue_copy(void* to, const void* from, size_t bytes, Direction direction) override;

 private:
  void* pin(size_t bytes) override;
  void unpin(void* memory) noexcept override;

  int device_;
  cudaStream_t stream_ = nullptr;
};

/// Returns this thread's current stream on the tensor's device.
cudaStream_t stream_of(const Tensor& tensor);

/// Returns the number of SMs on the current device.
int64_t multiprocessor_count();

/// The widest access that kernels and libraries make, in bytes.
constexpr int64_t vector_bytes = 16;

/// Whether the last axis is contiguous and every row is 16-byte aligned. An absent tensor counts as aligned.
bool has_aligned_rows(const Tensor& tensor);

/// Returns the tensor as `dtype`, contiguous and 16-byte aligned, copying only if necessary.
Tensor packed(const Tensor& tensor, DType dtype);

/// The tensor itself if it has aligned rows, and else a packed copy.
Tensor with_aligned_rows(const Tensor& tensor);

/// Stream-ordered memory from the pool.
Tensor workspace(size_t bytes, Device& device);

}  // namespace upslope::cuda

#include "cuda/runtime.h"

#include "upslope/core/copy.h"
#include "upslope/core/device.h"
#include "upslope/core/error.h"

namespace upslope::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int device) : device_(device) { check(cudaEventCreate(&event_), "making an event"); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { cudaEventDestroy(event_); }

  static cudaEvent_t handle_of(const Event& event) { return dynamic_cast<const CudaEvent&>(event).event_; }

  bool reached() const override {
    check(cudaSetDevice(device_), "choosing the device");  // Any thread may query an event.
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check(status, "running queued work");
    return status == cudaSuccess;
  }

  void wait() const override { check(cudaEventSynchronize(event_), "running queued work"); }

  double seconds_since(const Event& earlier) const override {
    wait();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, handle_of(earlier), event_), "reading a clock");
    return milliseconds / 1000.0;
  }

 private:
  int device_;
  cudaEvent_t event_ = nullptr;
};

class CudaGraph final : public Graph {
 public:
  explicit CudaGraph(const CudaStream& stream) : stream_(&stream) {
    cudaGraph_t captured = nullptr;
    check(cudaStreamEndCapture(stream.handle(), &captured), "capturing a graph");
    const cudaError_t status = cudaGraphInstantiate(&graph_, captured, 0);
    cudaGraphDestroy(captured);
    check(status, "preparing a graph");
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph() override { cudaGraphExecDestroy(graph_); }

  void replay() override { check(cudaGraphLaunch(graph_, stream_->handle()), "replaying a graph"); }

 private:
  const CudaStream* stream_;
  cudaGraphExec_t graph_ = nullptr;
};

bool starts_aligned(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data()) % vector_bytes == 0; }

}  // namespace

void check(cudaError_t status, std::string_view doing) {
  require<Error>(status == cudaSuccess, "CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

CudaStream::CudaStream(int device, bool high_priority) : device_(device) {
  check(cudaSetDevice(device), "opening the device");
  check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, high_priority ? -1 : 0), "making a stream");
}

cudaStream_t CudaStream::handle() const {
  check(cudaSetDevice(device_), "choosing the device");
  return stream_;
}

std::unique_ptr<Event> CudaStream::record() {
  cudaStream_t stream = handle();
  auto event = std::make_unique<CudaEvent>(device_);
  check(cudaEventRecord(CudaEvent::handle_of(*event), stream), "recording an event");
  return event;
}

void CudaStream::wait_for(const Event& event) {
  check(cudaStreamWaitEvent(handle(), CudaEvent::handle_of(event)), "joining two streams");
}

void CudaStream::synchronize() { check(cudaStreamSynchronize(handle()), "running queued work"); }

// Relaxed capture mode lets the memory pool allocate during the capture.
bool CudaStream::begin_capture() {
  check(cudaStreamBeginCapture(handle(), cudaStreamCaptureModeRelaxed), "starting a graph");
  return true;
}

std::unique_ptr<Graph> CudaStream::end_capture() { return std::make_unique<CudaGraph>(*this); }

void* CudaStream::pin(size_t bytes) {
  handle();
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pinning memory");
  return memory;
}

// A fault of the card stays, so the next call reports it.
void CudaStream::unpin(void* memory) noexcept {
  cudaSetDevice(device_);
  cudaStreamSynchronize(stream_);
  cudaFreeHost(memory);
}

void CudaStream::queue_copy(void* to, const void* from, size_t bytes, Direction direction) {
  const cudaMemcpyKind kind = direction == Direction::to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  check(cudaMemcpyAsync(to, from, bytes, kind, handle()), "copying between the host and the device");
}

cudaStream_t stream_of(const Tensor& tensor) { return dynamic_cast<CudaStream&>(tensor.device().stream()).handle(); }

int64_t multiprocessor_count() {
  int device = 0;
  int count = 0;
  check(cudaGetDevice(&device), "describing the device");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "describing the device");
  return count;
}

bool has_aligned_rows(const Tensor& tensor) {
  if (!tensor) return true;
  const int64_t elements = vector_bytes / static_cast<int64_t>(size_of(tensor.dtype()));
  for (int axis = 0; axis < tensor.rank() - 1; ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) % elements != 0) return false;
  }
  return tensor.stride(-1) == 1 && starts_aligned(tensor);
}

Tensor packed(const Tensor& tensor, DType dtype) {
  if (!tensor) return tensor;
  if (tensor.dtype() == dtype && tensor.is_contiguous() && starts_aligned(tensor))
    return tensor.reshape(tensor.shape());
  Tensor fresh({tensor.shape(), dtype}, tensor.device());
  copy(tensor, fresh);
  return fresh;
}

Tensor with_aligned_rows(const Tensor& tensor) {
  return has_aligned_rows(tensor) ? tensor : packed(tensor, tensor.dtype());
}

Tensor workspace(size_t bytes, Device& device) {
  return {{{divide_up(static_cast<int64_t>(bytes), sizeof(float))}, DType::f32}, device};
}

}  // namespace upslope::cuda

#pragma once

#include <memory>
#include <string>

#include "upslope/core/diagnostics.h"
#include "upslope/core/kernel_table.h"
#include "upslope/core/memory_pool.h"
#include "upslope/core/stream.h"
#include "upslope/core/weight.h"

namespace upslope {

class Tuning;

struct DeviceTraits {
  std::string name;         // The name as `--device` takes it: "cuda:0".
  std::string description;  // The hardware's name, for display.
  DType default_dtype;
  /// The device computes on weights in their mapped files, so fusing weights would cost a copy.
  bool maps_weights;
  /// Its kernels copy a sliced or broadcast input before reading it, so models avoid such views.
  bool copies_views = false;
  /// It wants QkNormRotate's RoPE table with each value stored twice.
  bool spreads_rotation = false;
  /// Its fp8 matmuls, if it has any, can write an fp8 output under given scales.
  bool bounds_fp8 = true;
  /// It fuses the QK norm and RoPE into their linear layer, and can run two linear layers as one launch.
  bool fuses_linears = false;
};

/// One processor with its memory. A platform's devices last as long as the process.
class Device {
 public:
  Device(DeviceTraits traits, std::unique_ptr<MemorySource> memory);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const DeviceTraits& traits() const { return traits_; }
  const std::string& name() const { return traits_.name; }
  MemoryPool& pool() { return pool_; }

  /// Returns this thread's current stream: the compute stream, unless a StreamScope says otherwise.
  Stream& stream();
  virtual Stream& compute_stream() = 0;
  /// Returns the stream for transfers that overlap compute.
  virtual Stream& copy_stream() = 0;
  /// Wraps a stream that the caller created, given the vendor's handle. The same handle gives the same object.
  virtual Stream& adopted_stream(uintptr_t /*handle*/) { return compute_stream(); }

  /// Queues the call on the current stream. Returns false if there is no kernel, or the kernel declines the call.
  virtual bool run(const Call& call) = 0;
  /// Queues two independent matmuls as one launch, or returns false. It is called only with `fuses_linears`.
  virtual bool run_together(const Call& /*first*/, const Call& /*second*/) { return false; }

  /// Loads a weight in the form that this device's kernels prefer, for a model that computes in `dtype`.
  virtual Tensor prepare(const Weight& weight, WeightUse use, DType dtype);
  /// Prepacks a matrix [out, in] that will only be the weight of many matmuls. Returns the matrix itself, or a copy of
  /// shape [out, strips, width].
  virtual Tensor arrange(const Tensor& matrix) { return matrix; }

  virtual Diagnostics diagnostics() { return {}; }
  /// Returns null if the platform has no alternative kernels to choose among.
  virtual Tuning* tuning() { return nullptr; }

  size_t free_memory() { return pool_.source().free_bytes(); }
  size_t peak_memory() { return pool_.source().peak_bytes(); }

 private:
  DeviceTraits traits_;
  MemoryPool pool_;
};

/// Makes `stream` this thread's current stream on `device`, for the scope's lifetime.
class StreamScope {
 public:
  StreamScope(Device& device, Stream& stream);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

 private:
  friend class Device;
  const Device* device_;
  Stream* stream_;
  const StreamScope* outer_;
};

/// An allocator, such as PyTorch's, that replaces the pool for this thread's new tensors on one device while it lives.
class ExternalAllocator {
 public:
  explicit ExternalAllocator(Device& device);
  ExternalAllocator(const ExternalAllocator&) = delete;
  ExternalAllocator& operator=(const ExternalAllocator&) = delete;
  virtual ~ExternalAllocator();

  /// Returns null if the device's own pool is in use.
  static ExternalAllocator* of(const Device& device);

  /// Returns memory for the current stream, aligned to at least 64 bytes, and the object that owns it.
  virtual std::pair<void*, std::shared_ptr<const void>> allocate(size_t bytes) = 0;

 private:
  const Device* device_;
  ExternalAllocator* outer_;
};

/// Where a model lives, and the type of its activations.
struct Placement {
  Device* device;
  DType dtype;
};

}  // namespace upslope

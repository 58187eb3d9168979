#pragma once

#include <optional>
#include <string_view>

#include "module.h"
#include "upslope/core/device.h"

namespace upslope::python {

/// Where a call's tensors are, and where it computes.
struct Origin {
  /// Accepts a PyTorch tensor or any object with __dlpack__. CPU tensors go to the device that compute_on() names.
  static Origin of(nb::handle tensor, std::string_view op);
  /// Returns the origin of the first tensor that is not None.
  static Origin of_first(nb::handle tensors, std::string_view op);

  nb::object torch_device;  // This is null for other libraries.
  int dlpack_device;        // DLPack's device type, for other libraries.
  Device* device;
  bool is_host;
  bool copies;  // The tensors are on the host and are copied to another device.
};

/// One call from Python. While it lives, this thread's work goes on the caller's stream, and under PyTorch new tensors
/// come from its allocator. All but run()'s work needs the GIL.
///
///   Caller caller("scale", x);
///   const Tensor in = caller.read(x), out = caller.update(y);
///   caller.run([&] { copy(2 * in, out); });
class Caller {
 public:
  /// `op` prefixes each error message, and must outlive the Caller.
  Caller(std::string_view op, Origin origin);
  Caller(std::string_view op, nb::handle any_tensor) : Caller(op, Origin::of(any_tensor, op)) {}
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  const Origin& origin() const { return origin_; }
  Device& device() const { return *origin_.device; }

  /// A view of the caller's memory, which it keeps alive. None is absent, bool is u8, and int64 is the int32 view of
  /// its low words, with doubled strides.
  Tensor read(nb::handle tensor);
  Tensors read_all(nb::handle tensors);
  /// Returns a placeholder with a PyTorch tensor's shape and dtype. The tensor may be on the meta device.
  Tensor describe(nb::handle tensor) const;
  /// Works like read(), for a tensor that run() writes to. An int64's high words are left unchanged.
  Tensor update(nb::handle tensor);

  /// Does the work without the GIL. On return, what it updated has reached the caller's tensors or stream.
  void run(const std::function<void()>& work);
  /// Works like run(), for a whole model. The work takes memory from the device's own pool, which needs no GIL, and
  /// runs on the device's own stream, which unlike a default stream can capture graphs. Events give it its place in the
  /// caller's stream. It must write its results to tensors from update().
  void run_in_pool(const std::function<void()>& work);

  /// Returns a PyTorch tensor under PyTorch, else a NumPy array on the host (where bf16 becomes fp32), and else an
  /// object with __dlpack__. An absent tensor becomes None.
  nb::object result(const Tensor& tensor);
  nb::tuple results(const Tensors& tensors);

 private:
  struct Known {
    Tensor tensor;
    nb::object object;
    bool has_same_type;
  };
  struct Update {
    Tensor computed;
    Tensor host;
  };

  Tensor view_of(nb::handle tensor, bool is_written);
  nb::object torch_result(const Tensor& tensor);
  nb::object array_result(const Tensor& tensor) const;

  std::string_view op_;
  Origin origin_;
  nb::object restore_device_;
  std::optional<StreamScope> stream_;
  std::unique_ptr<ExternalAllocator> allocator_;
  std::vector<Known> known_;  // The PyTorch tensors that were read or returned.
  std::vector<Update> updates_;
};

/// The device of that name, opened once.
Device& device_named(const std::string& name);

/// Keeps a Python object alive. Any thread may release it.
std::shared_ptr<const void> hold(nb::object object);

}  // namespace upslope::python

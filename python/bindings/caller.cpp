#include "caller.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "inspection.h"
#include "upslope/core/copy.h"
#include "upslope/core/deferral.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"

namespace upslope::python {
namespace {

Device* device_for_host_tensors = nullptr;  // Null means the CPU.

struct ElementType {
  const char* name;  // PyTorch's name for the dtype.
  nb::dlpack::dtype_code code;
  uint8_t bits;
  DType dtype;

  nb::dlpack::dtype for_dlpack() const { return {static_cast<uint8_t>(code), bits, 1}; }
};

using Code = nb::dlpack::dtype_code;

// Results use the first entry for their DType.
constexpr std::array<ElementType, 9> element_types{{{"float32", Code::Float, 32, DType::f32},
                                                    {"bfloat16", Code::Bfloat, 16, DType::bf16},
                                                    {"float16", Code::Float, 16, DType::f16},
                                                    {"int32", Code::Int, 32, DType::i32},
                                                    {"uint8", Code::UInt, 8, DType::u8},
                                                    {"int8", Code::Int, 8, DType::i8},
                                                    {"float8_e4m3fn", Code::Float8_E4M3FN, 8, DType::fp8},
                                                    {"int64", Code::Int, 64, DType::i32},
                                                    {"bool", Code::Bool, 8, DType::u8}}};

size_t place_of_type(DType dtype) {
  return std::ranges::find(element_types, dtype, &ElementType::dtype) - element_types.begin();
}

/// Handles to the PyTorch objects in use. Tensors are read through attributes, which is cheaper than DLPack.
struct Torch {
  explicit Torch(nb::handle torch)
      : tensor(torch.attr("Tensor")),
        empty(torch.attr("empty")),
        enter_device(nb::module_::import_("upslope._torch_devices").attr("enter")) {
    for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = torch.attr(element_types[i].name);
  }

  /// Returns null until the program has imported torch.
  static const Torch* loaded() {
    static const Torch* torch = nullptr;
    if (torch != nullptr) return torch;
    PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (module != nullptr && nb::hasattr(module, "Tensor")) torch = new Torch(module);
    return torch;
  }

  static bool owns(nb::handle object) { return loaded() != nullptr && nb::isinstance(object, loaded()->tensor); }

  nb::object make_empty(size_t count, DType dtype, nb::handle device) const {
    return empty(count, nb::arg("dtype") = dtypes[place_of_type(dtype)], nb::arg("device") = device);
  }

  nb::object tensor;
  nb::object empty;
  nb::object enter_device;
  std::array<nb::object, element_types.size()> dtypes;
};

struct DecRef {
  void operator()(const void* object) const noexcept {
    if (Py_IsInitialized() == 0) return;
    if (const nb::gil_scoped_acquire gil; gil) nb::handle(static_cast<const PyObject*>(object)).dec_ref();
  }
};

std::byte* address_of(nb::handle object) {
  return std::bit_cast<std::byte*>(nb::cast<uintptr_t>(object.attr("data_ptr")()));
}

class TorchAllocator final : public ExternalAllocator {
 public:
  TorchAllocator(Device& device, nb::handle torch_device) : ExternalAllocator(device), torch_device_(torch_device) {}

  std::pair<void*, std::shared_ptr<const void>> allocate(size_t bytes) override {
    const nb::gil_scoped_acquire gil;
    require<Error>(gil.is_valid(), "Python is shutting down");
    nb::object buffer = Torch::loaded()->make_empty(bytes, DType::u8, torch_device_);
    void* data = address_of(buffer);
    return {data, hold(std::move(buffer))};
  }

 private:
  nb::handle torch_device_;
};

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

nb::tuple tuple_of(const Shape& sizes) {
  nb::list list;
  for (const int64_t size : sizes) list.append(size);
  return nb::tuple(list);
}

/// A tensor's memory as the caller's library describes it.
struct ExternalTensor {
  const void* data = nullptr;
  Shape shape{};
  Shape strides{};
  const ElementType* type = nullptr;
  std::shared_ptr<const void> owner{};

  Tensor on(Device& device) const {
    require(data != nullptr || shape.count() == 0, "a tensor {} has no memory of its own. Give a plain one", shape);
    Shape steps = strides;
    int64_t extent = 1;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      require(steps[axis] >= 0, "a tensor {} has the strides {}, but none may be negative", shape, strides);
      if (type->bits == 64) steps[axis] *= 2;
      extent += (shape[axis] - 1) * steps[axis];
    }
    if (shape.count() == 0) return {{shape, type->dtype}, device, data, owner};
    const Tensor whole({{extent}, type->dtype}, device, data, owner);
    const Tensor view = whole.strided(shape, steps, 0);
    return view.is_contiguous() ? whole.strided(shape, contiguous_strides(shape), 0) : view;
  }
};

[[noreturn]] void refuse_type(nb::handle tensor) {
  throw ArgumentError("a tensor is {}, but must be float32, bfloat16, float16, int64, int32, 8 bits wide, or bool",
                      text_of(nb::getattr(tensor, "dtype", nb::str("of another type"))));
}

ExternalTensor describe_torch(nb::handle tensor) {
  const auto& dtypes = Torch::loaded()->dtypes;
  const nb::object dtype = tensor.attr("dtype");
  const auto* found = std::ranges::find(dtypes, dtype.ptr(), &nb::object::ptr);
  if (found == dtypes.end()) refuse_type(tensor);
  ExternalTensor external{.data = address_of(tensor), .type = &element_types[found - dtypes.begin()]};
  for (const nb::handle size : nb::borrow<nb::tuple>(tensor.attr("shape"))) {
    external.shape.push_back(nb::cast<int64_t>(size));
  }
  for (const nb::handle step : nb::borrow<nb::tuple>(tensor.attr("stride")())) {
    external.strides.push_back(nb::cast<int64_t>(step));
  }
  external.owner = hold(nb::borrow(tensor));
  return external;
}

using Array = nb::ndarray<nb::ro>;

Array array_of(nb::handle tensor) {
  Array array;
  if (!nb::try_cast(tensor, array, false) || !array.is_valid()) {
    throw ArgumentError("{} came, but a tensor with __dlpack__ was wanted", nb::inst_name(tensor).c_str());
  }
  return array;
}

/// Names the array's device. DLPack has no device type for NPUs, whose libraries use the extension type.
std::string device_of(const Array& array) {
  constexpr int pinned_host = 3;
  constexpr int extension = 12;
  const int kind = array.device_type();
  if (kind == nb::device::cpu::value || kind == pinned_host) return "cpu";
  require(kind == nb::device::cuda::value || kind == extension, "a tensor is on DLPack's device type {}", kind);
  return fmt::format("{}:{}", kind == extension ? "npu" : "cuda", array.device_id());
}

ExternalTensor describe_array(nb::handle tensor, const Array& array) {
  const auto* type = std::ranges::find(element_types, array.dtype(), &ElementType::for_dlpack);
  if (type == element_types.end()) refuse_type(tensor);
  ExternalTensor external{.data = array.data(), .type = type, .owner = std::make_shared<Array>(array)};
  for (size_t axis = 0; axis < array.ndim(); ++axis) {
    external.shape.push_back(static_cast<int64_t>(array.shape(axis)));
    external.strides.push_back(array.stride(axis));
  }
  return external;
}

/// Uploading keeps the strides, so that the device sees the same views as it would with its own tensors.
Tensor upload_view(const Tensor& host, Device& device) {
  const Tensor whole({{host.extent()}, host.dtype()}, device);
  if (whole.count() > 0) device.stream().upload(whole.data(), host.data(), whole.bytes());
  return whole.strided(host.shape(), host.strides(), 0);
}

Tensor download_packed(const Tensor& tensor) {
  const Tensor packed = contiguous(tensor);
  Tensor host(packed.spec(), device_named("cpu"));
  if (host.count() > 0) packed.device().stream().download(host.data(), packed.data(), host.bytes());
  return host;
}

template <class Work>
auto with_op_name(std::string_view op, const Work& work) {
  try {
    return work();
  } catch (const ArgumentError& error) {
    throw ArgumentError("{}: {}", op, error.what());
  }
}

void bind_caller(nb::module_& module) {
  module.def("compute_on", [](const std::string& name) {
    Device* device = &device_named(name);
    if (device == &device_named("cpu")) device = nullptr;
    const Device* before = std::exchange(device_for_host_tensors, device);
    return before == nullptr ? std::string("cpu") : before->name();
  });
}

const Bindings caller_bindings(bind_caller);

}  // namespace

Device& device_named(const std::string& name) {
  static auto* const opened = new std::map<std::string, Device*>();  // The GIL guards this map.
  Device*& device = (*opened)[name];
  if (device == nullptr) device = &open_device(name);
  return *device;
}

std::shared_ptr<const void> hold(nb::object object) { return {object.release().ptr(), DecRef()}; }

Origin Origin::of(nb::handle tensor, std::string_view op) {
  Origin origin{};
  std::string name;
  if (Torch::owns(tensor)) {
    origin.torch_device = tensor.attr("device");
    name = text_of(origin.torch_device);
  } else {
    const Array array = with_op_name(op, [&] { return array_of(tensor); });
    origin.dlpack_device = array.device_type();
    name = with_op_name(op, [&] { return device_of(array); });
  }
  origin.is_host = name == "cpu";
  origin.copies = origin.is_host && device_for_host_tensors != nullptr;
  try {
    origin.device = origin.copies ? device_for_host_tensors : &device_named(name);
  } catch (const InputError& error) {
    throw InputError("{}: a tensor is on {}, and {}", op, name, error.what());
  }
  return origin;
}

Origin Origin::of_first(nb::handle tensors, std::string_view op) {
  for (const nb::handle tensor : tensors) {
    if (!tensor.is_none()) return of(tensor, op);
  }
  throw ArgumentError("{}: every tensor is None", op);
}

Caller::Caller(std::string_view op, Origin origin) : op_(op), origin_(std::move(origin)) {
  if (!origin_.is_host) {
    uintptr_t stream = 0;  // DLPack producers use the default stream unless told otherwise.
    if (origin_.torch_device) {
      const nb::object entered = Torch::loaded()->enter_device(origin_.torch_device);
      stream = nb::cast<uintptr_t>(entered[0]);
      restore_device_ = entered[1];
    }
    stream_.emplace(device(), device().adopted_stream(stream));
  }
  // When tensors are copied to a device, PyTorch allocates only the results, on the host.
  if (origin_.torch_device) {
    allocator_ =
        std::make_unique<TorchAllocator>(origin_.is_host ? device_named("cpu") : device(), origin_.torch_device);
  }
}

Caller::~Caller() {
  if (!restore_device_ || restore_device_.is_none()) return;
  if (!nb::steal(PyObject_CallNoArgs(restore_device_.ptr()))) PyErr_WriteUnraisable(restore_device_.ptr());
}

Tensor Caller::view_of(nb::handle tensor, bool is_written) {
  const auto require_together = [&](bool holds, const auto& name) {
    if (holds) return;
    throw ArgumentError("its tensors are on both {} and {}", origin_.is_host ? "cpu" : device().name(), name());
  };
  Device& home = origin_.is_host ? device_named("cpu") : device();
  if (Torch::owns(tensor)) {
    const nb::object place = tensor.attr("device");
    require_together(
        origin_.torch_device ? place.equal(origin_.torch_device) : origin_.is_host && text_of(place) == "cpu",
        [&] { return text_of(place); });
    const ExternalTensor external = describe_torch(tensor);
    Tensor view = external.on(home);
    known_.push_back({view, nb::borrow(tensor), external.type == &element_types[place_of_type(view.dtype())]});
    return view;
  }
  const Array array = array_of(tensor);
  require_together(device_of(array) == home.name(), [&] { return device_of(array); });
  nb::ndarray<> writable;
  require(!is_written || nb::try_cast(tensor, writable, false), "a tensor that it writes to is read-only");
  return describe_array(tensor, array).on(home);
}

Tensor Caller::read(nb::handle tensor) {
  if (tensor.is_none()) return {};
  const Tensor view = with_op_name(op_, [&] { return view_of(tensor, false); });
  return origin_.copies ? upload_view(view, device()) : view;
}

Tensor Caller::describe(nb::handle tensor) const {
  const ExternalTensor external = describe_torch(tensor);
  return Deferral::unknown({external.shape, external.type->dtype}, device());
}

Tensors Caller::read_all(nb::handle tensors) {
  Tensors all;
  for (const nb::handle tensor : tensors) all.push_back(read(tensor));
  return all;
}

Tensor Caller::update(nb::handle tensor) {
  if (tensor.is_none()) return {};
  Tensor view = with_op_name(op_, [&] { return view_of(tensor, true); });
  if (!origin_.copies) return view;
  return updates_.emplace_back(Update{upload_view(view, device()), view}).computed;
}

void Caller::run(const std::function<void()>& work) {
  const nb::gil_scoped_release released;
  run_inspected(work);
  for (const Update& update : updates_) copy(download_packed(update.computed), update.host);
}

void Caller::run_in_pool(const std::function<void()>& work) {
  allocator_.reset();
  run([&] {
    Stream& callers = device().stream();
    Stream& own = device().compute_stream();
    const StreamScope scope(device(), own);
    own.wait_for(*callers.record());
    try {
      work();
    } catch (const Error&) {
      own.synchronize();  // The caller is about to free tensors that queued work still writes to.
      throw;
    }
    callers.wait_for(*own.record());
  });
}

nb::object Caller::result(const Tensor& tensor) {
  if (!tensor) return nb::none();
  if (!origin_.torch_device) return array_result(tensor);
  return torch_result(origin_.copies ? download_packed(tensor) : tensor);
}

nb::tuple Caller::results(const Tensors& tensors) {
  nb::list objects;
  for (const Tensor& tensor : tensors) objects.append(result(tensor));
  return nb::tuple(objects);
}

nb::object Caller::torch_result(const Tensor& tensor) {
  if (std::get_deleter<DecRef>(tensor.owner()) == nullptr) {
    const Tensor lent(tensor.spec(), tensor.device());
    copy(tensor, lent);
    return torch_result(lent);
  }
  const auto elements_from = [&](const std::byte* start) {
    return tensor.count() == 0 ? 0 : (tensor.data<std::byte>() - start) / static_cast<int64_t>(size_of(tensor.dtype()));
  };
  // A result that aliases a PyTorch tensor must share its version counter too.
  for (const Known& known : known_) {
    const Tensor& other = known.tensor;
    if (other.owner() != tensor.owner() || other.dtype() != tensor.dtype()) continue;
    if (other.data() == tensor.data() && other.shape() == tensor.shape() && other.strides() == tensor.strides()) {
      return known.object;
    }
    if (!known.has_same_type) continue;
    const int64_t offset =
        nb::cast<int64_t>(known.object.attr("storage_offset")()) + elements_from(other.data<std::byte>());
    return known.object.attr("detach")().attr("as_strided")(tuple_of(tensor.shape()), tuple_of(tensor.strides()),
                                                            offset);
  }
  // The result is not a view of the buffer, since PyTorch forbids writing to a view that an autograd.Function returns.
  const nb::object storage = nb::handle(static_cast<const PyObject*>(tensor.owner().get())).attr("untyped_storage")();
  nb::object made = Torch::loaded()->make_empty(0, tensor.dtype(), origin_.torch_device);
  made.attr("set_")(storage, elements_from(address_of(storage)), tuple_of(tensor.shape()), tuple_of(tensor.strides()));
  known_.push_back({tensor, made, true});
  return made;
}

nb::object Caller::array_result(const Tensor& tensor) const {
  const bool widens = origin_.is_host && tensor.dtype() == DType::bf16;
  const Tensor plain = widens ? cast(tensor, DType::f32) : tensor;
  auto kept = std::make_unique<Tensor>(origin_.copies ? download_packed(plain) : plain);
  const Tensor& array = *kept;
  const nb::capsule owner(kept.release(), [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> shape(array.shape().begin(), array.shape().end());
  const nb::dlpack::dtype dtype = element_types[place_of_type(array.dtype())].for_dlpack();
  if (origin_.is_host) {
    return nb::ndarray<nb::numpy>(array.data(), shape.size(), shape.data(), owner, array.strides().begin(), dtype)
        .cast();
  }
  device().stream().synchronize();  // The consumer's stream is unknown.
  return nb::ndarray<nb::array_api>(array.data(), shape.size(), shape.data(), owner, array.strides().begin(), dtype,
                                    origin_.dlpack_device, device_index(device().name()).value_or(0))
      .cast();
}

}  // namespace upslope::python

// Copies and fills of raw bytes.

#include <cstring>

#include "cann_emulator/runtime/memory.h"
#include "cann_emulator/runtime/stream.h"

namespace cann_emulator {
namespace {

struct Copy {
  void* to;
  const void* from;
  size_t size;
  MemoryRef target;  // It has no allocation if the memory is unpinned host memory.
  MemoryRef source;

  void operator()() const {
    void* output = target.allocation ? target.bytes() : to;
    const void* input = source.allocation ? source.bytes() : from;
    if (!output) return;
    if (input) {
      std::memcpy(output, input, size);
    } else {
      std::memset(output, 0, size);  // Device memory in a dry run.
    }
  }
};

MemoryRef locate_end(const void* address, size_t size, bool on_device, std::string_view name) {
  require(address != nullptr, code::bad_parameter, name, " is null");
  if (on_device) return locate_on_device(address, size, code::bad_parameter, name);
  MemoryRef place = locate(address);
  if (!place.allocation) return place;
  require(place.allocation->device == host, code::bad_parameter, name, " is device memory, but the kind says host");
  require(size <= place.allocation->size - place.offset, code::bad_parameter, name, " overruns its pinned allocation");
  return place;
}

void require_room(size_t size, size_t room) {
  require(size <= room, code::bad_parameter, "count is ", size, ", but the destination's limit is ", room);
}

Copy plan(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind) {
  require_room(size, room);
  require(kind >= ACL_MEMCPY_HOST_TO_HOST && kind <= ACL_MEMCPY_DEVICE_TO_DEVICE, code::bad_parameter, "unknown kind");
  const bool within_device = kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  const auto a = reinterpret_cast<uintptr_t>(to);
  const auto b = reinterpret_cast<uintptr_t>(from);
  Copy copy{to, from, size, locate_end(to, size, within_device || kind == ACL_MEMCPY_HOST_TO_DEVICE, "dst"),
            locate_end(from, size, within_device || kind == ACL_MEMCPY_DEVICE_TO_HOST, "src")};
  require(a + size <= b || b + size <= a, code::bad_parameter, "dst and src overlap");
  return copy;
}

}  // namespace
}  // namespace cann_emulator

using namespace cann_emulator;

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind) {
  return guarded("aclrtMemcpy", [&] {
    current_device();
    require_no_strict_capture(code::unsafe_in_capture);
    ++state().counts.synchronous_copies;
    if (size > 0) plan(to, room, from, size, kind)();
  });
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  return guarded("aclrtMemcpyAsync", [&] {
    const auto target = find_stream(stream);
    require(kind != ACL_MEMCPY_HOST_TO_HOST, code::unsupported, "there is no asynchronous copy from host to host");
    if (size == 0) return;
    const Copy copy = plan(to, room, from, size, kind);
    if (kind == ACL_MEMCPY_HOST_TO_DEVICE) state().counts.uploaded_bytes += static_cast<int64_t>(size);
    const bool synchronous = !copy.target.allocation || !copy.source.allocation;
    if (synchronous) {
      if (target->capture)
        target->capture->invalidate(code::bad_parameter, "a copy with unpinned host memory cannot be captured");
      require_no_strict_capture(code::blocking_in_capture);
      ++state().counts.synchronous_copies;
    }
    target->submit({"aclrtMemcpyAsync", copy});
    if (!synchronous) return;
    target->run_all();
    report_fault(target->device);
  });
}

aclError aclrtMemsetAsync(void* to, size_t room, int32_t value, size_t size, aclrtStream stream) {
  return guarded("aclrtMemsetAsync", [&] {
    const auto target = find_stream(stream);
    require_room(size, room);
    if (size == 0) return;
    const MemoryRef place = locate_on_device(to, size, code::bad_parameter, "devPtr");
    const auto fill = [=] {
      if (std::byte* bytes = place.bytes()) std::memset(bytes, value, size);
    };
    target->submit({"aclrtMemsetAsync", fill});
  });
}

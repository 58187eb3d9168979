#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "cann_emulator/api.h"
#include "cann_emulator/runtime/refusal.h"

namespace cann_emulator {

struct Allocation;
struct Stream;

/// Whether the chip is of the 950's generation.
bool is_950();
const char* release_name();
/// Whether these are the libraries of CANN 8.1, and not of a later one.
bool is_release_8();
/// Whether two devices have a direct HCCS link.
bool share_a_mesh(int device, int other);

/// The CANN_EMULATOR_* environment variables, as they were at aclInit.
struct Settings {
  std::string soc;
  size_t memory = 0;
  int mesh_size = 0;
  bool dry_run = false;
  bool no_kernels = false;
  bool exact_convolution = false;
  std::string faulting_operator;
  std::string wrong_operator;
  std::string declining_operators;  // Each name has a comma on both sides.
};

/// One kernel that a card would launch, and the bytes that it would read and write.
struct Kernel {
  std::string_view name;  // Points to a string literal.
  int64_t bytes;
};

struct KernelTotal {
  int64_t launches = 0;
  int64_t bytes = 0;
};

struct Counts {
  int64_t mallocs = 0;
  int64_t synchronous_copies = 0;
  int64_t waits = 0;
  int64_t launches = 0;
  int64_t uploaded_bytes = 0;
  int64_t captures = 0;
  std::map<std::string_view, KernelTotal> kernels;
  int64_t clock = 0;  // In nanoseconds, for events. Each byte moved adds 1, and each task adds 1000.
};

struct Device {
  int users = 0;
  size_t bytes_in_use = 0;
  std::vector<std::shared_ptr<Stream>> streams;  // The first is the default stream.
  std::optional<Refusal> fault;                  // The next wait reports it.
  bool overflows_to_infinity = !is_release_8();  // For streams that are made from now on.
  bool is_aborted = false;                       // Calls of HCCL fail from then on.
};

struct Handle {
  std::string_view kind;
  bool is_descriptor;
  std::shared_ptr<void> object;
};

struct State {
  bool initialised = false;
  Settings settings;
  Counts counts;
  std::vector<Device> devices;
  std::map<const void*, Handle> handles;
  std::map<uintptr_t, std::shared_ptr<Allocation>> allocations;  // By first address.
};

/// The emulator's state. Use it only inside guarded(), which holds the global lock.
State& state();

/// Runs the body of a C function, and turns a refusal into its status and message.
int guarded(std::string_view function, const std::function<void()>& body);

/// Lets other threads in while a call sleeps. `sleep` must not throw.
void unlocked(const std::function<void()>& sleep);

/// The calling thread's device. Refuses a thread that has none.
int current_device();

/// A handle is a serial number, not an address, so that a stale one never comes to mean a newer object.
void* add_handle(Handle handle);

template <class T>
void* create(std::shared_ptr<T> object) {
  return add_handle({T::kind, T::invalid == code::bad_argument, std::move(object)});
}

template <class T>
std::shared_ptr<T> find(const void* handle, std::string_view name = "the argument") {
  const auto found = state().handles.find(handle);
  require(found != state().handles.end() && found->second.kind == T::kind, T::invalid, name, " is not a live ", T::kind,
          ": it was destroyed, used up or never created");
  return std::static_pointer_cast<T>(found->second.object);
}

template <class T>
std::shared_ptr<T> destroy(const void* handle) {
  auto object = find<T>(handle);
  state().handles.erase(handle);
  return object;
}

}  // namespace cann_emulator

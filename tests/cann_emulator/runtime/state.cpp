// Start-up, devices and error messages.

#include "cann_emulator/runtime/state.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "cann_emulator/control.h"
#include "cann_emulator/runtime/memory.h"
#include "cann_emulator/runtime/stream.h"

namespace cann_emulator {
namespace {

// Nothing here has a destructor to run at exit, because callers may still come from their own static destructors.
std::mutex lock;
thread_local int thread_device = -1;
thread_local std::array<char, 1024> recent_error{};
thread_local bool error_is_unread = false;

void remember(std::string_view function, const char* message) {
  const std::string line = std::string(function) + ": " + message;
  recent_error[line.copy(recent_error.data(), recent_error.size() - 1)] = '\0';
  error_is_unread = true;
}

std::string control(const std::string& name, const char* otherwise = "") {
  const char* value = std::getenv(("CANN_EMULATOR_" + name).c_str());
  return value ? value : otherwise;
}

void require_initialised() { require(state().initialised, code::not_initialised, "aclInit has not succeeded"); }

Device& device_at(int32_t index) {
  require_initialised();
  auto& devices = state().devices;
  require(index >= 0 && index < std::ssize(devices), code::bad_device, "no device ", index, " among ", devices.size());
  return devices[index];
}

int64_t live_descriptors() {
  return std::ranges::count_if(state().handles, [](const auto& entry) { return entry.second.is_descriptor; });
}

// Work that nobody waited for is dropped. Tasks can refer to their own stream, so the queues are emptied by hand.
void shut_down(int32_t index) {
  for (const auto& stream : state().devices[index].streams) stream->queue.clear();
  free_all(index);
  state().devices[index] = {};
}

void require_no_streams(const Device& device) {
  require(device.streams.size() == 1, code::bad_parameter, "destroy the device's streams first");
}

// On a card, such a process may crash as it exits.
[[gnu::destructor]] void complain_unless_finalised() {
  if (state().initialised) std::fputs("cann_emulator: the process exits without aclFinalize\n", stderr);
}

}  // namespace

State& state() {
  static auto* const instance = new State;
  return *instance;
}

int guarded(std::string_view function, const std::function<void()>& body) {
  const std::scoped_lock hold(lock);
  try {
    body();
    return 0;
  } catch (const Refusal& refusal) {
    remember(function, refusal.what());
    return refusal.status;
  } catch (const std::exception& error) {
    remember(function, error.what());
    return code::internal;
  }
}

void unlocked(const std::function<void()>& sleep) {
  lock.unlock();
  sleep();
  lock.lock();
}

int current_device() {
  const auto& devices = state().devices;
  require(thread_device >= 0 && thread_device < std::ssize(devices) && devices[thread_device].users > 0,
          code::no_context, "this thread has no device: call aclrtSetDevice on it");
  return thread_device;
}

bool is_950() { return state().settings.soc.starts_with("Ascend950"); }

bool share_a_mesh(int device, int other) {
  return device / state().settings.mesh_size == other / state().settings.mesh_size;
}

void* add_handle(Handle handle) {
  static uintptr_t serial = 0;
  auto* token = reinterpret_cast<void*>(++serial * 16);  // NOLINT(performance-no-int-to-ptr): never dereferenced
  state().handles.emplace(token, std::move(handle));
  return token;
}

}  // namespace cann_emulator

using namespace cann_emulator;

aclError aclInit(const char* /*config*/) {
  return guarded("aclInit", [] {
    require(!state().initialised, code::initialised_twice, "already initialised");
    require(control("NO_DRIVER") != "1", code::driver, "the driver library libascend_hal.so cannot be loaded");
    state().settings = {.soc = control("SOC", "Ascend910B3"),
                        .memory = std::stoul(control("MEMORY_MB", "65536")) << 20U,
                        .mesh_size = std::max(std::stoi(control("MESH_SIZE", "8")), 1),
                        .dry_run = control("DRY_RUN") == "1",
                        .no_kernels = control("NO_KERNELS") == "1",
                        .exact_convolution = control("EXACT_CONVOLUTION") == "1",
                        .faulting_operator = control("FAULT"),
                        .wrong_operator = control("WRONG"),
                        .declining_operators = "," + control("DECLINE") + ","};
    state().devices.resize(std::stoul(control("DEVICES", "16")));
    state().initialised = true;
  });
}

aclError aclFinalize() {
  return guarded("aclFinalize", [] {
    require_initialised();
    const int64_t leaked = live_descriptors();
    for (int32_t index = 0; index < std::ssize(state().devices); ++index) shut_down(index);
    free_all(host);
    state() = {};
    thread_device = -1;
    require(leaked == 0, code::internal, leaked, " leaked descriptors (tensors, scalars, arrays or unused executors)");
  });
}

// The structure is 512 bytes of text, and begins with the whole version.
aclError aclsysGetCANNVersion(aclCANNPackageName package, aclCANNPackageVersion* version) {
  return guarded("aclsysGetCANNVersion", [&] {
    require(package == ACL_PKG_NAME_CANN && version != nullptr, code::bad_parameter, "only CANN's own is emulated");
    const std::string_view words = release_name();
    words.copy(static_cast<char*>(std::memset(version, 0, 512)), words.size());
  });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return guarded("aclrtGetDeviceCount", [&] {
    require_initialised();
    result(count) = static_cast<uint32_t>(state().devices.size());
  });
}

aclError aclrtSetDevice(int32_t device) {
  return guarded("aclrtSetDevice", [&] {
    if (device_at(device).users++ == 0) add_stream(device);
    thread_device = device;
  });
}

aclError aclrtResetDevice(int32_t device) {
  return guarded("aclrtResetDevice", [&] {
    Device& target = device_at(device);
    require(target.users > 0, code::no_context, "device ", device, " was reset more often than it was set");
    if (target.users == 1) require_no_streams(target);
    if (--target.users == 0) shut_down(device);
  });
}

aclError aclrtResetDeviceForce(int32_t device) {
  return guarded("aclrtResetDeviceForce", [&] {
    require(device_at(device).users > 0, code::no_context, "device ", device, " is not set");
    require_no_streams(device_at(device));
    shut_down(device);
  });
}

// A device's default context is the only one that is emulated.
aclError aclrtGetCurrentContext(aclrtContext* context) {
  return guarded("aclrtGetCurrentContext", [&] { result(context) = &state().devices[current_device()]; });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return guarded("aclrtSetCurrentContext", [&] {
    auto& devices = state().devices;
    const auto found = std::ranges::find_if(devices, [&](const Device& device) { return &device == context; });
    require(found != devices.end() && found->users > 0, code::no_context, "the context is not a live one");
    thread_device = static_cast<int>(found - devices.begin());
  });
}

aclError aclrtDeviceTaskAbort(int32_t device, uint32_t /*milliseconds*/) {
  return guarded("aclrtDeviceTaskAbort", [&] { device_at(device).is_aborted = true; });
}

aclError aclrtGetDevice(int32_t* device) {
  return guarded("aclrtGetDevice", [&] { result(device) = current_device(); });
}

aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode) {
  return guarded("aclrtSetDeviceSatMode", [&] {
    Device& device = state().devices[current_device()];
    require(mode == ACL_RT_OVERFLOW_MODE_INFNAN, code::unsupported, "only the Inf/NaN mode is emulated");
    device.overflows_to_infinity = true;
  });
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  guarded("aclrtGetSocName", [&] {
    require_initialised();
    name = state().settings.soc.c_str();
  });
  return name;
}

const char* aclGetRecentErrMsg() {
  const char* message = error_is_unread ? recent_error.data() : nullptr;
  error_is_unread = false;
  return message;
}

int64_t cann_emulator_count(const char* what) {
  int64_t count = -1;
  guarded("cann_emulator_count", [&] {
    const std::string_view name = what ? what : "";
    if (name == "mallocs") count = state().counts.mallocs;
    if (name == "synchronous_copies") count = state().counts.synchronous_copies;
    if (name == "waits") count = state().counts.waits;
    if (name == "launches") count = state().counts.launches;
    if (name == "uploaded_bytes") count = state().counts.uploaded_bytes;
    if (name == "captures") count = state().counts.captures;
    if (name == "live_descriptors") count = live_descriptors();
  });
  return count;
}

const char* cann_emulator_kernel(int64_t index, int64_t* launches, int64_t* bytes) {
  const char* name = nullptr;
  guarded("cann_emulator_kernel", [&] {
    const auto& kernels = state().counts.kernels;
    if (index < 0 || index >= std::ssize(kernels)) return;
    const auto& [key, total] = *std::next(kernels.begin(), index);
    result(launches) = total.launches;
    result(bytes) = total.bytes;
    name = key.data();  // NOLINT(bugprone-suspicious-stringview-data-usage): the end of a literal
  });
  return name;
}

// Streams, and the graphs captured from them.

#include "cann_emulator/runtime/stream.h"

#include <algorithm>

namespace cann_emulator {
namespace {

constexpr size_t most_streams = 1984;

void run(const Task& task, int device) {
  try {
    task.work();
  } catch (const Refusal& refusal) {
    auto& fault = state().devices[device].fault;
    if (!fault) fault.emplace(refusal.status, "AI core fault in " + text(task.name) + ": " + refusal.what());
  }
}

void require_not_capturing(const Stream& stream) {
  require(!stream.capture, code::stream_captured, "the stream is being captured");
}

}  // namespace

void Stream::submit(Task task) {
  static int64_t submissions = 0;
  last_submission = ++submissions;
  if (capture) {
    capture->tasks.push_back(std::move(task));
  } else {
    queue.push_back(std::move(task));
  }
}

void Stream::run_next() {
  const Task task = std::move(queue.front());
  queue.pop_front();
  run(task, device);
}

void Stream::run_all() {
  while (!queue.empty()) run_next();
}

std::shared_ptr<Stream> add_stream(int device) {
  auto& streams = state().devices[device].streams;
  require(streams.size() < most_streams, code::bad_parameter, "a device has at most ", most_streams, " streams");
  streams.push_back(std::make_shared<Stream>());
  streams.back()->device = device;
  return streams.back();
}

std::shared_ptr<Stream> find_stream(aclrtStream handle) {
  const int device = current_device();
  auto stream = handle ? find<Stream>(handle) : state().devices[device].streams.front();
  require(stream->device == device, code::foreign_stream, "the stream belongs to device ", stream->device,
          ", but the thread's device is ", device);
  return stream;
}

void report_fault(int device) {
  std::optional<Refusal> fault;
  fault.swap(state().devices[device].fault);
  if (fault) refuse(fault->status, fault->what());
}

void require_no_strict_capture() {
  for (const Device& device : state().devices) {
    for (const auto& stream : device.streams) {
      const Graph* graph = stream->capture.get();
      if (!graph || graph->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED) continue;
      require(graph->mode == ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL && graph->thread != std::this_thread::get_id(),
              code::unsafe_in_capture, "a synchronous copy is not allowed during a capture");
    }
  }
}

}  // namespace cann_emulator

using namespace cann_emulator;

aclError aclrtCreateStream(aclrtStream* stream) {
  return guarded("aclrtCreateStream", [&] {
    aclrtStream& slot = result(stream);
    slot = create(add_stream(current_device()));
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return guarded("aclrtDestroyStream", [&] {
    require_not_capturing(*find_stream(stream));
    const auto target = destroy<Stream>(stream);
    target->run_all();
    std::erase(state().devices[target->device].streams, target);
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return guarded("aclrtSynchronizeStream", [&] {
    const auto target = find_stream(stream);
    require_not_capturing(*target);
    ++state().counts.waits;
    target->run_all();
    report_fault(target->device);
  });
}

aclError aclrtSynchronizeDevice() {
  return guarded("aclrtSynchronizeDevice", [] {
    auto streams = state().devices[current_device()].streams;
    for (const auto& stream : streams) require_not_capturing(*stream);
    ++state().counts.waits;
    // The stream fed last goes first: the order least likely to hide a missing event wait.
    while (!streams.empty()) {
      const auto latest = std::ranges::max_element(streams, {}, &Stream::last_submission);
      (*latest)->run_all();
      streams.erase(latest);
    }
    report_fault(current_device());
  });
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode) {
  return guarded("aclmdlRICaptureBegin", [&] {
    const auto target = find_stream(stream);
    require(stream != nullptr, code::bad_parameter, "the default stream cannot be captured");
    require(mode >= ACL_MODEL_RI_CAPTURE_MODE_GLOBAL && mode <= ACL_MODEL_RI_CAPTURE_MODE_RELAXED, code::bad_parameter,
            "unknown mode");
    require_not_capturing(*target);
    target->capture =
        std::make_shared<Graph>(Graph{target.get(), target->device, mode, std::this_thread::get_id(), {}});
  });
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
  return guarded("aclmdlRICaptureEnd", [&] {
    const auto target = find_stream(stream);
    const auto captured = target->capture;
    if (!captured || captured->origin != target.get())
      refuse(code::stream_not_captured, "no capture began on this stream");
    aclmdlRI& slot = result(graph);
    for (const auto& member : state().devices[target->device].streams)
      if (member->capture == captured) member->capture.reset();
    captured->origin = nullptr;
    slot = create(captured);
  });
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  return guarded("aclmdlRIExecuteAsync", [&] {
    const auto target = find_stream(stream);
    require_not_capturing(*target);
    require(find<Graph>(graph)->device == target->device, code::foreign_stream, "the graph belongs to another device");
    const auto replay = [graph] {
      require(state().handles.contains(graph), code::core_fault, "the graph was destroyed before it ran");
      const auto captured = find<Graph>(graph);
      for (const Task& task : captured->tasks) run(task, captured->device);
    };
    target->submit({"aclmdlRIExecuteAsync", replay});
  });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  return guarded("aclmdlRIDestroy", [&] {
    current_device();
    destroy<Graph>(graph);
  });
}

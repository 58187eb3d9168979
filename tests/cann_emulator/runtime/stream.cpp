// Streams, and the graphs captured from them.

#include "cann_emulator/runtime/stream.h"

#include <algorithm>

namespace cann_emulator {
namespace {

constexpr size_t most_streams = 1984;

void run(const Task& task, int device) {
  state().counts.clock += 1000;
  try {
    task.work();
  } catch (const Refusal& refusal) {
    auto& fault = state().devices[device].fault;
    const char* where = task.name.starts_with("Hccl") ? "" : "AI core fault in ";
    if (!fault) fault.emplace(refusal.status, where + text(task.name) + ": " + refusal.what());
  }
}

void require_not_capturing(const Stream& stream) {
  if (stream.capture) stream.capture->invalidate(code::stream_captured, "the stream is being captured");
}

std::vector<Graph*> open_captures() {
  std::vector<Graph*> graphs;
  for (const Device& device : state().devices)
    for (const auto& stream : device.streams)
      if (stream->capture) graphs.push_back(stream->capture.get());
  return graphs;
}

/// Ends the capture on every stream. Returns false if the origin stream has not waited for all the others' work.
bool close_capture(Stream& origin) {
  const auto graph = origin.capture;
  Predecessors joined = std::move(origin.follows);
  bool whole = true;
  for (const auto& member : state().devices[origin.device].streams) {
    if (member->capture != graph) continue;
    whole = whole && (member.get() == &origin || joined[member.get()] == member->last_submission);
    member->capture.reset();
    member->follows.clear();
  }
  graph->origin = nullptr;
  return whole;
}

}  // namespace

void Graph::invalidate(int status, const std::string& message) {
  if (invalidated_by.empty()) invalidated_by = message;
  refuse(status, message);
}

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
  for (Graph* graph : open_captures())
    if (!handle && graph->device == device)
      graph->invalidate(code::default_in_capture, "the default stream cannot be used during a capture");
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

void require_no_strict_capture(int status) {
  for (Graph* graph : open_captures()) {
    if (graph->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED) continue;
    if (graph->mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL || graph->thread == std::this_thread::get_id())
      graph->invalidate(status, "a synchronous copy is not allowed during a capture");
  }
}

void require_free_to_wait(int status) {
  for (Graph* graph : open_captures())
    if (graph->thread == std::this_thread::get_id() && graph->device == current_device())
      graph->invalidate(status, "a wait or a query is not allowed during a capture");
}

}  // namespace cann_emulator

using namespace cann_emulator;

aclError aclrtCreateStream(aclrtStream* stream) {
  return guarded("aclrtCreateStream", [&] {
    aclrtStream& slot = result(stream);
    const auto made = add_stream(current_device());
    made->saturates = !state().devices[made->device].overflows_to_infinity;
    slot = create(made);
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
    require_free_to_wait(code::stream_captured);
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
    // The most recently used stream runs first, since that order is the least likely to hide a missing event wait.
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
    ++state().counts.captures;
    target->capture = std::make_shared<Graph>(Graph{target.get(), target->device, mode, std::this_thread::get_id()});
  });
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
  return guarded("aclmdlRICaptureEnd", [&] {
    const auto target = find_stream(stream);
    const auto captured = target->capture;
    if (!captured) refuse(code::stream_not_captured, "the stream is not being captured");
    require(captured->origin == target.get(), code::not_origin, "the capture began on another stream");
    aclmdlRI& slot = result(graph);
    const bool whole = close_capture(*target);
    require(captured->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED || captured->thread == std::this_thread::get_id(),
            code::wrong_thread, "only a relaxed capture may end on another thread than it began on");
    require(captured->invalidated_by.empty(), code::capture_invalidated,
            "a call failed during the capture: ", captured->invalidated_by);
    require(whole, code::stream_unjoined, "a stream joined the capture, and the first has not waited for its end");
    slot = create(captured);
  });
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  return guarded("aclmdlRIExecuteAsync", [&] {
    const auto target = find_stream(stream);
    require_not_capturing(*target);
    const auto captured = find<Graph>(graph);
    require(captured->device == target->device, code::foreign_stream, "the graph belongs to another device");
    ++captured->queued_replays;
    const auto replay = [captured] {
      --captured->queued_replays;
      for (const Task& task : captured->tasks) run(task, captured->device);
    };
    target->submit({"aclmdlRIExecuteAsync", replay});
  });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  return guarded("aclmdlRIDestroy", [&] {
    current_device();
    require(find<Graph>(graph)->queued_replays == 0, code::graph_running,
            "a replay is still queued: wait for it first");
    destroy<Graph>(graph);
  });
}

#include "upslope/core/dispatch.h"

#include <algorithm>
#include <vector>

#include "upslope/core/copy.h"
#include "upslope/core/deferral.h"
#include "upslope/core/device.h"
#include "upslope/core/environment.h"
#include "upslope/core/interrupt.h"

namespace upslope {
namespace {

thread_local std::vector<Observer*> observers;

Device& device_of(const Call& call) {
  Device* device = nullptr;
  for (const auto tensors : {call.inputs, std::span<const Tensor>(call.outputs)}) {
    for (const Tensor& tensor : tensors) {
      if (!tensor) continue;
      if (device == nullptr) device = &tensor.device();
      require(device == &tensor.device(), "{}: its tensors are on both {} and {}", call.name, device->name(),
              tensor.device().name());
    }
  }
  if (device == nullptr) throw ArgumentError("{}: every tensor is absent", call.name);
  return *device;
}

bool must_compose(const Call& call) {
  static const std::string switched_off = fmt::format(",{},", environment("UPSLOPE_COMPOSE"));
  const auto lists = [](std::string_view name) {
    return switched_off.find(fmt::format(",{},", name)) != std::string::npos;
  };
  if (switched_off != ",," && (lists("all") || lists(call.name))) return true;
  return std::ranges::any_of(observers, [&](const Observer* observer) { return observer->wants_composed(call); });
}

bool run_kernel(const Call& call, std::span<const std::optional<Spec>> specs, Device& device) {
  bool empty = true;
  for (size_t i = 0; i < specs.size(); ++i) {
    const std::optional<Spec>& spec = specs[i];
    if (!spec) continue;
    if (!call.outputs[i]) call.outputs[i] = Tensor(*spec, device);
    empty = empty && spec->shape.count() == 0;
  }
  if (empty) return true;
  if (Deferral* deferral = Deferral::current()) {
    deferral->hold(call);
    return true;
  }
  if (!device.run(call)) return false;
  static const bool waits = switched_on("UPSLOPE_SYNCHRONIZE");
  try {
    if (waits) device.stream().synchronize();
  } catch (const Error& error) {
    throw Error("{}: {}", call.name, error.what());
  }
  return true;
}

}  // namespace

Observer::Observer() { observers.push_back(this); }

Observer::~Observer() { std::erase(observers, this); }

bool Observer::any() { return !observers.empty(); }

void detail::execute(const Call& call, std::span<const std::optional<Spec>> specs) {
  const auto compose = call.rules.compose;
  throw_if_interrupted();
  Device& device = device_of(call);
  const std::vector<Tensor> places(call.outputs.begin(), call.outputs.end());
  for (size_t i = 0; i < places.size(); ++i) {
    const std::optional<Spec>& wanted = specs[i];
    if (!places[i] || !wanted) continue;
    require(places[i].shape() == wanted->shape && places[i].dtype() == wanted->dtype,
            "{}: the result is {} {}, but its place is {} {}", call.name, wanted->dtype, wanted->shape,
            places[i].dtype(), places[i].shape());
  }

  for (Observer* observer : observers) observer->begin(call, device);
  const bool composed = (compose != nullptr && must_compose(call)) || !run_kernel(call, specs, device);
  if (composed) {
    require<Error>(compose != nullptr, "{}: {} has no kernel for these arguments", call.name, device.name());
    std::ranges::fill(call.outputs, Tensor());
    compose(call);
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i]) copy(std::exchange(call.outputs[i], places[i]), places[i]);
    }
  }
  for (Observer* observer : observers) observer->end(call, device, composed);
}

void detail::execute_unobserved(const Call& call, std::span<const std::optional<Spec>> specs) {
  struct Hidden {
    std::vector<Observer*> all = std::exchange(observers, {});
    ~Hidden() { observers = std::move(all); }
  } const hidden;
  execute(call, specs);
}

}  // namespace upslope

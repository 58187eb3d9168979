#include "upslope/core/deferral.h"

#include <algorithm>
#include <set>

#include "upslope/core/copy.h"
#include "upslope/core/device.h"
#include "upslope/core/dispatch.h"
#include "upslope/core/environment.h"

namespace upslope {
namespace {

thread_local Deferral* open_deferral = nullptr;

bool any_shares_storage(std::span<const Tensor> tensors, const Tensor& x) {
  return std::ranges::any_of(tensors, [&](const Tensor& other) { return other.shares_storage(x); });
}

/// Whether an op is a layer's product with its tokens. The products that merge a LoRA into a packed weight are not, so
/// that layers pair up alike, and give the same bits, whether or not their weights were unpacked at load.
bool is_layer(const auto& call) {
  return call.flops > 0 && call.name != op::Matmul::name && call.inputs[0].rank() == 3;
}

}  // namespace

Deferral::Deferral() {
  require<Error>(open_deferral == nullptr, "one deferral cannot lie inside another");
  open_deferral = this;
}

Deferral::~Deferral() { open_deferral = nullptr; }

Deferral* Deferral::current() { return open_deferral; }

Tensor Deferral::unknown(const Spec& spec, Device& device) {
  Tensor x(spec, device, nullptr, nullptr);
  x.forget_values();
  return x;
}

void Deferral::place(const Tensor& x, const Tensor& memory) {
  // Work other than an op, such as a transfer, may already have written x, so its values are copied over.
  const Tensor earlier = x.move_to(memory);
  if (!earlier) return;
  std::deque<Held> later = std::exchange(held_, {});
  copy(earlier, x.strided(earlier.shape(), {1}, 0));
  std::ranges::move(later, std::back_inserter(held_));
}

void Deferral::supply(const Tensor& x, const Tensor& memory) {
  x.move_to(memory);
  supplied_.push_back(x);
}

void Deferral::hold(const Call& call) {
  held_.push_back({call.name,
                   call.rules.copy_attributes(call.attributes),
                   {call.inputs.begin(), call.inputs.end()},
                   {call.outputs.begin(), call.outputs.end()},
                   call.flops,
                   call.rules});
}

void Deferral::settle(const Tensor& x) {
  const auto uses_it = [&](const Held& op) {
    return any_shares_storage(op.inputs, x) || any_shares_storage(op.outputs, x);
  };
  open_deferral = nullptr;
  if (std::ranges::any_of(held_, uses_it)) run_all();
  x.allocate();
  open_deferral = this;
}

void Deferral::run_for(std::span<const Tensor> wanted) {
  open_deferral = nullptr;
  std::set<std::weak_ptr<const void>, std::owner_less<>> needed;
  std::set<std::weak_ptr<const void>, std::owner_less<>> written_later;
  const auto need = [&](std::span<const Tensor> tensors) {
    for (const Tensor& x : tensors) {
      const bool is_supplied = any_shares_storage(supplied_, x);
      require<Error>(!is_supplied || !written_later.contains(x.identity()), "a kept tensor {} was overwritten",
                     x.shape());
      if (x && !is_supplied) needed.insert(x.identity());
    }
  };
  need(wanted);
  std::deque<Held> kept;
  for (; !held_.empty(); held_.pop_back()) {
    Held& op = held_.back();
    for (const Tensor& y : op.outputs) written_later.insert(y.identity());
    if (std::ranges::none_of(op.outputs, [&](const Tensor& y) { return needed.contains(y.identity()); })) continue;
    need(op.inputs);
    for (Tensor& y : op.outputs) {
      if (any_shares_storage(supplied_, y)) y = Tensor(y.spec(), y.device());  // Its owner may be reading it.
    }
    kept.push_front(std::move(op));
  }
  held_ = std::move(kept);
  run_all();
  for (const Tensor& x : wanted) {
    if (x) x.allocate();
  }
}

void Deferral::side_by_side(Device& device, const std::function<void()>& first, const std::function<void()>& second) {
  static const bool is_debugging = !environment("UPSLOPE_COMPOSE").empty() || switched_on("UPSLOPE_SYNCHRONIZE");
  if (!device.traits().fuses_linears || is_debugging || Observer::any() || current() != nullptr) {
    first();
    second();
    return;
  }
  const auto ops_of = [](const std::function<void()>& chain) {
    Deferral deferral;
    chain();
    return std::move(deferral.held_);
  };
  std::array chains{ops_of(first), ops_of(second)};
  auto& [one, other] = chains;
  while (!one.empty() || !other.empty()) {
    for (std::deque<Held>& chain : chains) {
      for (; !chain.empty() && !is_layer(chain.front()); chain.pop_front()) chain.front().run();
    }
    const bool ran = !one.empty() && !other.empty() && device.run_together(one.front().call(), other.front().call());
    for (std::deque<Held>& chain : chains) {
      if (chain.empty()) continue;
      if (!ran) chain.front().run();
      chain.pop_front();
    }
  }
}

Call Deferral::Held::call() {
  for (const Tensor& y : outputs) {
    if (y) y.allocate();
  }
  return {name, attributes.get(), inputs, outputs, flops, rules};
}

void Deferral::Held::run() {
  std::vector<std::optional<Spec>> specs;
  specs.reserve(outputs.size());
  for (const Tensor& y : outputs) specs.push_back(y ? std::optional(y.spec()) : std::nullopt);
  detail::execute_unobserved(call(), specs);
}

void Deferral::run_all() {
  for (; !held_.empty(); held_.pop_front()) held_.front().run();
}

}  // namespace upslope

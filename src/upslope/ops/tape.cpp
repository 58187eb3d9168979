#include "upslope/ops/tape.h"

#include <algorithm>

#include "upslope/core/copy.h"
#include "upslope/ops/gradient.h"
#include "upslope/ops/layer_scope.h"

namespace upslope {
namespace {

thread_local Tape::Recording* innermost_recording = nullptr;

Tensor without_memory(const Tensor& x) {
  return x ? Tensor(x.spec(), x.device(), nullptr, nullptr).strided(x.shape(), x.strides(), x.offset()) : x;
}

/// Returns an alias of x's memory that no tape tracks, like PyTorch's detach().
Tensor detached_alias(const Tensor& x) {
  const Tensor whole = x.strided({x.extent()}, {1}, 0);
  return Tensor(whole.spec(), x.device(), whole.data(), std::make_shared<Tensor>(x))
      .strided(x.shape(), x.strides(), x.offset());
}

bool has_bit(uint32_t bits, size_t index) { return index < 32 && ((bits >> index) & 1U) != 0; }

}  // namespace

class Tape::EntryContext final : public BackwardContext {
 public:
  EntryContext(const Entry& entry, std::vector<Tensor> gradients)
      : entry_(&entry), gradients_(std::move(gradients)), places_(entry.inputs) {}

  Tensor input(size_t index) const override {
    if (!has_bit(entry_->saves, index) || !view(index)) return view(index);
    require(static_cast<bool>(entry_->saved[index]), "run_backward: the tape has already let go of what it saved");
    return entry_->saved[index];
  }
  Tensor output(size_t index) const override { return input(entry_->inputs + index); }
  Tensor gradient(size_t output) const override { return gradients_[output]; }
  bool wants(size_t input) const override { return entry_->tensors[input].gradient != nullptr; }

  void give(size_t input, const Tensor& gradient) override {
    if (!wants(input) || !gradient) return;
    const Tensor place = std::exchange(places_[input], {});
    if (!place) {
      seed(entry_->tensors[input], gradient);
    } else if (place.data() != gradient.data()) {
      copy(gradient, place);
    }
  }

  Tensor place(size_t input) override {
    return places_[input] = wants(input) ? of(input).place(view(input)) : Tensor();
  }
  Tensor take(size_t input) override { return wants(input) ? of(input).take(view(input)) : Tensor(); }
  Tensor sums(size_t input) const override { return wants(input) ? of(input).sums(view(input)) : Tensor(); }

 private:
  const Tensor& view(size_t index) const { return entry_->tensors[index].view; }
  Gradient& of(size_t index) const { return *entry_->tensors[index].gradient; }

  const Entry* entry_;
  std::vector<Tensor> gradients_;
  std::vector<Tensor> places_;
};

std::shared_ptr<Gradient> Tape::find(const Tensor& x) const {
  const auto found = x && is_floating(x.dtype()) ? gradients_.find(x.identity()) : gradients_.end();
  return found == gradients_.end() ? nullptr : found->second;
}

void Tape::watch(const Tensor& x, const Tensor& sums, std::function<void()> when_final) {
  if (sums || !find(x)) gradients_[x.identity()] = std::make_shared<Gradient>(x, sums);
  find(x)->note_use(x.strided({x.extent()}, {1}, 0));
  if (when_final) watched_.push_back({find(x), std::move(when_final)});
}

Tape::Mark Tape::mark(const Tensor& x) const { return {find(x), without_memory(x)}; }

void Tape::seed(const Mark& y, const Tensor& gradient) {
  require(gradient.shape() == y.view.shape() && is_floating(gradient.dtype()),
          "backward: the gradient is {} {}, but its tensor is {} {}", gradient.dtype(), gradient.shape(),
          y.view.dtype(), y.view.shape());
  if (y.gradient) y.gradient->add(y.view, gradient);
}

Tensor Tape::take_gradient(const Mark& x) {
  require(x.gradient != nullptr, "take_gradient: the tensor {} was not watched", x.view.shape());
  const Tensor gradient = x.gradient->laid_out_like(x.view);
  x.gradient->clear();
  return gradient ? gradient : zeros(x.view.spec(), x.view.device());
}

void Tape::note_reader(const Tensor& x) {
  const auto gradient = find(x);
  if (!gradient) return;
  gradient->first_reader = std::min(gradient->first_reader, entries_.size());
  gradient->note_use(x);
}

void Tape::add(std::span<const Tensor> inputs, std::span<const Tensor> outputs, uint32_t saved, bool always_runs,
               Backward backward) {
  if (const std::string& layer = LayerContext::current().layer; backward && !layer.empty()) {
    backward = [layer, unnamed = std::move(backward)](BackwardContext& ctx) {
      const BackwardScope scope(layer);
      unnamed(ctx);
    };
  }
  Entry entry{{}, inputs.size(), {}, saved, 0, 0, always_runs, std::move(backward)};
  const auto keep = [&](const Tensor& x) {
    entry.saved.push_back(has_bit(saved, entry.tensors.size()) ? x : Tensor());
    entry.tensors.push_back(mark(x));
  };
  for (const Tensor& x : inputs) {
    note_reader(x);
    keep(x);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& y = outputs[i];
    if (y && is_floating(y.dtype()) && !find(y)) {
      gradients_[y.identity()] = std::make_shared<Gradient>(y);
      entry.first_writes |= 1U << i;
    }
    if (const auto gradient = find(y); gradient && !gradient->note_use(y)) entry.overwrites |= 1U << i;
    keep(y);
  }
  entries_.push_back(std::move(entry));
}

void Tape::record(std::span<const Tensor> inputs, std::span<const Tensor> outputs, uint32_t saved, Backward backward) {
  add(inputs, outputs, saved, true, std::move(backward));
}

void Tape::run(Entry& entry) {
  std::vector<Tensor> gradients(entry.tensors.size() - entry.inputs);
  // Outputs are visited in reverse, since they may share a storage whose gradient the first one created.
  for (size_t i = gradients.size(); i-- > 0;) {
    const auto& [gradient, view] = entry.tensors[entry.inputs + i];
    if (!gradient) continue;
    if (view.count() > 0) gradients[i] = has_bit(entry.overwrites, i) ? gradient->cut(view) : gradient->of(view);
    if (has_bit(entry.first_writes, i)) gradient->clear();
    if (!gradients[i] && entry.always_runs) gradients[i] = zeros(view.spec(), view.device());
  }
  const bool has_come = std::ranges::any_of(gradients, [](const Tensor& x) { return static_cast<bool>(x); });
  if (entry.backward && (has_come || entry.always_runs)) {
    EntryContext ctx(entry, std::move(gradients));
    entry.backward(ctx);
  }
  std::ranges::fill(entry.saved, Tensor());
}

void Tape::run_backward() {
  const Pause pause;
  const BackwardScope scope("");
  std::multimap<size_t, const Watched*, std::greater<>> waiting;
  for (const Watched& watched : watched_) waiting.emplace(watched.gradient->first_reader, &watched);
  auto next = waiting.begin();
  for (size_t done = entries_.size();; run(entries_[--done])) {
    for (; next != waiting.end() && next->first >= done; ++next) next->second->when_final();
    if (done == 0) return;
  }
}

std::vector<Tensor> Tape::take_saved() {
  std::vector<Tensor> saved;
  for (Entry& entry : entries_) {
    for (Tensor& x : entry.saved) {
      if (x) saved.push_back(std::exchange(x, {}));
    }
  }
  return saved;
}

void Tape::give_saved(std::span<const Tensor> saved) {
  for (Entry& entry : entries_) {
    for (size_t i = 0; i < entry.tensors.size(); ++i) {
      if (!has_bit(entry.saves, i) || !entry.tensors[i].view) continue;
      require(!saved.empty(), "give_saved: fewer tensors came than were taken");
      entry.saved[i] = saved.front();
      saved = saved.subspan(1);
    }
  }
}

bool Tape::is_recording() { return innermost_recording != nullptr && innermost_recording->pauses_ == 0; }

Tape* Tape::following(std::initializer_list<Tensor> tensors) {
  if (!is_recording()) return nullptr;
  Tape* tape = innermost_recording->tape_;
  return std::ranges::any_of(tensors, [&](const Tensor& x) { return tape->find(x) != nullptr; }) ? tape : nullptr;
}

bool Tape::is_recomputing() { return innermost_recording != nullptr && innermost_recording->is_recomputing_; }

Tensor Tape::recomputed(const std::function<Tensor(const Tensor&)>& block, const Tensor& x,
                        const std::function<Tensor()>& x_again) {
  if (!is_recording()) return block(x);
  struct Reads final : Observer {
    Tape* tape = innermost_recording->tape_;
    void begin(const Call& call, Device& /*device*/) override {
      for (const Tensor& input : call.inputs) tape->note_reader(input);
    }
  } reads;
  const Pause pause;
  const Tensor y = detached_alias(block(x));
  reads.tape->record({&x, 1}, {&y, 1}, x_again ? 0 : 1, [tape = reads.tape, block, x_again](BackwardContext& ctx) {
    tape->run_again(block, x_again ? x_again() : ctx.input(0), ctx);
  });
  return y;
}

// The block is recorded on this same tape, so that gradients reach the other tensors that it reads.
void Tape::run_again(const std::function<Tensor(const Tensor&)>& block, const Tensor& input, BackwardContext& ctx) {
  const size_t first = entries_.size();
  const Tensor x = detached_alias(input);
  if (ctx.wants(0)) watch(x);
  Mark y;
  {
    Recording recording(*this);
    recording.is_recomputing_ = true;
    const BackwardScope again(LayerContext::current().layer);
    LayerContext::current().is_backward = false;
    y = mark(block(x));
  }
  seed(y, ctx.gradient());
  for (; entries_.size() > first; entries_.pop_back()) run(entries_.back());
  if (ctx.wants(0)) ctx.give(0, take_gradient(mark(x)));
  std::erase_if(gradients_, [](const auto& entry) { return entry.first.expired(); });
}

Tape::Recording::Recording(Tape& tape) : tape_(&tape), outer_(std::exchange(innermost_recording, this)) {}

Tape::Recording::~Recording() { innermost_recording = outer_; }

bool Tape::Recording::follows(const Call& call) const {
  const auto is_known = [&](const Tensor& x) { return tape_->find(x) != nullptr; };
  return pauses_ == 0 && (std::ranges::any_of(call.inputs, is_known) || std::ranges::any_of(call.outputs, is_known));
}

bool Tape::Recording::wants_composed(const Call& call) const { return follows(call); }

void Tape::Recording::begin(const Call& call, Device& /*device*/) {
  if (!follows(call) || (call.rules.backward == nullptr && call.rules.compose != nullptr)) return;
  require(call.rules.backward != nullptr || call.inputs.empty(), "{}: it has no gradient", call.name);
  recorded_call_ = &call;
  ++pauses_;
}

void Tape::Recording::end(const Call& call, Device& /*device*/, bool /*composed*/) {
  if (recorded_call_ != &call) return;
  recorded_call_ = nullptr;
  --pauses_;
  Backward backward;
  if (const Rules& rules = call.rules; rules.backward != nullptr) {
    backward = [run = rules.backward, op = rules.copy_attributes(call.attributes)](BackwardContext& ctx) {
      run(op.get(), ctx);
    };
  }
  tape_->add(call.inputs, call.outputs, call.rules.saved, false, std::move(backward));
}

Tape::Pause::Pause() : recording_(innermost_recording) {
  if (recording_ != nullptr) ++recording_->pauses_;
}

Tape::Pause::~Pause() {
  if (recording_ != nullptr) --recording_->pauses_;
}

}  // namespace upslope

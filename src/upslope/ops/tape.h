#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "upslope/core/dispatch.h"

namespace upslope {

class Gradient;

/// Reverse-mode autograd: records the ops that depend on watched tensors, then runs their backwards in reverse.
///
/// A gradient belongs to a storage, and a view's gradient is the same view of it. So views are not recorded, and ops
/// may write into existing tensors. Saved tensors must not be overwritten before the backward.
class Tape {
 public:
  class Recording;
  class Pause;
  using Backward = std::function<void(BackwardContext&)>;

  /// Identifies a tensor on the tape without keeping its memory alive.
  struct Mark {
    std::shared_ptr<Gradient> gradient;  // This is null if the tensor does not require a gradient.
    Tensor view;
  };

  /// Makes `x` require a gradient. A weight may pass an fp32 accumulator `sums`, like Megatron's main_grad, if both are
  /// contiguous and `x` covers its storage. Each run_backward() calls `when_final` once the gradient is complete.
  void watch(const Tensor& x, const Tensor& sums = {}, std::function<void()> when_final = nullptr);
  Mark mark(const Tensor& x) const;

  /// Adds to the gradient of a result.
  static void seed(const Mark& y, const Tensor& gradient);
  /// Must be called outside a Recording. It frees saved tensors as it goes, so a second run needs give_saved() first.
  void run_backward();
  /// Returns a watched tensor's gradient in that tensor's dtype, and resets it to zero.
  static Tensor take_gradient(const Mark& x);

  /// These let a caller hold the saved tensors between forward and backward. It must return them in the same order.
  std::vector<Tensor> take_saved();
  void give_saved(std::span<const Tensor> saved);

  /// Whether this thread has a tape that is recording and not paused.
  static bool is_recording();
  /// Returns this thread's recording tape if any of the tensors requires a gradient, and otherwise null.
  static Tape* following(std::initializer_list<Tensor> tensors);
  /// Records a custom function that ran in a Pause or outside the ops. `saved` is a bit mask as in Rules. The backward
  /// runs even if no gradient arrives, as a collective's must: missing output gradients are then zeros.
  void record(std::span<const Tensor> inputs, std::span<const Tensor> outputs, uint32_t saved, Backward backward);

  /// Records an op as if it had written y, without running it. That is for a recomputed block, whose backward either
  /// has y already or does not read it.
  template <class Op, class... Inputs>
  static void record_without_running(const Op& op, const Tensor& y, const Inputs&... inputs) {
    if (Tape* const tape = following({inputs..., y})) {
      tape->record(std::array{inputs...}, {&y, 1}, saved(Saves<Op>()),
                   [op](BackwardContext& ctx) { backward(op, ctx); });
    }
  }

  /// Activation checkpointing: returns block(x), saves only x, and reruns the block in the backward. Whatever the block
  /// refers to must live until then. If `x_again` can recompute x, x is not saved either.
  static Tensor recomputed(const std::function<Tensor(const Tensor&)>& block, const Tensor& x,
                           const std::function<Tensor()>& x_again = nullptr);
  /// Whether this thread is running a block again for its backward, which does not read the block's result.
  static bool is_recomputing();

 private:
  struct Entry {
    std::vector<Mark> tensors;  // the inputs, and then the outputs
    size_t inputs;
    std::vector<Tensor> saved;  // This parallels `tensors`, and is set where `saves` has a bit.
    uint32_t saves;
    uint32_t first_writes;  // a bit for each output whose storage had no gradient before
    uint32_t overwrites;    // a bit for each output whose memory an earlier entry may have used
    bool always_runs;
    Backward backward;
  };
  struct Watched {
    std::shared_ptr<Gradient> gradient;
    std::function<void()> when_final;
  };
  class EntryContext;

  std::shared_ptr<Gradient> find(const Tensor& x) const;
  void add(std::span<const Tensor> inputs, std::span<const Tensor> outputs, uint32_t saved, bool always_runs,
           Backward backward);
  void note_reader(const Tensor& x);
  static void run(Entry& entry);
  void run_again(const std::function<Tensor(const Tensor&)>& block, const Tensor& input, BackwardContext& ctx);

  std::map<std::weak_ptr<const void>, std::shared_ptr<Gradient>, std::owner_less<>> gradients_;
  std::deque<Entry> entries_;
  std::vector<Watched> watched_;
};

/// Records this thread's ops on the tape while it lives.
class Tape::Recording final : public Observer {
 public:
  explicit Recording(Tape& tape);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() override;

  bool wants_composed(const Call& call) const override;
  void begin(const Call& call, Device& device) override;
  void end(const Call& call, Device& device, bool composed) override;

 private:
  friend class Tape;
  friend class Pause;

  bool follows(const Call& call) const;

  Tape* tape_;
  Recording* outer_;
  bool is_recomputing_ = false;
  int pauses_ = 0;                       // An op with its own backward also pauses recording while it runs.
  const Call* recorded_call_ = nullptr;  // This is that op's call.
};

/// Suspends recording while it lives, like torch.no_grad().
class Tape::Pause {
 public:
  Pause();
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause();

 private:
  Recording* recording_;
};

}  // namespace upslope

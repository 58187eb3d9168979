#include "upslope/planning/cost_model.h"

#include "upslope/parallel/ulysses.h"

namespace upslope {
namespace {

/// The cost of one pass under a ParallelConfig. Times are the first rank's, since it has the largest share of
/// everything.
class PassCost {
 public:
  PassCost(const Workload& work, const Hardware& hardware, const ParallelConfig& parallel)
      : work_(&work), hardware_(&hardware), parallel_(parallel) {}

  double token_share() const { return ratio(tokens_of(0).count, work_->sequence.all().count); }
  double head_share() const { return ratio(heads_of(0).count, work_->heads()); }
  double block_share() const { return ratio(divide_up(work_->depth, parallel_.pipeline), work_->depth); }

  /// Returns self-attention's time, summed over all pipeline stages.
  double attention_seconds() const {
    double flops = 4.0 * static_cast<double>(work_->prefix_keys * work_->sequence.all().count * work_->width);
    for (const auto& [scope, calls] : work_->attention_calls)
      flops += 4.0 * static_cast<double>(calls * scope.count * scope.count * work_->width);
    const double heads = ratio(heads_of(0).share(0, parallel_.ulysses).count, work_->heads());
    return flops * heads * std::min(token_share() * parallel_.ulysses, 1.0) /
           rate_with(tokens_of(0).count * parallel_.ulysses);
  }

  double compute_seconds() const {
    const int64_t rounds = parallel_.ulysses > 1 ? ulysses_rounds(heads_of(0).count, parallel_.ulysses) : 1;
    const int64_t more_ops = attention_calls() * rounds * ((4 * (parallel_.ulysses - 1)) + (14 * (parallel_.ring - 1)));
    const double products = work_->other_flops * token_share() * head_share() / rate_with(tokens_of(0).count);
    // Tensor parallelism's sums, Ulysses' packing and ring attention's merging each read the activations again.
    const double again =
        (parallel_.tensor > 1 ? 4 * work_->summed_bytes : 0) +
        (query_bytes() * head_share() * ((parallel_.ulysses > 1 ? 8 : 0) + (17 * (parallel_.ring - 1))));
    // Any cached prefix is copied into one tensor with the pass's own keys and values.
    const double joined = work_->prefix_keys > 0 ? 2 * kv_bytes() * head_share() : 0;
    const double streams = (work_->streamed_bytes + again + joined) * token_share() / hardware_->memory_rate;
    return std::max(products + attention_seconds() + streams,
                    static_cast<double>((work_->ops + more_ops) * parallel_.pipeline_patches) * hardware_->op_seconds);
  }

  /// Every sequence-parallel rank prefills the whole prefix, and the pipeline stages do so in turn.
  double prefill_seconds() const { return work_->prefill_flops * head_share() / hardware_->flops; }

  double waiting_seconds() const {
    const int stage = parallel_.tensor * parallel_.sequence();
    const auto messages = static_cast<double>(attention_calls() * parallel_.pipeline_patches);
    const double all_reduce =
        transfer_seconds(tensor_bytes() / stage, parallel_.tensor, 3 * messages * (parallel_.tensor - 1));
    const double all_to_all = transfer_seconds(ulysses_bytes() / stage, parallel_.tensor * parallel_.ulysses,
                                               parallel_.ulysses > 1 ? 2 * messages : 0);
    const double ring = transfer_seconds(ring_bytes() / stage, stage, messages * (parallel_.ring - 1));
    const auto rounds = static_cast<double>(ulysses_rounds(heads_of(0).count, parallel_.ulysses));
    const double hidden = attention_seconds();
    return all_reduce + std::max(all_to_all / rounds, all_to_all - (hidden * (1 - (1 / rounds)))) +
           std::max(ring - (hidden * (parallel_.ring - 1) / parallel_.ring), 0.0) +
           transfer_seconds(pipeline_bytes() / stage, stage * parallel_.pipeline,
                            parallel_.pipeline > 1 ? parallel_.pipeline * parallel_.pipeline_patches : 0);
  }

  /// Returns the time of a transfer within a group that spans `span` consecutive ranks.
  double transfer_seconds(double bytes, int span, double messages) const {
    return (bytes / (span > hardware_->per_host ? hardware_->network_rate : hardware_->link_rate)) +
           (messages * hardware_->message_seconds);
  }

  double bytes_sent() const { return tensor_bytes() + ulysses_bytes() + ring_bytes() + pipeline_bytes(); }
  /// Returns the size of the queries in all attention calls. The keys, the values and the outputs each have the same.
  double query_bytes() const {
    double bytes = 0;
    for (const auto& [scope, calls] : work_->attention_calls)
      bytes += static_cast<double>(calls * scope.count * work_->width) * work_->element_bytes;
    return bytes;
  }

 private:
  static double ratio(int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }
  Range tokens_of(int rank) const { return work_->sequence.share(rank, parallel_.sequence()); }
  Range heads_of(int rank) const { return Range{0, work_->heads()}.share(rank, parallel_.tensor); }
  int64_t attention_calls() const {
    int64_t all = 0;
    for (const auto& [scope, calls] : work_->attention_calls) all += calls;
    return all;
  }

  /// Returns the FLOP rate at this many tokens. A product of few rows does not fill a device, and a faster device needs
  /// more rows.
  double rate_with(int64_t tokens) const {
    const double rows = static_cast<double>(tokens) / parallel_.pipeline_patches;
    return hardware_->flops * rows / (rows + std::max(hardware_->flops / hardware_->memory_rate, 1.0));
  }

  double tensor_bytes() const { return 2 * work_->summed_bytes * (parallel_.tensor - 1); }
  double kv_bytes() const { return (2 * query_bytes()) + work_->prefix_bytes(); }
  double ring_bytes() const { return kv_bytes() * (parallel_.ring - 1) * parallel_.pipeline_patches; }

  double pipeline_bytes() const {
    return parallel_.pipeline == 1
               ? 0
               : parallel_.tensor * (((parallel_.pipeline - 1) * work_->hidden_bytes) + work_->velocity_bytes);
  }

  // Ulysses' all-to-all sends everything except a rank's own tokens in its own heads.
  double ulysses_bytes() const {
    int64_t staying = 0;
    for (const auto& [scope, calls] : work_->attention_calls) {
      for (int rank = 0; rank < parallel_.sequence() * parallel_.tensor; ++rank) {
        const int place = rank / parallel_.tensor;
        staying += calls * tokens_of(place).within(scope).count *
                   heads_of(rank % parallel_.tensor).share(place % parallel_.ulysses, parallel_.ulysses).count;
      }
    }
    return 4 * (query_bytes() - (static_cast<double>(staying * work_->head_dim) * work_->element_bytes));
  }

  const Workload* work_;
  const Hardware* hardware_;
  ParallelConfig parallel_;
};

}  // namespace

Cost Cost::of(const Workload& work, const Hardware& hardware, const ParallelConfig& parallel) {
  const PassCost pass(work, hardware, parallel);
  const int branches = work.is_guided ? 2 : 1;
  const int passes = parallel.cfg > 1 ? 1 : branches;
  const double weights = work.weight_bytes * pass.head_share() * pass.block_share();
  const double kv_cache = parallel.pipeline_patches == 1 ? 0
                                                         : 2 * passes * pass.query_bytes() * pass.block_share() *
                                                               pass.head_share() / parallel.sequence();
  const double prefix = passes * work.prefix_bytes() * pass.block_share() * pass.head_share();
  const double rest = (work.activation_bytes * pass.token_share()) + kv_cache + prefix;
  const double streaming =
      std::clamp(weights + rest - hardware.memory, 0.0, weights) * parallel.pipeline_patches / hardware.host_rate;

  // A step lasts as long as its busiest stage, or as one pipeline patch takes through all stages.
  const double busy =
      std::max(pass.block_share() * passes, (1.0 + ((passes - 1) * pass.block_share())) / parallel.pipeline_patches);
  const double guidance_bytes = parallel.cfg > 1 ? 2 * work.velocity_bytes * parallel.tensor : 0;
  const double guiding =
      pass.transfer_seconds(guidance_bytes / parallel.replica(), parallel.replica(), parallel.cfg - 1);
  const double waiting = (pass.waiting_seconds() * busy) + guiding;
  const double step = std::max(pass.compute_seconds() * busy, streaming * passes) + waiting;
  const double prompt =
      (passes * pass.prefill_seconds()) + (step * static_cast<double>(work.steps - work.skipped_steps));
  return {.parallel = parallel,
          .seconds = prompt * static_cast<double>(divide_up(work.prompts, parallel.data)),
          .step_seconds = step,
          .waiting_seconds = waiting,
          .step_bytes_sent = (branches * pass.bytes_sent()) + guidance_bytes,
          .memory_bytes = weights + rest};
}

std::vector<Cost> exact_splits(const Workload& work, const Hardware& hardware, int devices) {
  std::vector<ParallelConfig> splits{{.data = devices}};
  for (int ParallelConfig::* const degree :
       {&ParallelConfig::cfg, &ParallelConfig::ulysses, &ParallelConfig::ring, &ParallelConfig::tensor}) {
    const int most = degree == &ParallelConfig::cfg ? 1 + static_cast<int>(work.is_guided) : devices;
    for (const ParallelConfig& split : std::vector(splits)) {
      for (int factor = 2; factor <= std::min(split.data, most); ++factor) {
        if (split.data % factor != 0) continue;
        splits.emplace_back(split).data /= factor;
        splits.back().*degree = factor;
      }
    }
  }
  std::vector<Cost> costs(splits.size());
  std::ranges::transform(splits, costs.begin(),
                         [&](const ParallelConfig& split) { return Cost::of(work, hardware, split); });
  // A split whose activations do not fit comes last, since streaming the weights cannot save it.
  std::ranges::sort(costs, {}, [&](const Cost& cost) {
    return std::pair(work.activation_bytes / cost.parallel.sequence() > hardware.memory, cost.seconds);
  });
  return costs;
}

}  // namespace upslope

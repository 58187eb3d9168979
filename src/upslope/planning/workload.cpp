#include "upslope/planning/workload.h"

#include "upslope/core/dispatch.h"
#include "upslope/core/shape_device.h"
#include "upslope/models/forward.h"
#include "upslope/sampling/pipeline.h"
#include "upslope/sampling/step_cache.h"

namespace upslope {
namespace {

struct CountedAttention final : AttentionStrategy {
  Tensor attend(const Qkv& qkv, const Tensor& into) override {
    ++calls;
    return into ? into : Tensor(qkv[0].spec(), qkv[0].device());
  }
  AttentionStrategy& with_prefix(const KvPrefix& prefix) override {
    prefix_keys += prefix[0].size(1);
    return *this;
  }
  int64_t calls = 0;
  int64_t prefix_keys = 0;
};

struct CountedOps final : Observer {
  explicit CountedOps(Workload& into) : workload(&into) {}
  void end(const Call& call, Device& /*device*/, bool composed) override {
    if (composed || call.name == op::Unpack::name) return;  // A card with room unpacks weights once, at load.
    ++workload->ops;
    workload->other_flops += call.flops;
    if (call.flops > 0) return;
    for (const Tensor& output : call.outputs)
      workload->streamed_bytes += output ? 2 * static_cast<double>(output.bytes()) : 0;
  }
  Workload* workload;
};

}  // namespace

Workload Workload::of(const std::shared_ptr<const Model>& model, const Settings& settings, const Inputs& inputs,
                      DType dtype) {
  ShapeDevice shapes(false);
  Listener nobody;
  const MemoryPlan dry_run{.is_dry_run = true};
  Pipeline alone(model, {&shapes, dtype}, nobody, dry_run);
  Conditioning conditioning =
      to_device(alone.encode_prompts(std::array<std::string, 1>{}, inputs, settings)[0], shapes);
  Conditioning shared = to_device(alone.encode_inputs(inputs, settings), shapes);
  Draws draws([&](const Shape& shape) { return Tensor({shape, DType::f32}, shapes); });
  conditioning.merge(model->init_latents(shared, settings, draws).conditioning);
  conditioning.merge(shared);
  const LatentSpecs specs = model->latents(settings);

  const auto measure = [&](const Mesh& mesh) {
    Workload found;
    Pipeline pipeline(model, {&shapes, dtype}, nobody, dry_run, mesh);
    const TransformerModel& transformer = pipeline.transformer(0, settings.shortcuts.quantize);
    found.weight_bytes = static_cast<double>(shapes.pool().statistics().in_use);
    Workload binding;
    const auto denoiser = [&] {
      const CountedOps counted(binding);
      return transformer.bind(conditioning, specs, settings);
    }();
    found.sequence = denoiser->sequence();
    found.depth = denoiser->depth();
    found.width = denoiser->width();

    std::map<Range, CountedAttention> attentions;
    const SequenceShard shard{&found.sequence, found.sequence.all(),
                              [&](Range scope) -> AttentionStrategy& { return attentions[scope]; }};
    Latents patches;
    for (const LatentSpec& spec : specs) {
      const Segment segment = spec.segment();
      patches[spec.name] = Tensor({{1, segment.tokens, segment.patch_dim}, DType::f32}, shapes);
    }
    const auto pass = ForwardPass::at(*denoiser, denoiser->embed_timesteps(std::array{500.0F}), shard);
    const double sent_before = mesh.bytes_sent();
    shapes.pool().reset_peak();
    const CountedOps counted(found);
    for (const auto& [name, velocity] : pass(patches)) found.velocity_bytes += static_cast<double>(velocity.bytes());
    for (const Shape& shape : denoiser->hidden_shapes(shard))
      found.hidden_bytes += static_cast<double>(shape.count() * size_of(dtype));
    found.summed_bytes = mesh.bytes_sent() - sent_before;
    found.activation_bytes = static_cast<double>(shapes.pool().statistics().peak_in_use) - found.weight_bytes;
    for (const auto& [scope, attention] : attentions) {
      found.attention_calls[scope] = attention.calls;
      found.prefix_keys += attention.prefix_keys;
    }
    if (found.prefix_keys > 0) found.prefill_flops = binding.other_flops;
    return found;
  };
  Workload workload = measure(Mesh());
  // In an all-reduce of two ranks, each sends as many bytes as are summed.
  workload.summed_bytes = measure(Mesh({.tensor = 2})).summed_bytes;
  workload.head_dim = model->geometry().head_dim;
  workload.element_bytes = static_cast<double>(size_of(dtype));
  workload.activation_bytes -= workload.prefix_bytes();
  workload.steps = std::ssize(model->schedule(settings).timesteps);
  workload.skipped_steps = workload.steps - computed_steps(*model, settings);
  workload.prompts = std::ssize(settings.prompt);
  workload.is_guided = model->is_guided(settings);
  return workload;
}

}  // namespace upslope

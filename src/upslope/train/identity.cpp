#include "upslope/train/identity.h"

#include <fmt/ranges.h>

#include "upslope/core/interrupt.h"
#include "upslope/io/digest.h"
#include "upslope/nn/matrix.h"
#include "upslope/train/draws.h"

namespace upslope::train {
namespace {

/// Returns a digest of the stored weights, without LoRAs, and of the config values that affect their meaning.
std::string model_digest(const Trainer& trainer) {
  const Model& model = trainer.model();
  const TrainingInfo info = model.training_info();
  std::string digests = fmt::format("{} {} {}", model.geometry().heads, info.latents_mean, info.latents_deviation);
  for (size_t i = 0; i < trainer.transformers().size(); ++i) {
    WeightSource& source = model.weights(model.transformer_names()[i]);
    for (const auto& [name, shape] : trainer.transformers().weight_shapes(i)) {
      throw_if_interrupted();
      digests += name;
      const Weight weight = source.take(name, shape);
      for (const Weight::Slice& slice : weight.slices()) {
        digests += upslope::digest_of(slice.bytes) + upslope::digest_of(std::as_bytes(std::span(slice.scales)));
        slice.memory->evict(slice.bytes);
      }
    }
  }
  return digest_of_text(digests);
}

}  // namespace

Identity identity_of(const Trainer& trainer, std::span<const ModelRequest::Lora> loras) {
  Identity identity{.model = model_digest(trainer),
                    .data = trainer.clips().digest(),
                    .lora_is_merged = !loras.empty() && !trainer.continues_lora()};
  for (const ModelRequest::Lora& lora : loras) {
    identity.lora = digest_of_text(fmt::format("{} {} {}", identity.lora, digest_of_file(lora.file), lora.strength));
  }
  return identity;
}

Identity identity_in_version_1(const Trainer& trainer) {
  const Model& model = trainer.model();
  const Geometry sizes = model.geometry();
  const Shape shape{sizes.patch * sizes.patch * sizes.channels};
  const Weight bias = model.weights(model.transformer_names()[0]).take("proj_out.bias", shape);
  const std::vector<float> values = nn::load(bias, trainer.device(), DType::f32).to_host();
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  return {fmt::format("{:016x}", digest_of(bytes)), fmt::format("{:016x}", trainer.clips().digest_of_names())};
}

}  // namespace upslope::train

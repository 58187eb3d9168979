#include "upslope/nn/quantized_weight.h"

#include "upslope/core/copy.h"
#include "upslope/nn/matrix.h"

namespace upslope::nn {
namespace {

Quantized stored_codes(const Weight& weight, DType type, Device& device) {
  std::vector<Weight> parts;
  std::vector<float> scales;
  for (const Weight::Slice& slice : weight.slices()) {
    parts.emplace_back(Spec{weight.shape().with(0, slice.rows), DType::u8}, slice.bytes.data(), slice.memory);
    for (int64_t row = 0; row < slice.rows; ++row) scales.push_back(slice.scales.empty() ? 1 : slice.scales[row]);
  }
  return {device.prepare(Weight::stack(parts), WeightUse::matrix, DType::u8).reinterpret(type),
          Tensor::from_host(scales, weight.shape().with(1, 1), device)};
}

}  // namespace

Quantization quantization_for(const Weight& weight, DType type, int64_t usual_rotation) {
  if (type != DType::i8) return type;
  // A layer that is rotated like its neighbours can share their input, and has their defence against outliers.
  int64_t group = usual_rotation;
  if (const auto stored = weight.quantization(); stored && stored->type == type) {
    if (stored->rotation > 0 || weight.updates().empty()) return *stored;
    // Beside an outlier, unrotated codes are too small for any new scale to keep a weak LoRA.
    group = 256;
  }
  while (group > 0 && weight.shape()[1] % group != 0) group /= 4;
  return {type, group};
}

Quantized load_quantized(const Weight& weight, Quantization form, const Parameters& parameters) {
  const bool is_stored_so = weight.quantization() == form;
  if (is_stored_so && weight.updates().empty()) return stored_codes(weight, form.type, parameters.device());
  // Codes that were rounded to 16 bits before the merge would lose a weak LoRA.
  const Parameters merging = is_stored_so ? parameters.in(DType::f32) : parameters;
  const Tensor values = cast(merging.matrix(weight).values(), parameters.dtype());
  Quantized made = is_stored_so ? quantize_to_new_levels(values, form) : quantize(values, form);
  for (const Weight::Slice& slice : weight.slices()) slice.memory->evict(slice.bytes);
  return made;
}

}  // namespace upslope::nn

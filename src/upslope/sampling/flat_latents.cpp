#include "upslope/sampling/flat_latents.h"

namespace upslope {
namespace {

std::vector<Shape> denoised_shapes(const SequenceLayout& sequence, Range tokens) {
  std::vector<Shape> shapes;
  for (const Segment& segment : sequence.segments) {
    if (segment.patch_dim > 0) shapes.push_back({1, tokens.within(sequence.of(segment.name)).count, segment.patch_dim});
  }
  return shapes;
}

}  // namespace

FlatLatents::FlatLatents(const SequenceLayout& sequence, Range tokens) : layout_(denoised_shapes(sequence, tokens)) {
  for (const Segment& segment : sequence.segments) {
    if (segment.patch_dim > 0) names_.push_back(segment.name);
  }
}

Tensor FlatLatents::flatten(const Latents& patches) const {
  std::vector<Tensor> parts(names_.size());
  std::ranges::transform(names_, parts.begin(), [&](const std::string& name) { return patches.at(name); });
  return layout_.flatten(parts);
}

Latents FlatLatents::unflatten(const Tensor& flat) const {
  const std::vector<Tensor> parts = layout_.unflatten(flat);
  Latents patches;
  for (size_t i = 0; i < parts.size(); ++i) patches[names_[i]] = parts[i];
  return patches;
}

}  // namespace upslope

// A pipeline's last stage, in which the VAE turns latents into frames.

#include <algorithm>
#include <cmath>

#include "upslope/core/copy.h"
#include "upslope/ops/layer_scope.h"
#include "upslope/ops/reduce.h"
#include "upslope/sampling/stage_scope.h"

namespace upslope {

void Pipeline::decode(const Weight& latents, const Settings& settings, const OnFrame& on_frame) {
  if (!plan_.keeps_transformer) unload_transformer();
  if (!transformer_) reserve(plan_.bytes.decoding);
  decoder();
  const LatentSpecs specs = model_->latents(settings);
  const Tensor whole = model_->to_decoded(model_->from_stored(latents.upload(device(), DType::f32), specs), settings);
  StageScope stage(*this, Stage::decode, settings.num_frames);
  const int64_t strips = divide_up(plan_.decoder_strips, mesh_.world().size());
  const auto advance = [&] { stage.advance(1 / static_cast<double>(strips)); };
  decode_frames(whole, {strips, advance}, [&](std::span<const float> frame) {
    on_frame(frame);
    advance();
  });
  stage.finish();
}

/// Gathers a frame's rows on the first rank. On the others the result is absent.
Tensor Pipeline::whole_frame(const Tensor& rows, int64_t latent_rows) const {
  Communicator& world = mesh_.world();
  if (world.size() == 1) return rows;
  const int64_t scale = model_->geometry().spatial_scale;
  const Tensor frame({rows.shape().with(0, world.rank() == 0 ? latent_rows * scale : 0), rows.dtype()}, device());
  std::vector<int64_t> sent(static_cast<size_t>(world.size()));
  std::vector<int64_t> received = sent;
  sent[0] = rows.count();
  for (int rank = 0; world.rank() == 0 && rank < world.size(); ++rank) {
    received[rank] = Range{0, latent_rows}.share(rank, world.size()).count * frame.count() / latent_rows;
  }
  world.all_to_all(contiguous(rows), sent, frame, received).wait();
  return world.rank() == 0 ? frame : Tensor();
}

void Pipeline::decode_frames(const Tensor& latents, const Decoder::Strips& strips, const OnFrame& on_frame) {
  const LayerScope scope("vae");
  Tensor waiting;
  Tensor row_sums;  // A NaN anywhere in the waiting frame shows in these.
  std::unique_ptr<Event> ready;
  int64_t done = 0;
  const auto hand_over = [&] {
    if (!waiting) return;
    const StreamScope copying(device(), device().copy_stream());
    device().stream().wait_for(*ready);
    ++done;
    if (std::ranges::any_of(row_sums.to_host(), [](float sum) { return std::isnan(sum); })) {
      fail_on_non_finite(fmt::format("frame {}", done), "vae");
    }
    if (pixels_.span().size_bytes() != waiting.bytes()) pixels_ = HostBuffer<float>(waiting.count());
    device().stream().download(pixels_.span().data(), waiting.data(), waiting.bytes());
    on_frame(pixels_.span());
  };
  decoder().decode(latents, mesh_.world(), strips, [&](const Tensor& rows) {
    const Tensor frame = contiguous(whole_frame(rows, latents.size(3)));
    const Tensor sums = frame ? row_sum(frame.flatten(1, 2)) : Tensor();
    auto queued = device().stream().record();
    hand_over();
    waiting = frame;
    row_sums = sums;
    ready = std::move(queued);
  });
  hand_over();
}

}  // namespace upslope

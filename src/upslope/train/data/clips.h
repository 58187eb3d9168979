#pragma once

#include "upslope/models/model.h"
#include "upslope/sampling/host_conditioning.h"

namespace upslope::train {

struct Clip {
  /// There is a tensor [channels, frames, height, width] for each of the model's LatentSpecs.
  std::vector<Weight> latents;
  HostConditioning conditioning;  // The tensors have no batch axis.
};

/// What is known of a clip without reading it.
struct ClipInfo {
  Shape shape;  // This is the shape of its first latents.
  std::string file{};
  int64_t repeats = 1;  // An epoch uses it this many times.
  int64_t tokens = 0;   // This counts those of its latents, its text and any reference.
  bool is_pair = false;
};

/// A dataset of encoded clips. One thread at a time may read it.
class Clips {
 public:
  virtual ~Clips() = default;

  virtual const std::vector<ClipInfo>& infos() const = 0;
  /// A digest of all that the clips hold, by which a run recognises its data.
  virtual std::string digest() const = 0;
  /// A digest of the clips' names, captions and shapes alone, as checkpoints of version 1 hold it.
  virtual uint64_t digest_of_names() const = 0;
  /// Throws an InputError if the clip has changed since the dataset was opened.
  virtual Clip read(int64_t index) = 0;
};

/// Whether the path is a file, or a folder with a Parquet file that is no table of captions.
bool holds_encoded_clips(const std::filesystem::path& path);

/// Opens a Parquet file, or all of those in a folder and below it, in FastVideo's schema. Throws an InputError unless
/// every row has shapes that `model` takes.
std::unique_ptr<Clips> open_clips(const std::filesystem::path& path, const Model& model, Listener& listener);

std::unique_ptr<Clips> single_clip(Clip clip, int64_t tokens);

/// Returns one clip of noise, for timing. Conditioning of variable length gets `text_tokens` rows.
std::unique_ptr<Clips> random_clips(const Model& model, const Settings& size, int64_t text_tokens);

}  // namespace upslope::train

#pragma once

// A model's inputs beside the prompt, and the conditioning that its encoders compute from both.

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "upslope/core/device.h"
#include "upslope/io/media/picture.h"
#include "upslope/options/listener.h"

namespace upslope {

class ResidentLayers;

/// An input that a model takes. Its name is also that of its flag, its field in the server and its keyword in Python.
struct InputSpec {
  std::string name;
  std::string help{};  // The inputs of shared_inputs() have their help already.
  bool is_required = false;
  size_t most = 1;            // The input takes at most this many pictures. A clip counts as one.
  bool is_usual = false;      // Most jobs give this optional input, so those that are only planned or timed do too.
  bool is_frame = false;      // The picture is stretched to the result's size, and a job warns if that distorts it.
  bool is_in_prompt = false;  // The text encoder looks at these pictures.
};

/// A job's pictures, or the frames of a clip, by the names of the inputs. An input that was not given has no entry.
/// Pictures have alpha only for a VAE that takes it, and masks never do.
using Inputs = std::map<std::string, std::vector<Picture>>;

/// The encoders' outputs, under keys that the family chooses. Shared code moves, caches and stores them, and reads no
/// key. Each tensor's first axis is a batch of one.
using Conditioning = std::map<std::string, Tensor>;

/// Where an encoder runs, and how it reports its progress.
struct EncodeContext {
  Placement placement;
  Listener* listener;
  std::function<void()> on_layer;
  int64_t strips = 1;                  // A VAE encodes a picture in this many strips of rows.
  bool is_dry_run = false;             // Only shapes matter.
  ResidentLayers* resident = nullptr;  // If this is null, no layer stays on the device.
};

}  // namespace upslope

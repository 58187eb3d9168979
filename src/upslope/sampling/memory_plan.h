#pragma once

#include <cstddef>
#include <cstdint>

namespace upslope {

/// How a job fits its device. plan_memory() works it out before any weight is loaded.
struct MemoryPlan {
  double resident_share = 1;         // This share of the blocks stays on the device. The rest stream from the host.
  double unpacked_share = 0;         // This share of the blocks have their packed weights dequantised as they load.
  int64_t encoder_strips = 1;        // The VAE encodes a picture in this many strips of rows.
  int64_t decoder_strips = 1;        // The VAE decodes in this many strips, over all ranks.
  bool keeps_transformer = true;     // The transformer stays on the device while the VAE decodes.
  bool stays_loaded = true;          // The transformer and the VAE both stay while the next job's encoders run.
  bool uses_graph = false;           // The blocks are captured as a device graph, such as a CUDA graph.
  bool keeps_graphs = false;         // The graphs stay for the next prompt.
  bool overlaps_cfg_passes = false;  // The negative prompt's passes run on the copy stream.
  bool loads_early = false;          // The transformer loads while the text encoder runs.

  /// The memory to reserve before each part of the job, so that the work itself never asks the driver for any.
  struct Bytes {
    size_t weights = 0;
    size_t steps = 0;
    size_t on_copy_stream = 0;
    size_t encoding = 0;
    size_t decoding = 0;
    /// No part needs this much, even if all stay loaded. The encoders' layers may stay in it, and then the copies that
    /// speed up a swap of LoRAs.
    size_t spare = 0;
  };
  Bytes bytes{};

  bool is_dry_run = false;  // In a dry run only shapes matter, and a few steps stand for all.
};

}  // namespace upslope

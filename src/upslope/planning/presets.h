#pragma once

#include "upslope/models/model.h"
#include "upslope/parallel/mesh.h"

namespace upslope {

enum class Preset : uint8_t { exact, fast, fastest };

/// Returns a preset's shortcuts: MagCache or a fixed schedule, sparse attention, and 8 bits where they are faster on
/// the device. Of the settings' own shortcuts, it reads only MagCache's ratios.
Shortcuts shortcuts_of(Preset preset, const Model& model, const Settings& settings, Placement placement,
                       const ParallelConfig& parallel);

/// Returns the settings' shortcuts without those that would gain nothing on this device, and warns of them. Throws an
/// OptionError if the device lacks the 8-bit products that are asked for.
Shortcuts useful_shortcuts(const Model& model, const Settings& settings, Placement placement,
                           const ParallelConfig& parallel, Listener& listener);

/// Returns the 8-bit type in which the transformer's file is stored, if the device has products of that type.
std::optional<DType> stored_product_type(const Model& model, Placement placement);

}  // namespace upslope

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace upslope {

struct KernelCount {
  int64_t launches = 0;
  int64_t bytes = 0;  // read and written
};

using KernelCounts = std::map<std::string, KernelCount>;

/// What a device knows of itself that a report should hold. None of it names the user, the host or a file.
struct Diagnostics {
  std::map<std::string, std::string> versions{};  // of the vendor's software
  std::vector<std::string> declined{};            // why the vendor's library has turned a fused operator down
  /// The kernels that a card would have run so far. Only an emulator has these, and its clock tells no time.
  std::optional<KernelCounts> kernels{};
};

}  // namespace upslope

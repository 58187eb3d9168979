#include "command.h"

namespace upslope::cli {

std::vector<Flag> with_shared_flags(std::vector<Flag> flags) {
  flags = with_device_flags(with_size_flags(std::move(flags)));
  flags.push_back({"json", "", "Print the result as one JSON object", Flag::Takes::nothing});
  return flags;
}

}  // namespace upslope::cli

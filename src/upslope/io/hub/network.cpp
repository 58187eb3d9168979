#include "upslope/io/hub/network.h"

#include "upslope/io/optional_module.h"

namespace upslope {

const HttpModule& network() {
  static const auto& module =
      open_optional_module<HttpModule>("downloads", "upslope_network", "this build cannot download",
                                       "Fetch the model with `hf download` or `modelscope download`");
  return module;
}

}  // namespace upslope

#include "model_flags.h"

namespace upslope::cli {

ModelRequest find_model_files(const Arguments& arguments, Console& console) {
  return read_model_request(
      arguments, [&](std::string_view file, uint64_t done, uint64_t total) { console.download(file, done, total); },
      console);
}

std::shared_ptr<const Model> read_model(const Arguments& arguments, Console& console) {
  return open_requested_model(find_model_files(arguments, console), console);
}

}  // namespace upslope::cli

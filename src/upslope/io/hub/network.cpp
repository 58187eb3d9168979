#include "upslope/io/hub/network.h"

#include <dlfcn.h>

#include "upslope/core/build_id.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"

namespace upslope {
namespace {

const HttpModule& open_module() {
  const std::filesystem::path file = install_root() / "lib/libupslope_downloads.so";
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);  // never closed: OpenSSL cleans up at exit
  if (library == nullptr) {
    throw InputError("this build cannot download ({}). Fetch the model with `hf download` or `modelscope download`",
                     dlerror());
  }
  const auto* module = static_cast<const HttpModule*>(dlsym(library, "upslope_network"));
  require<Error>(module != nullptr && std::string_view(module->build_id) == UPSLOPE_BUILD_ID,
                 "{} comes from another build of Upslope; build or unpack the two together", file.string());
  return *module;
}

}  // namespace

const HttpModule& network() {
  static const HttpModule& module = open_module();
  return module;
}

}  // namespace upslope

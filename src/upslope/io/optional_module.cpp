#include "upslope/io/optional_module.h"

#include <dlfcn.h>

#include "upslope/core/build_id.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"

namespace upslope {

const void* open_optional_module(std::string_view name, const char* symbol, std::string_view lack,
                                 std::string_view remedy) {
  const std::filesystem::path file = install_root() / fmt::format("lib/libupslope_{}.so", name);
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw InputError("{} ({}). {}", lack, dlerror(), remedy);
  const void* module = dlsym(library, symbol);
  require<Error>(module != nullptr && std::string_view(*static_cast<const char* const*>(module)) == UPSLOPE_BUILD_ID,
                 "{} comes from another build of Upslope; build or unpack the two together", file.string());
  return module;
}

}  // namespace upslope

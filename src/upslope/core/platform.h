#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "upslope/core/device.h"

namespace upslope {

struct DeviceOptions {
  int threads = 0;  // host threads that compute; 0 is one for each core
};

/// One kind of device. Each is a plug-in, lib/upslope/ORDER-NAME.so, which `auto` tries in the order of the file names.
class Platform {
 public:
  virtual ~Platform() = default;
  /// At least one; throws with the reason where there is none.
  virtual int device_count() = 0;
  /// The same object at every call.
  virtual Device& device(int index, const DeviceOptions& options) = 0;
};

/// What a plug-in exports, under the name `upslope_plugin`.
struct Plugin {
  const char* build_id;  // UPSLOPE_BUILD_ID: a digest of the core headers that it was compiled against
  Platform& (*platform)();
};

/// The names of the installed platforms, best first.
std::vector<std::string> platform_names();

/// Throws where the plug-in, or a library that it needs, does not load.
Platform& open_platform(std::string_view name);

/// `name` is "auto", a platform, or PLATFORM:INDEX. A device that is not there is an InputError.
Device& open_device(std::string_view name, const DeviceOptions& options = {});

/// The folder that holds bin/, lib/ and share/.
std::filesystem::path install_root();

}  // namespace upslope

extern "C" [[gnu::visibility("default")]] const upslope::Plugin upslope_plugin;

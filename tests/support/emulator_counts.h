#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <filesystem>

#include "upslope/core/environment.h"

namespace upslope::test {

/// Returns a function of the CANN runtime that the npu platform uses, or null if it has none of that name.
template <class Signature>
Signature* from_cann(const char* name) {
  const std::filesystem::path home(environment("ASCEND_HOME_PATH"));
  return reinterpret_cast<Signature*>(dlsym(dlopen((home / "lib64/libascendcl.so").c_str(), RTLD_LAZY), name));
}

/// Returns cann_emulator_count(what), or -1 on a real card.
inline int64_t emulator_count(const char* what) {
  const auto count = from_cann<int64_t(const char*)>("cann_emulator_count");
  return count == nullptr ? -1 : count(what);
}

}  // namespace upslope::test

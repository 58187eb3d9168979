// Compiled once for each release that is emulated.

#include "cann_emulator/runtime/state.h"

namespace cann_emulator {

const char* release_name() { return CANN_RELEASE "-emulated"; }
bool is_release_8() { return CANN_IS_8 != 0; }

}  // namespace cann_emulator

#if !CANN_IS_8
aclError aclrtGetDevicesTopo(uint32_t device, uint32_t other, uint64_t* links) {
  using namespace cann_emulator;
  constexpr uint64_t hccs = 1;
  constexpr uint64_t pcie_switch = 2;
  return guarded("aclrtGetDevicesTopo", [&] {
    require(device < state().devices.size() && other < state().devices.size(), code::bad_device, "no such device");
    result(links) = share_a_mesh(static_cast<int>(device), static_cast<int>(other)) ? hccs : pcie_switch;
  });
}
#endif

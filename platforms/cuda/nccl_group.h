#pragma once

#include "cuda/runtime.h"
#include "upslope/core/collectives.h"
#include "upslope/core/host_communicator.h"

namespace upslope::cuda {

/// Platform::connect, on the device's stream of collectives. NCCL is opened at the first call.
std::unique_ptr<Collectives> connect_nccl(CudaStream& stream, HostCommunicator& ranks);

}  // namespace upslope::cuda

#include "cuda/hopper/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace upslope::cuda {
namespace {

struct Launch {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config;

  Launch(const hopper::Grid& grid, int clusters, cudaStream_t stream)
      : config{
            dim3(clusters * grid.cluster_blocks), dim3(grid.threads), grid.shared_bytes, stream, attributes.data(), 2} {
    auto& [cluster, early] = attributes;
    // The kernel may start while the one before it ends. warp_specialize waits for that one's results.
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
};

}  // namespace

CUtensorMap hopper::make_tensor_map(const Tensor& x, const Shape& box) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "asking the driver for the copy engine");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  // The driver lists axes from the innermost, whose stride it leaves out.
  constexpr size_t most_axes = 5;
  std::array<cuuint64_t, most_axes> sizes{};
  std::array<cuuint64_t, most_axes> strides{};
  std::array<cuuint32_t, most_axes> box_sizes{};
  for (int i = 0; i < x.rank(); ++i) {
    sizes.at(i) = x.size(-1 - i);
    strides.at(i) = sizes.at(i) > 1 ? x.stride(-1 - i) * size_of(x.dtype()) : vector_bytes;
    box_sizes.at(i) = box[-1 - i];
  }
  const std::array<cuuint32_t, most_axes> every_element{1, 1, 1, 1, 1};
  const CUtensorMapDataType type =
      size_of(x.dtype()) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const CUtensorMapSwizzle swizzle =
      box[-1] * size_of(x.dtype()) == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map{};
  const CUresult status = encode(&map, type, x.rank(), x.data(), sizes.data(), &strides[1], box_sizes.data(),
                                 every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a tensor to the copy engine");
  return map;
}

int hopper::resident_clusters(const void* kernel, const Grid& grid) {
  int device = 0;
  check(cudaGetDevice(&device), "sizing a kernel");
  thread_local std::map<std::tuple<int, const void*, int, uint32_t>, int> known;
  int& resident = known[{device, kernel, grid.cluster_blocks, grid.shared_bytes}];
  if (resident > 0) return resident;
  const Launch launch(grid, 1, nullptr);
  cudaFuncAttributes needs{};
  int room = 0;
  check(cudaFuncGetAttributes(&needs, kernel), "sizing a kernel");
  check(cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "sizing a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             room - static_cast<int>(needs.sharedSizeBytes)),
        "sizing a kernel");
  check(cudaOccupancyMaxActiveClusters(&resident, kernel, &launch.config), "sizing a kernel");
  return resident;
}

void hopper::launch_persistent(const void* kernel, const Grid& grid, const void* problem, const Tensor& y) {
  cudaStream_t stream = stream_of(y);
  const Launch launch(grid, std::min(resident_clusters(kernel, grid), grid.jobs), stream);
  void* argument = const_cast<void*>(problem);
  check(cudaLaunchKernelExC(&launch.config, kernel, &argument), "launching a kernel");
}

void add_hopper_kernels(KernelTable& table) {
  hopper::add_attention(table);
  hopper::add_attention_backward(table);
  hopper::add_convolution(table);
  hopper::add_expert_product(table);
  hopper::add_fp8_cast(table);
  hopper::add_fp8_product(table);
}

}  // namespace upslope::cuda

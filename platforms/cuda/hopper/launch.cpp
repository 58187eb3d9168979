#include "cuda/hopper/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace upslope::cuda {

CUtensorMap hopper::boxes_of(const Tensor& x, const std::array<uint32_t, 4>& box) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "asking the driver for the copy engine");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  // The driver lists axes from the innermost, whose stride it leaves out.
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(x.size(axis)); };
  const auto step = [&](int axis) -> cuuint64_t {
    return x.size(axis) > 1 ? x.stride(axis) * size_of(x.dtype()) : vector_bytes;
  };
  const std::array sizes{size(3), size(2), size(1), size(0)};
  const std::array strides{step(2), step(1), step(0)};
  const std::array box_sizes{box[3], box[2], box[1], box[0]};
  const std::array<cuuint32_t, 4> every_element{1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle =
      box[3] * size_of(x.dtype()) == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, x.data(), sizes.data(), strides.data(),
                                 box_sizes.data(), every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a tensor to the copy engine");
  return map;
}

void hopper::launch_resident(const void* kernel, const Grid& grid, const void* problem, const Tensor& y) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t launch{
      dim3(grid.cluster_blocks), dim3(grid.threads), grid.shared_bytes, stream_of(y), &cluster, 1};
  int resident = 0;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(grid.shared_bytes)),
        "sizing a kernel");
  check(cudaOccupancyMaxActiveClusters(&resident, kernel, &launch), "sizing a kernel");
  launch.gridDim.x *= std::min(resident, grid.jobs);
  void* argument = const_cast<void*>(problem);
  check(cudaLaunchKernelExC(&launch, kernel, &argument), "launching a kernel");
}

void add_hopper_kernels(KernelTable& table) {
  hopper::add_attention(table);
  hopper::add_convolution(table);
}

}  // namespace upslope::cuda

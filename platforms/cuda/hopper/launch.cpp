#include "cuda/hopper/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>

#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace upslope::cuda {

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

void hopper::launch_persistent(const void* kernel, const Grid& grid, const void* problem, const Tensor& y) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  auto& [cluster, early] = attributes;
  // The kernel may start while the one before it ends. warp_specialize waits for that one's results.
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t launch{dim3(grid.cluster_blocks), dim3(grid.threads), grid.shared_bytes, stream_of(y),
                            attributes.data(),         attributes.size()};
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
  hopper::add_bf16_products(table);
  hopper::add_convolution(table);
  hopper::add_expert_product(table);
  hopper::add_fp8_cast(table);
  hopper::add_fp8_product(table);
}

}  // namespace upslope::cuda

#pragma once

// What we call of CANN's C interface, in declarations of our own, so that the platform builds without the toolkit.
// `make check-cann` compares every one with the vendor's headers.

#include <array>
#include <cstddef>
#include <cstdint>

struct aclTensorList;  // NOLINT(readability-identifier-naming)
struct aclTensor;      // NOLINT(readability-identifier-naming)
struct aclScalar;      // NOLINT(readability-identifier-naming)
struct aclIntArray;    // NOLINT(readability-identifier-naming)
struct aclBoolArray;   // NOLINT(readability-identifier-naming)
struct aclOpExecutor;  // NOLINT(readability-identifier-naming)

namespace upslope::ascend {

using Status = int32_t;
using Enum = int32_t;
using Handle = void*;  // a context, a stream, an event, a graph or an HCCL communicator

/// A function that is looked up by its name.
template <class Signature>
struct Function {
  const char* name;
};

/// An operator runs in two calls. NAMEGetWorkspaceSize takes these parameters, and NAME queues the work.
template <class... Parameters>
struct Operator {
  using Plan = Status(Parameters..., uint64_t* workspace_bytes, aclOpExecutor**);
  using Launch = Status(void* workspace, uint64_t bytes, aclOpExecutor*, Handle stream);
  Function<Plan> plan;
  Function<Launch> launch;
};

#define UPSLOPE_CONSTANT(ours, theirs, value) inline constexpr int32_t ours = value
#define UPSLOPE_FUNCTION(name, ...) \
  inline constexpr Function<__VA_ARGS__> name { #name }
#define UPSLOPE_OPERATOR(name, ...)             \
  inline constexpr Operator<__VA_ARGS__> name { \
    {#name "GetWorkspaceSize"}, { #name }       \
  }

namespace cann {

UPSLOPE_CONSTANT(success, ACL_SUCCESS, 0);
UPSLOPE_CONSTANT(already_initialized, ACL_ERROR_REPEAT_INITIALIZE, 100002);
UPSLOPE_CONSTANT(out_of_memory, ACL_ERROR_RT_MEMORY_ALLOCATION, 207001);
UPSLOPE_CONSTANT(f32, ACL_FLOAT, 0);
UPSLOPE_CONSTANT(f16, ACL_FLOAT16, 1);
UPSLOPE_CONSTANT(i32, ACL_INT32, 3);
UPSLOPE_CONSTANT(i64, ACL_INT64, 9);
UPSLOPE_CONSTANT(i8, ACL_INT8, 2);
UPSLOPE_CONSTANT(u8, ACL_UINT8, 4);
UPSLOPE_CONSTANT(bf16, ACL_BF16, 27);
UPSLOPE_CONSTANT(fp8, ACL_FLOAT8_E4M3FN, 36);
UPSLOPE_CONSTANT(format_nd, ACL_FORMAT_ND, 2);
UPSLOPE_CONSTANT(format_fractal_nz, ACL_FORMAT_FRACTAL_NZ, 29);
UPSLOPE_CONSTANT(format_ncdhw, ACL_FORMAT_NCDHW, 30);
UPSLOPE_CONSTANT(format_ndhwc, ACL_FORMAT_NDHWC, 27);
UPSLOPE_CONSTANT(package_cann, ACL_PKG_NAME_CANN, 0);
UPSLOPE_CONSTANT(to_device, ACL_MEMCPY_HOST_TO_DEVICE, 1);
UPSLOPE_CONSTANT(to_host, ACL_MEMCPY_DEVICE_TO_HOST, 2);
UPSLOPE_CONSTANT(huge_pages_first, ACL_MEM_MALLOC_HUGE_FIRST, 0);
UPSLOPE_CONSTANT(hbm_memory, ACL_HBM_MEM, 1);
UPSLOPE_CONSTANT(event_sync, ACL_EVENT_SYNC, 1);
UPSLOPE_CONSTANT(event_stream_progress, ACL_EVENT_CAPTURE_STREAM_PROGRESS, 2);
UPSLOPE_CONSTANT(event_time_line, ACL_EVENT_TIME_LINE, 8);
UPSLOPE_CONSTANT(event_complete, ACL_EVENT_RECORDED_STATUS_COMPLETE, 1);
UPSLOPE_CONSTANT(overflow_mode_infnan, ACL_RT_OVERFLOW_MODE_INFNAN, 1);
UPSLOPE_CONSTANT(relaxed_capture, ACL_MODEL_RI_CAPTURE_MODE_RELAXED, 2);
UPSLOPE_CONSTANT(hccs_link, ACL_RT_DEVS_TOPOLOGY_HCCS, 1);
UPSLOPE_CONSTANT(invalid_argument, ACLNN_ERR_PARAM_INVALID, 161002);
UPSLOPE_CONSTANT(runtime_error, ACLNN_ERR_RUNTIME_ERROR, 361001);
UPSLOPE_CONSTANT(inner_error, ACLNN_ERR_INNER, 561000);
UPSLOPE_CONSTANT(kernel_not_found, ACLNN_ERR_INNER_FIND_KERNEL_ERROR, 561003);
UPSLOPE_CONSTANT(hccl_f16, HCCL_DATA_TYPE_FP16, 3);
UPSLOPE_CONSTANT(hccl_f32, HCCL_DATA_TYPE_FP32, 4);
UPSLOPE_CONSTANT(hccl_u8, HCCL_DATA_TYPE_UINT8, 7);
UPSLOPE_CONSTANT(hccl_bf16, HCCL_DATA_TYPE_BFP16, 11);
UPSLOPE_CONSTANT(hccl_sum, HCCL_REDUCE_SUM, 0);
UPSLOPE_CONSTANT(hccl_send, HCCL_SEND, 0);
UPSLOPE_CONSTANT(hccl_receive, HCCL_RECV, 1);

struct RootInfo {
  std::array<char, 4108> opaque;
};

struct PackageVersion {
  std::array<char, 128> whole;
  std::array<char, 384> parts;
};

struct SendRecvItem {
  Enum direction;
  void* data;
  uint64_t count;
  Enum type;
  uint32_t peer;
};

// NOLINTBEGIN(readability-identifier-naming)
UPSLOPE_FUNCTION(aclInit, Status(const char* config));
UPSLOPE_FUNCTION(aclFinalize, Status());
UPSLOPE_FUNCTION(aclsysGetCANNVersion, Status(Enum package, PackageVersion*));
UPSLOPE_FUNCTION(aclGetRecentErrMsg, const char*());
UPSLOPE_FUNCTION(aclrtGetDeviceCount, Status(uint32_t*));
UPSLOPE_FUNCTION(aclrtSetDevice, Status(int32_t));
UPSLOPE_FUNCTION(aclrtGetDevice, Status(int32_t*));
UPSLOPE_FUNCTION(aclrtResetDeviceForce, Status(int32_t));
UPSLOPE_FUNCTION(aclrtGetCurrentContext, Status(Handle*));
UPSLOPE_FUNCTION(aclrtSetCurrentContext, Status(Handle));
UPSLOPE_FUNCTION(aclrtGetSocName, const char*());
UPSLOPE_FUNCTION(aclrtGetDevicesTopo, Status(uint32_t device, uint32_t other, uint64_t* links));
UPSLOPE_FUNCTION(aclrtSetDeviceSatMode, Status(Enum));
UPSLOPE_FUNCTION(aclrtSynchronizeDevice, Status());
UPSLOPE_FUNCTION(aclrtDeviceTaskAbort, Status(int32_t device, uint32_t milliseconds));

UPSLOPE_FUNCTION(aclrtCreateStream, Status(Handle*));
UPSLOPE_FUNCTION(aclrtDestroyStream, Status(Handle));
UPSLOPE_FUNCTION(aclrtSynchronizeStream, Status(Handle));
UPSLOPE_FUNCTION(aclrtStreamWaitEvent, Status(Handle stream, Handle event));
UPSLOPE_FUNCTION(aclrtCreateEventExWithFlag, Status(Handle*, uint32_t));
UPSLOPE_FUNCTION(aclrtRecordEvent, Status(Handle event, Handle stream));
UPSLOPE_FUNCTION(aclrtQueryEventStatus, Status(Handle, Enum*));
UPSLOPE_FUNCTION(aclrtSynchronizeEvent, Status(Handle));
UPSLOPE_FUNCTION(aclrtEventElapsedTime, Status(float* milliseconds, Handle start, Handle end));
UPSLOPE_FUNCTION(aclrtDestroyEvent, Status(Handle));

UPSLOPE_FUNCTION(aclmdlRICaptureBegin, Status(Handle stream, Enum mode));
UPSLOPE_FUNCTION(aclmdlRICaptureEnd, Status(Handle stream, Handle* graph));
UPSLOPE_FUNCTION(aclmdlRIExecuteAsync, Status(Handle graph, Handle stream));
UPSLOPE_FUNCTION(aclmdlRIDestroy, Status(Handle));

UPSLOPE_FUNCTION(aclrtMalloc, Status(void**, size_t, Enum policy));
UPSLOPE_FUNCTION(aclrtFree, Status(void*));
UPSLOPE_FUNCTION(aclrtMallocHost, Status(void**, size_t));
UPSLOPE_FUNCTION(aclrtFreeHost, Status(void*));
UPSLOPE_FUNCTION(aclrtGetMemInfo, Status(Enum, size_t* free, size_t* total));
UPSLOPE_FUNCTION(aclrtMemcpyAsync, Status(void* to, size_t room, const void* from, size_t bytes, Enum, Handle));

UPSLOPE_FUNCTION(aclCreateTensor,
                 aclTensor*(const int64_t* sizes, uint64_t rank, Enum type, const int64_t* strides, int64_t offset,
                            Enum format, const int64_t* storage_sizes, uint64_t storage_rank, void* storage));
UPSLOPE_FUNCTION(aclCreateScalar, aclScalar*(void*, Enum type));
UPSLOPE_FUNCTION(aclCreateIntArray, aclIntArray*(const int64_t*, uint64_t));
UPSLOPE_FUNCTION(aclCreateBoolArray, aclBoolArray*(const bool*, uint64_t));
UPSLOPE_FUNCTION(aclDestroyBoolArray, Status(const aclBoolArray*));
UPSLOPE_FUNCTION(aclDestroyTensor, Status(const aclTensor*));
UPSLOPE_FUNCTION(aclDestroyScalar, Status(const aclScalar*));
UPSLOPE_FUNCTION(aclDestroyIntArray, Status(const aclIntArray*));
UPSLOPE_FUNCTION(aclCreateTensorList, aclTensorList*(const aclTensor* const*, uint64_t));
UPSLOPE_FUNCTION(aclDestroyTensorList, Status(const aclTensorList*));  // also destroys the list's tensors
UPSLOPE_FUNCTION(aclSetAclOpExecutorRepeatable, Status(aclOpExecutor*));
UPSLOPE_FUNCTION(aclDestroyAclOpExecutor, Status(aclOpExecutor*));

// The last two parameters of each collective are the communicator and the stream.
UPSLOPE_FUNCTION(HcclGetRootInfo, Status(RootInfo*));
UPSLOPE_FUNCTION(HcclCommInitRootInfo, Status(uint32_t ranks, const RootInfo*, uint32_t rank, Handle*));
UPSLOPE_FUNCTION(HcclCommDestroy, Status(Handle));
UPSLOPE_FUNCTION(HcclGetCommName, Status(Handle, char*));
UPSLOPE_FUNCTION(HcclAllReduce, Status(void* from, void* to, uint64_t count, Enum type, Enum op, Handle, Handle));
UPSLOPE_FUNCTION(HcclReduceScatter, Status(void* from, void* to, uint64_t share, Enum type, Enum op, Handle, Handle));
UPSLOPE_FUNCTION(HcclAllGather, Status(void* from, void* to, uint64_t share, Enum type, Handle, Handle));
UPSLOPE_FUNCTION(HcclBroadcast, Status(void*, uint64_t count, Enum type, uint32_t root, Handle, Handle));
UPSLOPE_FUNCTION(HcclAlltoAllV, Status(const void* from, const void* counts, const void* offsets, Enum type,
                                       const void* to, const void*, const void*, Enum, Handle, Handle));
UPSLOPE_FUNCTION(HcclBatchSendRecv, Status(SendRecvItem*, uint32_t count, Handle, Handle));

using In = const aclTensor*;
using Out = aclTensor*;
using List = const aclTensorList*;
using Scalar = const aclScalar*;
using Ints = const aclIntArray*;
using Bools = const aclBoolArray*;
using CubeMath = int8_t;
inline constexpr CubeMath keep_dtype = 0;
inline constexpr CubeMath allow_hf32 = 1;

UPSLOPE_OPERATOR(aclnnInplaceCopy, Out, In);
UPSLOPE_OPERATOR(aclnnInplaceFillScalar, Out, Scalar);
UPSLOPE_OPERATOR(aclnnAdd, In, In, Scalar, Out);
UPSLOPE_OPERATOR(aclnnSub, In, In, Scalar, Out);
UPSLOPE_OPERATOR(aclnnMul, In, In, Out);
UPSLOPE_OPERATOR(aclnnDiv, In, In, Out);
UPSLOPE_OPERATOR(aclnnAdds, In, Scalar, Scalar, Out);
UPSLOPE_OPERATOR(aclnnMuls, In, Scalar, Out);
UPSLOPE_OPERATOR(aclnnAddcmul, In, In, In, Scalar, Out);
UPSLOPE_OPERATOR(aclnnClamp, In, Scalar, Scalar, Out);
UPSLOPE_OPERATOR(aclnnExp, In, Out);
UPSLOPE_OPERATOR(aclnnLog, In, Out);
UPSLOPE_OPERATOR(aclnnRsqrt, In, Out);
UPSLOPE_OPERATOR(aclnnSqrt, In, Out);
UPSLOPE_OPERATOR(aclnnTanh, In, Out);
UPSLOPE_OPERATOR(aclnnErf, In, Out);
UPSLOPE_OPERATOR(aclnnGtScalar, In, Scalar, Out);
UPSLOPE_OPERATOR(aclnnSilu, In, Out);
UPSLOPE_OPERATOR(aclnnGeluV2, In, int64_t, Out);
UPSLOPE_OPERATOR(aclnnReduceSum, In, Ints, bool, Enum, Out);
UPSLOPE_OPERATOR(aclnnAmax, In, Ints, bool, Out);
UPSLOPE_OPERATOR(aclnnSort, In, bool, int64_t, bool, Out, Out);
UPSLOPE_OPERATOR(aclnnEmbedding, In, In, Out);
UPSLOPE_OPERATOR(aclnnInplaceScatterValue, Out, int64_t, In, Scalar, int64_t);
UPSLOPE_OPERATOR(aclnnMm, In, In, Out, CubeMath);
UPSLOPE_OPERATOR(aclnnMatmulAllReduce, In, In, In, const char*, const char*, int64_t, int64_t, Out);
UPSLOPE_OPERATOR(aclnnAddmm, In, In, In, Scalar, Scalar, Out, CubeMath);
UPSLOPE_OPERATOR(aclnnMatmulWeightNz, In, In, Out, CubeMath);
UPSLOPE_OPERATOR(aclnnAddmmWeightNz, In, In, In, Scalar, Scalar, Out, CubeMath);
UPSLOPE_OPERATOR(aclnnBatchMatMul, In, In, Out, CubeMath);
UPSLOPE_OPERATOR(aclnnDynamicQuant, In, In, Out, Out);
UPSLOPE_OPERATOR(aclnnRotateQuant, In, In, In, int64_t, const char*, int64_t, double, bool, Out, Out);
UPSLOPE_OPERATOR(aclnnGroupedMatmulV4, List, List, List, List, List, List, List, List, In, List, List, List, int64_t,
                 int64_t, int64_t, int64_t, List, List, List);
UPSLOPE_OPERATOR(aclnnMoeTokenUnpermute, In, In, In, bool, Ints, Out);
UPSLOPE_OPERATOR(aclnnQuantMatmulV4, In, In, In, In, In, In, bool, bool, Out);
UPSLOPE_OPERATOR(aclnnQuantMatmulV5, In, In, In, In, In, In, In, In, In, bool, bool, int64_t, Out);
UPSLOPE_OPERATOR(aclnnQuantMatmulWeightNz, In, In, In, In, In, In, In, In, In, bool, bool, int64_t, Out);
UPSLOPE_OPERATOR(aclnnFusedQuantMatmul, In, In, In, In, In, In, In, In, In, In, const char*, int64_t, Out);
UPSLOPE_OPERATOR(aclnnFusedQuantMatmulWeightNz, In, In, In, In, In, In, In, In, In, In, const char*, int64_t, Out);
UPSLOPE_OPERATOR(aclnnConvolution, In, In, In, Ints, Ints, Ints, bool, Ints, int64_t, Out, CubeMath);
UPSLOPE_OPERATOR(aclnnLayerNorm, In, Ints, In, In, double, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnGroupNorm, In, In, In, int64_t, int64_t, int64_t, int64_t, double, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnGroupNormSiluV2, In, In, In, int64_t, double, bool, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnRmsNorm, In, In, double, Out, Out);
UPSLOPE_OPERATOR(aclnnAddRmsNorm, In, In, In, double, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnLayerNormBackward, In, In, Ints, In, In, In, In, Bools, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnRmsNormGrad, In, In, In, In, Out, Out);
UPSLOPE_OPERATOR(aclnnSwiGlu, In, int64_t, Out);
UPSLOPE_OPERATOR(aclnnSwiGluGrad, In, In, int64_t, Out);
UPSLOPE_OPERATOR(aclnnSiluBackward, In, In, Out);
UPSLOPE_OPERATOR(aclnnGeluBackwardV2, In, In, const char*, Out);
UPSLOPE_OPERATOR(aclnnSoftmax, In, int64_t, Out);
UPSLOPE_OPERATOR(aclnnSoftmaxBackward, In, In, int64_t, Out);
UPSLOPE_OPERATOR(aclnnApplyAdamWV2, Out, Out, Out, Out, In, In, float, float, float, float, float, bool, bool);
UPSLOPE_OPERATOR(aclnnFlashAttentionScoreGrad, In, In, In, In, In, In, In, In, In, In, In, In, Ints, double, double,
                 int64_t, int64_t, int64_t, const char*, int64_t, int64_t, Out, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnFlashAttentionVarLenScore, In, In, In, In, In, In, In, Ints, Ints, Ints, double, double, int64_t,
                 int64_t, int64_t, const char*, int64_t, int64_t, Out, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnFlashAttentionUnpaddingScoreGrad, In, In, In, In, In, In, In, In, In, In, In, In, Ints, Ints,
                 Ints, double, double, int64_t, int64_t, int64_t, const char*, int64_t, int64_t, Out, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnRotaryPositionEmbedding, In, In, In, int64_t, Out);
UPSLOPE_OPERATOR(aclnnFlashAttentionScore, In, In, In, In, In, In, In, Ints, double, double, int64_t, int64_t, int64_t,
                 const char*, int64_t, int64_t, Out, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnFusedInferAttentionScoreV2, In, List, List, In, In, Ints, Ints, In, In, In, In, In, In, In, In,
                 In, In, In, In, In, In, In, In, Ints, int64_t, double, int64_t, int64_t, const char*, int64_t, int64_t,
                 int64_t, int64_t, int64_t, bool, int64_t, int64_t, Out, Out);
UPSLOPE_OPERATOR(aclnnBlockSparseAttention, In, In, In, In, In, Ints, Ints, Ints, In, const char*, const char*, int64_t,
                 int64_t, double, int64_t, int64_t, int64_t, int64_t, int64_t, Out, Out);

// These two operators come from the mindiesd package, not from CANN.
UPSLOPE_OPERATOR(aclnnLaPreprocess, In, In, In, int64_t, Out, Out, Out);
UPSLOPE_OPERATOR(aclnnLaserAttention, In, In, In, In, In, In, double, int64_t, const char*, double, int64_t, int64_t,
                 bool, Out, Out);
// NOLINTEND(readability-identifier-naming)

}  // namespace cann
}  // namespace upslope::ascend

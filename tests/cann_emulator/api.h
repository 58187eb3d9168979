#pragma once

// The part of CANN's C interface that is emulated. `make check-cann` compares it with the vendor's headers.

#include <cstddef>
#include <cstdint>

using aclError = int;
using aclnnStatus = int32_t;
using aclrtContext = void*;
using aclrtStream = void*;
using aclrtEvent = void*;
using aclmdlRI = void*;
struct aclTensor;
struct aclTensorList;
struct aclScalar;
struct aclIntArray;
struct aclBoolArray;
struct aclOpExecutor;

enum aclDataType : int32_t {
  ACL_FLOAT = 0,
  ACL_FLOAT16 = 1,
  ACL_INT8 = 2,
  ACL_INT32 = 3,
  ACL_UINT8 = 4,
  ACL_INT64 = 9,
  ACL_DOUBLE = 11,
  ACL_BF16 = 27,
  ACL_FLOAT8_E4M3FN = 36,
};
enum aclFormat : int32_t {
  ACL_FORMAT_NCHW = 0,
  ACL_FORMAT_ND = 2,
  ACL_FORMAT_NDHWC = 27,
  ACL_FORMAT_FRACTAL_NZ = 29,
  ACL_FORMAT_NCDHW = 30,
  ACL_FORMAT_NCL = 47,
};
enum aclrtMemcpyKind : int32_t {
  ACL_MEMCPY_HOST_TO_HOST,
  ACL_MEMCPY_HOST_TO_DEVICE,
  ACL_MEMCPY_DEVICE_TO_HOST,
  ACL_MEMCPY_DEVICE_TO_DEVICE,
};
enum aclrtMemMallocPolicy : int32_t { ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY, ACL_MEM_MALLOC_NORMAL_ONLY };
enum aclrtMemAttr : int32_t { ACL_DDR_MEM, ACL_HBM_MEM };
enum aclrtFloatOverflowMode : int32_t { ACL_RT_OVERFLOW_MODE_SATURATION, ACL_RT_OVERFLOW_MODE_INFNAN };
enum aclrtEventRecordedStatus : int32_t { ACL_EVENT_RECORDED_STATUS_NOT_READY, ACL_EVENT_RECORDED_STATUS_COMPLETE };
enum aclmdlRICaptureMode : int32_t {
  ACL_MODEL_RI_CAPTURE_MODE_GLOBAL,
  ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL,
  ACL_MODEL_RI_CAPTURE_MODE_RELAXED,
};
enum aclCANNPackageName : int32_t { ACL_PKG_NAME_CANN };

struct aclCANNPackageVersion;

extern "C" {

aclError aclInit(const char* config);
aclError aclFinalize();
aclError aclsysGetCANNVersion(aclCANNPackageName package, aclCANNPackageVersion* version);
aclError aclrtGetDeviceCount(uint32_t* count);
aclError aclrtSetDevice(int32_t device);
aclError aclrtResetDevice(int32_t device);
aclError aclrtResetDeviceForce(int32_t device);
aclError aclrtGetCurrentContext(aclrtContext* context);
aclError aclrtSetCurrentContext(aclrtContext context);
aclError aclrtGetDevice(int32_t* device);
aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode);
aclError aclrtGetDevicesTopo(uint32_t device, uint32_t other, uint64_t* links);
const char* aclrtGetSocName();
const char* aclGetRecentErrMsg();

aclError aclrtCreateStream(aclrtStream* stream);
aclError aclrtDestroyStream(aclrtStream stream);
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtSynchronizeDevice();
aclError aclrtDeviceTaskAbort(int32_t device, uint32_t milliseconds);

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flags);
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
aclError aclrtSynchronizeEvent(aclrtEvent event);
aclError aclrtDestroyEvent(aclrtEvent event);
aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status);
aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end);

aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtFree(void* address);
aclError aclrtMallocHost(void** address, size_t size);
aclError aclrtFreeHost(void* address);
aclError aclrtGetMemInfo(aclrtMemAttr attribute, size_t* available, size_t* total);
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind);
aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind,
                          aclrtStream stream);
aclError aclrtMemsetAsync(void* to, size_t room, int32_t value, size_t size, aclrtStream stream);

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode);
aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph);
aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream);
aclError aclmdlRIDestroy(aclmdlRI graph);

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType type, const int64_t* strides,
                           int64_t offset, aclFormat format, const int64_t* storage_shape, uint64_t storage_rank,
                           void* data);
aclScalar* aclCreateScalar(void* value, aclDataType type);
aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count);
aclBoolArray* aclCreateBoolArray(const bool* values, uint64_t count);
aclnnStatus aclDestroyBoolArray(const aclBoolArray* array);
aclnnStatus aclDestroyTensor(const aclTensor* tensor);
aclnnStatus aclDestroyScalar(const aclScalar* scalar);
aclnnStatus aclDestroyIntArray(const aclIntArray* array);
aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count);
aclnnStatus aclDestroyTensorList(const aclTensorList* list);
aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

// Declares an operator's two phases, given the parameters that are its own.
#define CANN_OPERATOR(name, ...)                                                             \
  aclnnStatus name##GetWorkspaceSize(__VA_ARGS__, uint64_t* size, aclOpExecutor** executor); \
  aclnnStatus name(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream)

// NOLINTBEGIN(readability-identifier-naming): this folder's settings do not reach names that a macro pastes
CANN_OPERATOR(aclnnInplaceCopy, aclTensor* self, const aclTensor* source);
CANN_OPERATOR(aclnnInplaceFillScalar, aclTensor* self, const aclScalar* value);
CANN_OPERATOR(aclnnAdd, const aclTensor* self, const aclTensor* other, const aclScalar* alpha, aclTensor* out);
CANN_OPERATOR(aclnnSub, const aclTensor* self, const aclTensor* other, const aclScalar* alpha, aclTensor* out);
CANN_OPERATOR(aclnnMul, const aclTensor* self, const aclTensor* other, aclTensor* out);
CANN_OPERATOR(aclnnDiv, const aclTensor* self, const aclTensor* other, aclTensor* out);
CANN_OPERATOR(aclnnAdds, const aclTensor* self, const aclScalar* other, const aclScalar* alpha, aclTensor* out);
CANN_OPERATOR(aclnnMuls, const aclTensor* self, const aclScalar* other, aclTensor* out);
CANN_OPERATOR(aclnnAddcmul, const aclTensor* self, const aclTensor* tensor1, const aclTensor* tensor2,
              const aclScalar* value, aclTensor* out);
CANN_OPERATOR(aclnnClamp, const aclTensor* self, const aclScalar* low, const aclScalar* high, aclTensor* out);
CANN_OPERATOR(aclnnExp, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnLog, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnSqrt, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnTanh, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnErf, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnGtScalar, const aclTensor* self, const aclScalar* other, aclTensor* out);
CANN_OPERATOR(aclnnRsqrt, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnReduceSum, const aclTensor* self, const aclIntArray* axes, bool keep, aclDataType type,
              aclTensor* out);
CANN_OPERATOR(aclnnAmax, const aclTensor* self, const aclIntArray* axes, bool keep, aclTensor* out);
CANN_OPERATOR(aclnnLogSumExp, const aclTensor* self, const aclIntArray* axes, bool keep, aclTensor* out);
CANN_OPERATOR(aclnnSort, const aclTensor* self, bool stable, int64_t axis, bool descending, aclTensor* values,
              aclTensor* indices);

CANN_OPERATOR(aclnnSilu, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnGeluV2, const aclTensor* self, int64_t approximate, aclTensor* out);
CANN_OPERATOR(aclnnSoftmax, const aclTensor* self, int64_t axis, aclTensor* out);
CANN_OPERATOR(aclnnEmbedding, const aclTensor* weight, const aclTensor* indices, const aclTensor* out);
CANN_OPERATOR(aclnnMm, const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t math);
CANN_OPERATOR(aclnnMatmulAllReduce, const aclTensor* x1, const aclTensor* x2, const aclTensor* bias, const char* group,
              const char* reduction, int64_t turns, int64_t stream_mode, const aclTensor* out);
CANN_OPERATOR(aclnnAddmm, const aclTensor* self, const aclTensor* mat1, const aclTensor* mat2, const aclScalar* beta,
              const aclScalar* alpha, aclTensor* out, int8_t math);
CANN_OPERATOR(aclnnBatchMatMul, const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t math);
CANN_OPERATOR(aclnnDynamicQuant, const aclTensor* input, const aclTensor* smoothing, const aclTensor* out,
              const aclTensor* scale);
CANN_OPERATOR(aclnnGroupedMatmulV4, const aclTensorList* x, const aclTensorList* weight, const aclTensorList* bias,
              const aclTensorList* scale, const aclTensorList* offset, const aclTensorList* antiquant_scale,
              const aclTensorList* antiquant_offset, const aclTensorList* token_scale, const aclTensor* group_list,
              const aclTensorList* activation_input, const aclTensorList* activation_scale,
              const aclTensorList* activation_offset, int64_t split_item, int64_t group_type, int64_t group_list_type,
              int64_t activation, aclTensorList* out, aclTensorList* features, aclTensorList* out_scale);
CANN_OPERATOR(aclnnMoeTokenUnpermute, const aclTensor* tokens, const aclTensor* indices, const aclTensor* probs,
              bool padded, const aclIntArray* restore_shape, aclTensor* out);
CANN_OPERATOR(aclnnQuantMatmulWeightNz, const aclTensor* x1, const aclTensor* x2, const aclTensor* x1_scale,
              const aclTensor* x2_scale, const aclTensor* y_scale, const aclTensor* x1_offset,
              const aclTensor* x2_offset, const aclTensor* y_offset, const aclTensor* bias, bool transpose_x1,
              bool transpose_x2, int64_t group_size, aclTensor* out);
CANN_OPERATOR(aclnnInplaceScatterValue, aclTensor* self, int64_t axis, const aclTensor* index, const aclScalar* value,
              int64_t reduce);
CANN_OPERATOR(aclnnGroupNormSiluV2, const aclTensor* self, const aclTensor* gamma, const aclTensor* beta,
              int64_t groups, double epsilon, bool activates, aclTensor* out, aclTensor* mean, aclTensor* rstd);
CANN_OPERATOR(aclnnConvolution, const aclTensor* input, const aclTensor* weight, const aclTensor* bias,
              const aclIntArray* stride, const aclIntArray* padding, const aclIntArray* dilation, bool transposed,
              const aclIntArray* output_padding, int64_t groups, aclTensor* out, int8_t math);
CANN_OPERATOR(aclnnLayerNorm, const aclTensor* input, const aclIntArray* shape, const aclTensor* weight,
              const aclTensor* bias, double epsilon, aclTensor* out, aclTensor* mean, aclTensor* rstd);
CANN_OPERATOR(aclnnGroupNorm, const aclTensor* self, const aclTensor* gamma, const aclTensor* beta, int64_t batch,
              int64_t channels, int64_t pixels, int64_t groups, double epsilon, aclTensor* out, aclTensor* mean,
              aclTensor* rstd);
CANN_OPERATOR(aclnnRmsNorm, const aclTensor* input, const aclTensor* gamma, double epsilon, const aclTensor* out,
              const aclTensor* rstd);
CANN_OPERATOR(aclnnAddRmsNorm, const aclTensor* x1, const aclTensor* x2, const aclTensor* gamma, double epsilon,
              aclTensor* out, aclTensor* rstd, aclTensor* sum);
CANN_OPERATOR(aclnnLayerNormBackward, const aclTensor* gradient, const aclTensor* input, const aclIntArray* shape,
              const aclTensor* mean, const aclTensor* rstd, const aclTensor* weight, const aclTensor* bias,
              const aclBoolArray* wanted, aclTensor* dinput, aclTensor* dweight, aclTensor* dbias);
CANN_OPERATOR(aclnnRmsNormGrad, const aclTensor* gradient, const aclTensor* input, const aclTensor* rstd,
              const aclTensor* gamma, const aclTensor* dinput, const aclTensor* dgamma);
CANN_OPERATOR(aclnnSwiGlu, const aclTensor* input, int64_t axis, const aclTensor* out);
CANN_OPERATOR(aclnnSwiGluGrad, const aclTensor* gradient, const aclTensor* input, int64_t axis, const aclTensor* out);
CANN_OPERATOR(aclnnSiluBackward, const aclTensor* gradient, const aclTensor* self, aclTensor* out);
CANN_OPERATOR(aclnnGeluBackwardV2, const aclTensor* gradient, const aclTensor* self, char* approximate, aclTensor* out);
CANN_OPERATOR(aclnnSoftmaxBackward, const aclTensor* gradient, const aclTensor* output, int64_t axis, aclTensor* out);
CANN_OPERATOR(aclnnApplyAdamWV2, aclTensor* weight, aclTensor* mean, aclTensor* square, aclTensor* largest_square,
              const aclTensor* gradient, const aclTensor* step, float rate, float beta1, float beta2, float decay,
              float epsilon, bool amsgrad, bool maximize);
CANN_OPERATOR(aclnnFlashAttentionScoreGrad, const aclTensor* query, const aclTensor* key, const aclTensor* value,
              const aclTensor* gradient, const aclTensor* shift, const aclTensor* drop_mask,
              const aclTensor* padding_mask, const aclTensor* mask, const aclTensor* softmax_max,
              const aclTensor* softmax_sum, const aclTensor* softmax_in, const aclTensor* attention_in,
              const aclIntArray* prefix, double scale, double keep_probability, int64_t tokens_before,
              int64_t tokens_after, int64_t heads, char* layout, int64_t inner_precise, int64_t sparse_mode,
              const aclTensor* dquery, const aclTensor* dkey, const aclTensor* dvalue, const aclTensor* dshift);
CANN_OPERATOR(aclnnFlashAttentionVarLenScore, const aclTensor* query, const aclTensor* key, const aclTensor* value,
              const aclTensor* shift, const aclTensor* drop_mask, const aclTensor* padding_mask, const aclTensor* mask,
              const aclIntArray* prefix, const aclIntArray* query_ends, const aclIntArray* key_ends, double scale,
              double keep_probability, int64_t tokens_before, int64_t tokens_after, int64_t heads, char* layout,
              int64_t inner_precise, int64_t sparse_mode, const aclTensor* softmax_max, const aclTensor* softmax_sum,
              const aclTensor* softmax_out, const aclTensor* out);
CANN_OPERATOR(aclnnFlashAttentionUnpaddingScoreGrad, const aclTensor* query, const aclTensor* key,
              const aclTensor* value, const aclTensor* gradient, const aclTensor* shift, const aclTensor* drop_mask,
              const aclTensor* padding_mask, const aclTensor* mask, const aclTensor* softmax_max,
              const aclTensor* softmax_sum, const aclTensor* softmax_in, const aclTensor* attention_in,
              const aclIntArray* prefix, const aclIntArray* query_ends, const aclIntArray* key_ends, double scale,
              double keep_probability, int64_t tokens_before, int64_t tokens_after, int64_t heads, char* layout,
              int64_t inner_precise, int64_t sparse_mode, const aclTensor* dquery, const aclTensor* dkey,
              const aclTensor* dvalue, const aclTensor* dshift);
CANN_OPERATOR(aclnnFlashAttentionScore, const aclTensor* query, const aclTensor* key, const aclTensor* value,
              const aclTensor* shift, const aclTensor* drop_mask, const aclTensor* padding_mask, const aclTensor* mask,
              const aclIntArray* prefix, double scale, double keep_probability, int64_t tokens_before,
              int64_t tokens_after, int64_t heads, char* layout, int64_t inner_precise, int64_t sparse_mode,
              const aclTensor* softmax_max, const aclTensor* softmax_sum, const aclTensor* softmax_out,
              const aclTensor* out);
CANN_OPERATOR(aclnnFusedInferAttentionScoreV2, const aclTensor* query, const aclTensorList* key,
              const aclTensorList* value, const aclTensor* shift, const aclTensor* mask,
              const aclIntArray* query_lengths, const aclIntArray* key_lengths, const aclTensor* dequant_scale1,
              const aclTensor* quant_scale1, const aclTensor* dequant_scale2, const aclTensor* quant_scale2,
              const aclTensor* quant_offset2, const aclTensor* antiquant_scale, const aclTensor* antiquant_offset,
              const aclTensor* block_table, const aclTensor* query_padding, const aclTensor* key_padding,
              const aclTensor* key_scale, const aclTensor* key_offset, const aclTensor* value_scale,
              const aclTensor* value_offset, const aclTensor* key_prefix, const aclTensor* value_prefix,
              const aclIntArray* prefix_length, int64_t heads, double scale, int64_t tokens_before,
              int64_t tokens_after, char* layout, int64_t key_heads, int64_t sparse_mode, int64_t inner_precise,
              int64_t block_size, int64_t antiquant_mode, bool gives_log_sum_exp, int64_t key_mode, int64_t value_mode,
              const aclTensor* out, const aclTensor* log_sum_exp);

// Only in CANN 8.1, since later releases mark it for retirement.
CANN_OPERATOR(aclnnQuantMatmulV4, const aclTensor* x1, const aclTensor* x2, const aclTensor* scale,
              const aclTensor* offset, const aclTensor* token_scale, const aclTensor* bias, bool transpose_x1,
              bool transpose_x2, const aclTensor* out);

// In the mindiesd package.
CANN_OPERATOR(aclnnLaPreprocess, const aclTensor* query, const aclTensor* key, const aclTensor* value, int64_t multiple,
              const aclTensor* query_out, const aclTensor* key_out, const aclTensor* value_out);
CANN_OPERATOR(aclnnLaserAttention, const aclTensor* query, const aclTensor* key, const aclTensor* value,
              const aclTensor* mask, const aclTensor* alibi, const aclTensor* drop_mask, double scale, int64_t heads,
              char* layout, double keep_probability, int64_t tokens_before, int64_t tokens_after, bool is_precise,
              const aclTensor* log_sum_exp, const aclTensor* out);

// Not in CANN 8.1.
CANN_OPERATOR(aclnnAddmmWeightNz, const aclTensor* self, const aclTensor* mat1, const aclTensor* mat2,
              const aclScalar* beta, const aclScalar* alpha, aclTensor* out, int8_t math);
CANN_OPERATOR(aclnnMatmulWeightNz, const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t math);
CANN_OPERATOR(aclnnQuantMatmulV5, const aclTensor* x1, const aclTensor* x2, const aclTensor* x1_scale,
              const aclTensor* x2_scale, const aclTensor* y_scale, const aclTensor* x1_offset,
              const aclTensor* x2_offset, const aclTensor* y_offset, const aclTensor* bias, bool transpose_x1,
              bool transpose_x2, int64_t group_size, aclTensor* out);
CANN_OPERATOR(aclnnFusedQuantMatmul, const aclTensor* x1, const aclTensor* x2, const aclTensor* x1_scale,
              const aclTensor* x2_scale, const aclTensor* y_scale, const aclTensor* x1_offset,
              const aclTensor* x2_offset, const aclTensor* y_offset, const aclTensor* bias, const aclTensor* x3,
              const char* fused, int64_t group_size, aclTensor* out);
CANN_OPERATOR(aclnnFusedQuantMatmulWeightNz, const aclTensor* x1, const aclTensor* x2, const aclTensor* x1_scale,
              const aclTensor* x2_scale, const aclTensor* y_scale, const aclTensor* x1_offset,
              const aclTensor* x2_offset, const aclTensor* y_offset, const aclTensor* bias, const aclTensor* x3,
              const char* fused, int64_t group_size, aclTensor* out);
CANN_OPERATOR(aclnnBlockSparseAttention, const aclTensor* query, const aclTensor* key, const aclTensor* value,
              const aclTensor* blocks, const aclTensor* mask, const aclIntArray* block_shape,
              const aclIntArray* query_lengths, const aclIntArray* key_lengths, const aclTensor* block_table,
              char* query_layout, char* key_layout, int64_t key_heads, int64_t mask_type, double scale,
              int64_t inner_precise, int64_t block_size, int64_t tokens_before, int64_t tokens_after,
              int64_t gives_log_sum_exp, aclTensor* out, aclTensor* log_sum_exp);
CANN_OPERATOR(aclnnAdaLayerNorm, const aclTensor* input, const aclTensor* scale, const aclTensor* shift,
              const aclTensor* weight, const aclTensor* bias, double epsilon, aclTensor* out);
CANN_OPERATOR(aclnnRotaryPositionEmbedding, const aclTensor* input, const aclTensor* cos, const aclTensor* sin,
              int64_t mode, aclTensor* out);

// Only in CANN 9.1.
CANN_OPERATOR(aclnnRotateQuant, const aclTensor* input, const aclTensor* rotation, const aclTensor* alpha, int64_t axis,
              char* round_mode, int64_t scale_algorithm, double type_max, bool transposes, aclTensor* out,
              aclTensor* scale);
aclnnStatus aclnnAddLayerNormQuantV2(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream);
// NOLINTEND(readability-identifier-naming)

#undef CANN_OPERATOR
}

#pragma once

// The part of HCCL's C interface that is emulated. `make check-cann` compares it with the vendor's headers.

#include "cann_emulator/api.h"

using HcclComm = void*;

enum HcclResult : int32_t {
  HCCL_SUCCESS = 0,
  HCCL_E_PARA = 1,
  HCCL_E_PTR = 2,
  HCCL_E_MEMORY = 3,
  HCCL_E_NOT_SUPPORT = 5,
  HCCL_E_SYSCALL = 8,
  HCCL_E_TIMEOUT = 9,
  HCCL_E_RUNTIME = 15,
};
enum HcclDataType : int32_t {
  HCCL_DATA_TYPE_INT32 = 2,
  HCCL_DATA_TYPE_FP16 = 3,
  HCCL_DATA_TYPE_FP32 = 4,
  HCCL_DATA_TYPE_UINT8 = 7,
  HCCL_DATA_TYPE_BFP16 = 11,
};
enum HcclReduceOp : int32_t { HCCL_REDUCE_SUM, HCCL_REDUCE_PROD };
enum HcclSendRecvType : int32_t { HCCL_SEND, HCCL_RECV };

struct HcclRootInfo {
  char internal[4108];  // NOLINT(modernize-avoid-c-arrays)
};

struct HcclSendRecvItem {
  HcclSendRecvType sendRecvType;
  void* buf;
  uint64_t count;
  HcclDataType dataType;
  uint32_t remoteRank;
};

extern "C" {

HcclResult HcclGetRootInfo(HcclRootInfo* root);
HcclResult HcclCommInitRootInfo(uint32_t ranks, const HcclRootInfo* root, uint32_t rank, HcclComm* comm);
HcclResult HcclCommDestroy(HcclComm comm);
HcclResult HcclGetCommName(HcclComm comm, char* name);

HcclResult HcclAllReduce(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                         aclrtStream stream);
HcclResult HcclReduceScatter(void* from, void* to, uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                             aclrtStream stream);
HcclResult HcclAllGather(void* from, void* to, uint64_t count, HcclDataType type, HcclComm comm, aclrtStream stream);
HcclResult HcclBroadcast(void* data, uint64_t count, HcclDataType type, uint32_t root, HcclComm comm,
                         aclrtStream stream);
HcclResult HcclAlltoAllV(const void* from, const void* send_counts, const void* send_offsets, HcclDataType send_type,
                         const void* to, const void* receive_counts, const void* receive_offsets,
                         HcclDataType receive_type, HcclComm comm, aclrtStream stream);
HcclResult HcclSend(void* from, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm, aclrtStream stream);
HcclResult HcclRecv(void* to, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm, aclrtStream stream);
HcclResult HcclBatchSendRecv(HcclSendRecvItem* items, uint32_t count, HcclComm comm, aclrtStream stream);
}

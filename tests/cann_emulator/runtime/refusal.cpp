#include "cann_emulator/runtime/refusal.h"

namespace cann_emulator {

std::string text(std::string_view words) { return std::string(words); }

std::string text(const Shape& shape) {
  std::string list = "[";
  for (const int64_t size : shape) list.append(list.size() > 1 ? ", " : "").append(text(size));
  return list + "]";
}

std::string text(aclDataType type) {
  switch (type) {
    case ACL_FLOAT: return "float32";
    case ACL_FLOAT16: return "float16";
    case ACL_BF16: return "bfloat16";
    case ACL_FLOAT8_E4M3FN: return "float8_e4m3fn";
    case ACL_INT8: return "int8";
    case ACL_UINT8: return "uint8";
    case ACL_INT32: return "int32";
    case ACL_INT64: return "int64";
    case ACL_DOUBLE: return "float64";
  }
  return "type " + std::to_string(type);
}

}  // namespace cann_emulator

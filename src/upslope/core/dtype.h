#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace upslope {

enum class DType : uint8_t { f32, bf16, f16, i32 };

constexpr size_t size_of(DType dtype) { return dtype == DType::bf16 || dtype == DType::f16 ? 2 : 4; }

constexpr bool is_floating(DType dtype) { return dtype != DType::i32; }

/// The name that `--dtype` takes.
constexpr std::string_view format_as(DType dtype) {
  switch (dtype) {
    case DType::f32: return "fp32";
    case DType::bf16: return "bf16";
    case DType::f16: return "fp16";
    case DType::i32: return "int32";
  }
  return {};
}

}  // namespace upslope

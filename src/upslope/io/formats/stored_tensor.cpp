#include "upslope/io/formats/stored_tensor.h"

#include <algorithm>
#include <cstring>

#include "upslope/core/decode.h"
#include "upslope/core/error.h"

namespace upslope {
namespace {

template <class T>
using ByType = std::map<std::string_view, T>;

const ByType<DType>& plain_types() {
  static const ByType<DType> all{{"F32", DType::f32}, {"BF16", DType::bf16}, {"F16", DType::f16}};
  return all;
}

const ByType<Encoding>& packed_types() {
  static const ByType<Encoding> all{{"F8_E4M3", Encoding::fp8_e4m3}, {"F8_E5M2", Encoding::fp8_e5m2},
                                    {"Q8_0", Encoding::q8_0},        {"Q4_0", Encoding::q4_0},
                                    {"Q4_K", Encoding::q4_k},        {"Q5_K", Encoding::q5_k},
                                    {"Q6_K", Encoding::q6_k}};
  return all;
}

const ByType<int64_t>& other_sizes() {
  static const ByType<int64_t> all{{"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E8M0", 1}, {"U16", 2}, {"I16", 2},
                                   {"U32", 4},  {"I32", 4}, {"U64", 8}, {"I64", 8},     {"F64", 8}};
  return all;
}

[[noreturn]] void refuse(const StoredTensor& tensor) {
  throw InputError(
      "{}: {} is {} {}, but Upslope reads arrays of F32, BF16, F16, fp8, Q8_0, Q4_0, Q4_K, Q5_K and Q6_K. Use a file "
      "in one of those",
      tensor.file, quote(tensor.name), tensor.dtype, tensor.shape);
}

template <class T, class Convert = std::identity>
std::vector<float> converted(const std::byte* data, int64_t count, const Convert& convert = {}) {
  std::vector<float> values(static_cast<size_t>(count));
  for (size_t i = 0; i < values.size(); ++i) {
    T stored{};
    std::memcpy(&stored, data + (i * sizeof(T)), sizeof(T));
    values[i] = static_cast<float>(convert(stored));
  }
  return values;
}

/// The first `count` values as they lie in the file.
std::vector<float> decoded(const StoredTensor& tensor, int64_t count) {
  const auto from_bf16 = [](uint32_t bits) { return std::bit_cast<float>(bits << 16); };
  if (tensor.dtype == "F32") return converted<float>(tensor.data, count);
  if (tensor.dtype == "F64") return converted<double>(tensor.data, count);
  if (tensor.dtype == "BF16") return converted<uint16_t>(tensor.data, count, from_bf16);
  if (tensor.dtype == "F16") return converted<uint16_t>(tensor.data, count, decode::from_half);
  if (tensor.dtype == "I32") return converted<int32_t>(tensor.data, count);
  if (tensor.dtype == "I64") return converted<int64_t>(tensor.data, count);
  if (!packed_types().contains(tensor.dtype)) refuse(tensor);
  std::vector<float> values(static_cast<size_t>(count));
  decode::run(packed_types().at(tensor.dtype), reinterpret_cast<const uint8_t*>(tensor.data), count, values.data());
  return values;
}

std::vector<float> gathered(const StoredTensor& tensor) {
  const auto place_of = [&](int64_t index) {
    int64_t place = 0;
    for (int axis = tensor.shape.rank() - 1; axis >= 0; --axis) {
      place += index % tensor.shape[axis] * tensor.strides[axis];
      index /= tensor.shape[axis];
    }
    return place;
  };
  const std::vector<float> stored = decoded(tensor, place_of(tensor.shape.count() - 1) + 1);
  std::vector<float> values(static_cast<size_t>(tensor.shape.count()));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = stored[place_of(i)];
  return values;
}

std::vector<float> unscaled(const StoredTensor& tensor) {
  if (tensor.shape.count() == 0) refuse(tensor);
  return tensor.strides.rank() == 0 ? decoded(tensor, tensor.shape.count()) : gathered(tensor);
}

}  // namespace

Weight StoredTensor::weight(const Shape& as) const {
  const auto plain = plain_types().find(dtype);
  const auto packed = packed_types().find(dtype);
  if (shape.count() == 0 || (plain == plain_types().end() && packed == packed_types().end() && dtype != "F64"))
    refuse(*this);
  require(as.count() == shape.count(), "the tensor {} cannot become {}", shape, as);
  if (strides.rank() > 0) return {as, values()};

  std::vector<float> scales = scale ? unscaled(*scale) : std::vector<float>();
  if (std::ranges::all_of(scales, [](float factor) { return factor == 1; })) scales.clear();
  if (plain != plain_types().end() && scales.empty()) return {{as, plain->second}, data, memory};
  if (packed != packed_types().end() && as.without(0).count() % block_size(packed->second).values == 0 &&
      (scales.size() <= 1 || std::ssize(scales) == as[0])) {
    return {as, packed->second, data, memory, std::move(scales)};
  }
  return {as, values()};
}

std::vector<float> StoredTensor::values() const {
  std::vector<float> all = unscaled(*this);
  if (!scale) return all;
  const std::vector<float> scales = unscaled(*scale);
  for (size_t i = 0; i < all.size(); ++i) all[i] *= scales[i / (all.size() / scales.size())];
  return all;
}

BlockSize block_of(std::string_view dtype) {
  if (plain_types().contains(dtype)) return {1, static_cast<int64_t>(size_of(plain_types().at(dtype)))};
  if (packed_types().contains(dtype)) return block_size(packed_types().at(dtype));
  return other_sizes().contains(dtype) ? BlockSize{1, other_sizes().at(dtype)} : BlockSize{0, 0};
}

std::string quote(std::string_view name) {
  constexpr size_t longest = 120;
  return fmt::format("{:?}{}", name.substr(0, longest), name.size() > longest ? "..." : "");
}

}  // namespace upslope

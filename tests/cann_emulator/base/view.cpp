// Element types, and moving a strided view's elements to and from plain vectors.

#include "cann_emulator/base/view.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace cann_emulator {
namespace {

struct BFloat16 {
  uint16_t bits;

  static BFloat16 from(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = std::isnan(value) ? wide | 0x400000U : wide + 0x7FFFU + ((wide >> 16U) & 1U);
    return {static_cast<uint16_t>(rounded >> 16U)};
  }
  float value() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }
};

struct Float16 {
  uint16_t bits;

  static Float16 from(float value) {
    const auto wide = std::bit_cast<uint32_t>(std::abs(value));
    uint32_t narrow = std::isnan(value) ? 0x7E00U : 0x7C00U;
    if (std::abs(value) < 0x1p-14F) {
      narrow = static_cast<uint32_t>(std::nearbyint(std::abs(value) * 0x1p24F));
    } else if (std::abs(value) < 65520.0F) {
      narrow = (wide - (112U << 23U) + 0xFFFU + ((wide >> 13U) & 1U)) >> 13U;
    }
    return {static_cast<uint16_t>(narrow | (std::signbit(value) ? 0x8000U : 0U))};
  }
  float value() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const uint32_t bias = magnitude >= 0x7C00U ? 224U : 112U;
    const float size = magnitude < 0x400U ? static_cast<float>(magnitude) * 0x1p-24F
                                          : std::bit_cast<float>((magnitude << 13U) + (bias << 23U));
    return bits == magnitude ? size : -size;
  }
};

/// E4M3, which has no infinity.
struct Float8 {
  uint8_t bits;

  static Float8 from(float value) {
    const float size = std::abs(value);
    int narrow = 0x7F;
    if (size <= 464) {
      const int exponent = std::ilogb(std::max(size, 0x1p-6F));
      narrow = (exponent + 6) * 8 + static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
    }
    return {static_cast<uint8_t>(narrow + (std::signbit(value) ? 0x80 : 0))};
  }
  float value() const {
    const int magnitude = bits % 0x80;
    const int steps = magnitude < 8 ? magnitude : 8 + magnitude % 8;
    const float size = magnitude == 0x7F ? NAN : std::ldexp(static_cast<float>(steps), std::max(magnitude / 8, 1) - 10);
    return bits < 0x80 ? size : -size;
  }
};

template <class T, class Stored>
T decode(Stored element) {
  if constexpr (std::is_class_v<Stored>) {
    return element.value();
  } else {
    return static_cast<T>(element);
  }
}

template <class Stored, class T>
Stored encode(T value) {
  if constexpr (std::is_class_v<Stored>) {
    return Stored::from(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<Stored>) {
    using Limits = std::numeric_limits<Stored>;
    const bool fits = value >= static_cast<T>(Limits::min()) && value < static_cast<T>(Limits::max()) + 1;
    return fits ? static_cast<Stored>(value) : Limits::min();
  } else {
    return static_cast<Stored>(value);
  }
}

template <class Visitor>
void with_type(aclDataType type, const Visitor& visit) {
  switch (type) {
    case ACL_FLOAT16: return visit(Float16{});
    case ACL_BF16: return visit(BFloat16{});
    case ACL_FLOAT8_E4M3FN: return visit(Float8{});
    case ACL_INT8: return visit(int8_t{});
    case ACL_UINT8: return visit(uint8_t{});
    case ACL_INT32: return visit(int32_t{});
    case ACL_INT64: return visit(int64_t{});
    case ACL_DOUBLE: return visit(double{});
    default: return visit(float{});
  }
}

/// Visits runs of evenly spaced elements in row-major order: (position in that order, offset, length, stride).
void for_each_run(const View& view, const std::function<void(int64_t, int64_t, int64_t, int64_t)>& visit) {
  int64_t outer = view.rank();
  int64_t length = 1;
  int64_t stride = 1;
  for (; outer > 0; --outer) {
    if (length == 1) stride = view.strides[outer - 1];
    if (view.shape[outer - 1] != 1 && view.strides[outer - 1] != stride * length) break;
    length *= view.shape[outer - 1];
  }
  Shape index(outer);
  int64_t offset = view.offset;
  for (int64_t position = 0, count = view.count(); position < count; position += length) {
    visit(position, offset, length, stride);
    for (int64_t axis = outer - 1; axis >= 0; --axis) {
      offset += view.strides[axis];
      if (++index[axis] < view.shape[axis]) break;
      offset -= view.strides[axis] * view.shape[axis];
      index[axis] = 0;
    }
  }
}

}  // namespace

int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int64_t axis = std::ssize(shape) - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

int64_t View::count() const { return product(shape); }

int64_t View::bytes() const { return count() * static_cast<int64_t>(size_of(type)); }

bool View::is_contiguous() const {
  const Shape dense = contiguous_strides(shape);
  for (int64_t axis = 0; axis < rank(); ++axis)
    if (shape[axis] != 1 && strides[axis] != dense[axis]) return count() == 0;
  return true;
}

View View::permuted(const Shape& order) const {
  View view = *this;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    view.shape[axis] = shape[order[axis]];
    view.strides[axis] = strides[order[axis]];
  }
  return view;
}

View View::transposed(int64_t a, int64_t b) const {
  View view = *this;
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

View View::expanded(const Shape& target) const {
  View view = *this;
  view.shape = target;
  view.strides = Shape(target.size());
  for (int64_t axis = 0; axis < rank(); ++axis)
    if (shape[axis] != 1) view.strides[view.rank() - rank() + axis] = strides[axis];
  return view;
}

size_t size_of(aclDataType type) {
  if (type == ACL_INT8 || type == ACL_UINT8 || type == ACL_FLOAT8_E4M3FN) return 1;
  if (type == ACL_FLOAT16 || type == ACL_BF16) return 2;
  if (type == ACL_FLOAT || type == ACL_INT32) return 4;
  return type == ACL_INT64 || type == ACL_DOUBLE ? 8 : 0;
}

aclDataType promote(aclDataType a, aclDataType b) {
  if (a == b) return a;
  if (is_integer(a)) return is_integer(b) ? ACL_INT64 : b;
  return is_integer(b) ? a : ACL_FLOAT;
}

template <class T>
std::vector<T> read(const View& view) {
  std::vector<T> values(view.count());
  with_type(view.type, [&]<class Stored>(Stored) {
    const auto* elements = reinterpret_cast<const Stored*>(view.place.bytes());
    for_each_run(view, [&](int64_t position, int64_t offset, int64_t length, int64_t stride) {
      for (int64_t i = 0; i < length; ++i) values[position + i] = decode<T>(elements[offset + i * stride]);
    });
  });
  return values;
}

template <class T>
void write(const View& view, const std::vector<T>& values) {
  with_type(view.type, [&]<class Stored>(Stored) {
    auto* elements = reinterpret_cast<Stored*>(view.place.bytes());
    for_each_run(view, [&](int64_t position, int64_t offset, int64_t length, int64_t stride) {
      for (int64_t i = 0; i < length; ++i) elements[offset + i * stride] = encode<Stored>(values[position + i]);
    });
  });
}

template <class T>
void round_to(aclDataType type, std::vector<T>& values) {
  with_type(type, [&]<class Stored>(Stored) {
    for (T& value : values) value = decode<T>(encode<Stored>(value));
  });
}

double load(const void* element, aclDataType type) {
  double value = 0;
  with_type(type, [&](auto stored) {
    std::memcpy(&stored, element, sizeof stored);
    value = decode<double>(stored);
  });
  return value;
}

template std::vector<float> read(const View&);
template std::vector<double> read(const View&);
template void write(const View&, const std::vector<float>&);
template void write(const View&, const std::vector<double>&);
template void round_to(aclDataType, std::vector<float>&);
template void round_to(aclDataType, std::vector<double>&);

}  // namespace cann_emulator

#include "cpu/runs.h"

#include <algorithm>
#include <array>

#include "cpu/vector_math.h"
#include "upslope/core/cancellation.h"

namespace upslope::cpu {
namespace {

constexpr int64_t staged = 256;

template <class From, class To>
void move_elements(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t n) {
  if (from_stride == 1 && to_stride == 1) {
    std::copy_n(from, n, to);
  } else {
    for (int64_t i = 0; i < n; ++i) to[i * to_stride] = static_cast<To>(from[i * from_stride]);
  }
}

}  // namespace

Run::Run(const Tensor& tensor, int64_t start, int64_t length, int64_t stride)
    : data_(tensor.data<std::byte>() + (start * static_cast<int64_t>(size_of(tensor.dtype())))),
      dtype_(tensor.dtype()),
      length_(length),
      stride_(stride) {}

const float* Run::read(float* buffer) const {
  if (is_plain()) return static_cast<const float*>(data_);
  const auto* halves = static_cast<const uint16_t*>(data_);
  if (dtype_ == DType::f32) {
    move_elements(static_cast<const float*>(data_), stride_, buffer, 1, length_);
  } else if (dtype_ == DType::i32) {
    move_elements(static_cast<const int32_t*>(data_), stride_, buffer, 1, length_);
  } else if (dtype_ == DType::u8) {
    move_elements(static_cast<const uint8_t*>(data_), stride_, buffer, 1, length_);
  } else if (stride_ == 1) {
    math::widen(halves, dtype_, buffer, length_);
  } else {
    std::array<uint16_t, staged> stage;
    for (int64_t i = 0; i < length_; i += staged) {
      const int64_t n = std::min(staged, length_ - i);
      move_elements(halves + (i * stride_), stride_, stage.data(), 1, n);
      math::widen(stage.data(), dtype_, buffer + i, n);
    }
  }
  return buffer;
}

void Run::write(const float* values) const {
  auto* halves = static_cast<uint16_t*>(data_);
  if (dtype_ == DType::f32) {
    if (values != data_) move_elements(values, 1, static_cast<float*>(data_), stride_, length_);
  } else if (stride_ == 1) {
    math::narrow(values, dtype_, halves, length_);
  } else {
    std::array<uint16_t, staged> stage;
    for (int64_t i = 0; i < length_; i += staged) {
      const int64_t n = std::min(staged, length_ - i);
      math::narrow(values + i, dtype_, stage.data(), n);
      move_elements(stage.data(), 1, halves + (i * stride_), stride_, n);
    }
  }
}

void Run::copy_from(const Run& from) const {
  const auto move = [&]<class From, class To>(From /*from*/, To /*to*/) {
    move_elements(static_cast<const From*>(from.data_), from.stride_, static_cast<To*>(data_), stride_, length_);
  };
  if (size_of(dtype_) == sizeof(uint8_t)) {
    move(uint8_t{}, uint8_t{});
  } else if (size_of(dtype_) == sizeof(uint16_t)) {
    move(uint16_t{}, uint16_t{});
  } else {
    from.dtype_ == DType::u8 ? move(uint8_t{}, uint32_t{}) : move(uint32_t{}, uint32_t{});
  }
}

bool EarlyExit::is_wanted() {
  if (is_wanted_ || omp_get_thread_num() != 0) return is_wanted_;
  try {
    CancellationScope::poll();
  } catch (...) {
    reason_ = std::current_exception();
    is_wanted_ = true;
  }
  return is_wanted_;
}

}  // namespace upslope::cpu

#include "upslope/ops/fractal.h"

#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/core/expert_attributes.h"

namespace upslope {

Shape fractal_shape(const Shape& plain, DType dtype) {
  require(plain.rank() >= 2 && plain.rank() <= 4 && size_of(dtype) <= 2,
          "FRACTAL_NZ holds 8-bit or 16-bit matrices of 2 to 4 axes, not {} {}", dtype, plain);
  const int64_t strip = op::ExpertStack::strip_bytes / static_cast<int64_t>(size_of(dtype));
  Shape shape = plain.with(-2, divide_up(plain[-1], strip)).with(-1, divide_up(plain[-2], op::ExpertStack::block_rows));
  shape.push_back(op::ExpertStack::block_rows);
  shape.push_back(strip);
  return shape;
}

Tensor to_fractal(const Tensor& plain) {
  const Shape shape = fractal_shape(plain.shape(), plain.dtype());
  const Shape whole = plain.shape().with(-2, shape[-3] * shape[-2]).with(-1, shape[-4] * shape[-1]);
  Tensor padded = plain;
  if (whole != plain.shape()) {
    const int64_t words = whole[-1] * static_cast<int64_t>(size_of(plain.dtype())) / 4;
    padded = zeros({whole.with(-1, words), DType::f32}, plain.device()).reinterpret(plain.dtype());
    copy(plain, padded.narrow(-2, 0, plain.size(-2)).narrow(-1, 0, plain.size(-1)));
  }
  Tensor fractal({shape, plain.dtype()}, plain.device());
  copy(padded.unflatten(-1, {shape[-4], shape[-1]}).transpose(-3, -2), fractal.flatten(-3, -2));
  return fractal;
}

Tensor from_fractal(const Tensor& fractal, int64_t rows, int64_t columns) {
  require(fractal.rank() >= 4, "{} is not FRACTAL_NZ, which has 4 axes or more", fractal.shape());
  const Shape plain = fractal.shape().without(-1).without(-1).with(-2, rows).with(-1, columns);
  require(rows >= 0 && columns >= 0 && fractal.shape() == fractal_shape(plain, fractal.dtype()),
          "{} {} is not the FRACTAL_NZ form of {}", fractal.dtype(), fractal.shape(), plain);
  const Tensor strips = fractal.flatten(-3, -2).transpose(-3, -2);
  const Tensor padded(strips.spec(), fractal.device());
  copy(strips, padded);
  return contiguous(padded.flatten(-2, -1).narrow(-2, 0, rows).narrow(-1, 0, columns));
}

}  // namespace upslope

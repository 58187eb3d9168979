// Rotary position embedding. The operator has no layout argument: it tells the layout from the tables' shape.

#include "cann_emulator/base/call.h"

using namespace cann_emulator;

namespace {

/// Mode 1 takes one table for all batches and heads, and any one axis may be the tokens.
bool fits_pairs(const Shape& x, const Shape& table) {
  const size_t token_axes = x.size() == 3 ? 1 : 3;
  for (size_t axis = 0; axis < token_axes; ++axis) {
    Shape wanted(x.size(), 1);
    wanted[axis] = x[axis];
    wanted.back() = x.back();
    if (table == wanted && product(x) / product(wanted) < 1000) return true;
  }
  return false;
}

/// Mode 0 also takes a table for each batch, or for each batch and head.
bool fits_halves(const Shape& x, const Shape& table, int64_t element_size) {
  const int64_t width = x.back();
  if (x.size() == 3) return x[1] < 1000 && (table == x || table == Shape{x[0], 1, width});
  const auto fits = [&](size_t batch, size_t heads) {
    Shape per_batch = x;
    per_batch[heads] = 1;
    Shape shared = per_batch;
    shared[batch] = 1;
    return x[batch] < 1000 && x[heads] < 1000 && (table == x || table == per_batch || table == shared);
  };
  // With heads before tokens, there must be enough tokens to share among the vector cores.
  constexpr int64_t cores = 48;
  const bool aligned = width / 2 * element_size % 32 == 0;
  const bool long_enough =
      aligned ? x[0] * x[1] <= x[2] * 8 : width >= 80 || x[0] * x[1] * 2 <= (x[2] + cores - 1) / cores;
  return fits(0, 2) || fits(1, 2) || (fits(0, 1) && long_enough);
}

void rotate(const View& x, const View& cos, const View& sin, bool pairs, const View& y) {
  const auto values = read(x);
  const auto cosines = read(cos.expanded(x.shape));
  const auto sines = read(sin.expanded(x.shape));
  const int64_t distance = pairs ? 1 : x.shape.back() / 2;
  std::vector<float> rotated(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const float partner = i / distance % 2 == 0 ? -values[i + distance] : values[i - distance];
    rotated[i] = values[i] * cosines[i] + partner * sines[i];
  }
  write(y, rotated);
}

}  // namespace

aclnnStatus aclnnRotaryPositionEmbeddingGetWorkspaceSize(const aclTensor* input, const aclTensor* cos,
                                                         const aclTensor* sin, int64_t mode, aclTensor* out,
                                                         uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnRotaryPositionEmbedding", size, executor, [&](Call& call) -> Work {
    const View x = call.input("x", input, {.min_rank = 3, .max_rank = 4, .empty = false});
    const View c = call.input("cos", cos, {.types = only(x.type)});
    const View s = call.input("sin", sin, {.types = only(x.type)});
    check_shape(s, c.shape);
    check(mode == 0 || mode == 1, "mode is ", mode, ", but must be 0 or 1");
    check(x.shape.back() % 2 == 0 && x.shape.back() < 896, "x is ", x.shape,
          ", but its width must be even and under 896");
    if (mode == 1) {
      check(fits_pairs(x.shape, c.shape), "cos ", c.shape, " does not fit x ", x.shape,
            ": mode 1 needs one table for all batches and heads, and under 1000 of those together");
    } else {
      check(fits_halves(x.shape, c.shape, static_cast<int64_t>(size_of(x.type))), "cos ", c.shape, " does not fit x ",
            x.shape, " in any layout of mode 0");
    }
    const View y = call.output("out", out, x.shape, {.types = only(x.type), .strided = false});
    call.reserve(512);
    return [=] { rotate(x, c, s, mode == 1, y); };
  });
}
CANN_SECOND_PHASE(aclnnRotaryPositionEmbedding)

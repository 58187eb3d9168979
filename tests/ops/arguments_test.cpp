#include "support/files.h"
#include "upslope/core/copy.h"
#include "upslope/core/error.h"
#include "upslope/core/shape_device.h"
#include "upslope/ops/attention.h"
#include "upslope/ops/convolution.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/linear.h"
#include "upslope/ops/norm.h"

namespace upslope::test {
namespace {

TEST(OpArguments, ErrorsNameTheOpWhatCameAndWhatWasWanted) {
  ShapeDevice device(false);
  ShapeDevice other(false);
  const auto of = [&](const Shape& shape, DType dtype = DType::f32) { return Tensor({shape, dtype}, device); };
  const std::vector<std::pair<std::function<void()>, std::string>> mistakes{
      {[&] { rms_norm(of({2, 77, 1536}), of({1024}), 1); },
       "rms_norm: weight is [1024], but x [2, 77, 1536] needs [1536]"},
      {[&] { rms_norm(of({2, 8}), of({8}, DType::bf16), 1); }, "rms_norm: weight is bf16, but must be fp32"},
      {[&] { rms_norm(of({2, 8}), of({8}), 1, {.into = of({3, 8})}); }, "is fp32 [2, 8], but its place is fp32 [3, 8]"},
      {[&] { linear(of({2, 8}), of({4, 9}), {}); }, "linear: weight is [4, 9], but x [2, 8] needs [4, 8]"},
      {[&] { linear(of({1, 2, 8}), of({4, 8}), {}, {.gate = of({1, 1, 4})}); }, "linear: residual is absent"},
      {[&] { norm_modulate(of({2, 8}), of({8}), of({8}), 1); }, "x is [2, 8], but must be [batch, tokens, width]"},
      {[&] { attention(of({1, 2, 3, 8}), of({1, 5, 4, 8}), of({1, 5, 4, 8})); }, "attention: k is [1, 5, 4, 8]"},
      {[&] { attention(of({1, 2, 3, 8}), of({1, 0, 3, 8}), of({1, 0, 3, 8})); }, "has no keys"},
      {[&] { convolution(of({1, 1, 4, 4, 8}), of({8, 3, 3, 3, 8}), {}); },
       "convolution: weight [8, 3, 3, 3, 8] is larger"},
      {[&] { of({2, 3}) + of({4}); }, "[2, 3] and [4] do not broadcast"},
      {[&] { of({2}) + of({2}, DType::f16); }, "binary: b is fp16, but must be fp32"},
      {[&] { of({2}) + Tensor({{2}, DType::f32}, other); }, "binary: its tensors are on both"},
      {[&] { cast(of({2}), DType::i32); }, "copy: fp32 does not convert to int32"},
  };
  for (const auto& [mistake, message] : mistakes) EXPECT_TRUE(throws<ArgumentError>(mistake, {message}));
}

}  // namespace
}  // namespace upslope::test

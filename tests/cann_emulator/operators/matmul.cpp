// Matrix products. None gives more precision than its operands' type, and none writes a strided output.

#include "cann_emulator/base/arithmetic.h"

using namespace cann_emulator;

namespace {

class Product {
 public:
  Product(Call& call, std::string_view name, const aclTensor* left, const aclTensor* right, int64_t rank, int8_t math)
      : math_(math) {
    const Rule rule{.min_rank = rank, .max_rank = rank, .in_place = false, .transposed = true};
    a_ = call.input(name, left, rule);
    b_ = call.input("mat2", right, rule);
    check((a_.type == ACL_BF16) == (b_.type == ACL_BF16), name, " is ", a_.type, " and mat2 is ", b_.type,
          ", but bfloat16 mixes with no other type");
    check_cube_math(math, type(), rank == 2 ? add_in_float32 : use_hf32);
    check(a_.shape.back() == b_.shape[rank - 2], name, " ", a_.shape, " cannot be multiplied by mat2 ", b_.shape);
    if (rank == 3) shape_ = broadcast({a_.shape[0]}, {b_.shape[0]});
    shape_.push_back(a_.shape[rank - 2]);
    shape_.push_back(b_.shape.back());
    call.reserve(4096);
  }

  aclDataType type() const { return promote(a_.type, b_.type); }

  View output(Call& call, const aclTensor* out, Types types) const {
    return call.output("out", out, shape_, {.types = types, .strided = false});
  }

  std::vector<float> compute() const {
    const auto a = read_for_cube(a_, type(), math_);
    const auto b = read_for_cube(b_, type(), math_);
    const int64_t m = shape_[shape_.size() - 2];
    const int64_t k = a_.shape.back();
    const int64_t n = shape_.back();
    const int64_t a_step = a_.count() > m * k ? m * k : 0;
    const int64_t b_step = b_.count() > k * n ? k * n : 0;
    std::vector<float> c(product(shape_));
    for (int64_t batch = 0; batch * m * n < std::ssize(c); ++batch)
      multiply_add(a.data() + batch * a_step, b.data() + batch * b_step, c.data() + batch * m * n, m, k, n, n);
    return c;
  }

  Work into(const View& out) const {
    return [*this, out] {
      auto values = compute();
      if (out.type != type()) round_to(type(), values);
      write(out, values);
    };
  }

 private:
  View a_;
  View b_;
  Shape shape_;
  int8_t math_;
};

}  // namespace

aclnnStatus aclnnMmGetWorkspaceSize(const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t math,
                                    uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnMm", size, executor, [&](Call& call) {
    const Product matrices(call, "self", self, mat2, 2, math);
    return matrices.into(matrices.output(call, out, only(matrices.type())));
  });
}
CANN_SECOND_PHASE(aclnnMm)

aclnnStatus aclnnBatchMatMulGetWorkspaceSize(const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t math,
                                             uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnBatchMatMul", size, executor, [&](Call& call) {
    const Product batches(call, "self", self, mat2, 3, math);
    return batches.into(batches.output(call, out, floats));
  });
}
CANN_SECOND_PHASE(aclnnBatchMatMul)

aclnnStatus aclnnAddmmGetWorkspaceSize(const aclTensor* self, const aclTensor* mat1, const aclTensor* mat2,
                                       const aclScalar* beta, const aclScalar* alpha, aclTensor* out, int8_t math,
                                       uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnAddmm", size, executor, [&](Call& call) -> Work {
    const View bias = call.input("self", self, {.min_rank = 1, .max_rank = 2});
    const Product matrices(call, "mat1", mat1, mat2, 2, math);
    const auto bias_scale = static_cast<float>(call.scalar("beta", beta).value);
    const auto scale = static_cast<float>(call.scalar("alpha", alpha).value);
    const View y = matrices.output(call, out, only(promote(bias.type, matrices.type())));
    check(broadcast(bias.shape, y.shape) == y.shape, "self ", bias.shape, " does not broadcast to out ", y.shape);
    // Only a plain row of biases is added inside the product. Anything else is added to the rounded product.
    const bool fused =
        bias.type == matrices.type() && bias.count() == bias.shape.back() && bias_scale == 1 && scale == 1;
    if (!fused) call.add_kernel("Add", 2 * y.bytes());
    if (fused && bias.type == ACL_BF16 && !is_950()) call.cast(bias, ACL_FLOAT);
    return [=] {
      auto values = matrices.compute();
      if (!fused && math != add_in_float32) round_to(matrices.type(), values);
      const auto terms = bias_scale == 0 ? std::vector<float>(values.size()) : read(bias.expanded(y.shape));
      for (size_t i = 0; i < values.size(); ++i) values[i] = scale * values[i] + bias_scale * terms[i];
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnAddmm)

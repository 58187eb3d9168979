// RotateQuant has a file of its own because it is new in CANN 9.1.

#include "cann_emulator/operators/quantized.h"

using namespace cann_emulator;

aclnnStatus aclnnRotateQuantGetWorkspaceSize(const aclTensor* input, const aclTensor* rotation, const aclTensor* alpha,
                                             int64_t axis, char* round_mode, int64_t scale_algorithm, double type_max,
                                             bool transposes, aclTensor* out, aclTensor* scale, uint64_t* size,
                                             aclOpExecutor** executor) {
  return prepare("aclnnRotateQuant", size, executor, [&](Call& call) -> Work {
    check(!is_950(), "the 950 gives only MX formats, which are not emulated");
    const View x = call.input("x", input, {.types = halves, .min_rank = 2, .max_rank = 2, .in_place = false});
    const View matrix = call.input("rotation", rotation, {.types = only(x.type), .min_rank = 2, .max_rank = 2});
    const int64_t width = x.shape[1];
    const int64_t group = matrix.shape[1];
    check_shape(matrix, {group, group});
    check(group >= 16 && group <= 1024, "K is ", group, ", but must be from 16 to 1024");
    check(width >= 128 && width <= 16000 && width % group == 0 && width % 8 == 0, "N is ", width,
          ", but must be from 128 to 16000, and a multiple of K and of 8");
    check(alpha == nullptr && (axis == -1 || axis == 1) && scale_algorithm == 0 && type_max == 0 && !transposes,
          "alpha, axis, scaleAlg, dstTypeMax and trans must have their defaults");
    check(round_mode == nullptr || std::string_view(round_mode) == "rint", "only the roundMode rint is emulated");
    const View y = call.output("yOut", out, x.shape, {.types = only(ACL_INT8)});
    const View scales = call.output("scaleOut", scale, {x.shape[0]}, {.types = only(ACL_FLOAT)});
    call.reserve(4 * x.count());
    return [=] {
      std::vector<float> rotated(x.count());
      multiply_add(read(x).data(), read(matrix).data(), rotated.data(), x.count() / group, group, group, group);
      round_to(x.type, rotated);  // The cube cores hand their result to the vector cores in this type.
      write_quantized(std::move(rotated), y, scales);
    };
  });
}
CANN_SECOND_PHASE(aclnnRotateQuant)

// Only its name is used, which tells the release from its betas.
CANN_SECOND_PHASE(aclnnAddLayerNormQuantV2)

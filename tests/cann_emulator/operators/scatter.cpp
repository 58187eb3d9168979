#include "cann_emulator/base/call.h"

using namespace cann_emulator;

aclnnStatus aclnnInplaceScatterValueGetWorkspaceSize(aclTensor* self, int64_t axis, const aclTensor* index,
                                                     const aclScalar* value, int64_t reduce, uint64_t* size,
                                                     aclOpExecutor** executor) {
  return prepare("aclnnInplaceScatterValue", size, executor, [&](Call& call) -> Work {
    const View places =
        call.input("index", index, {.types = integers, .min_rank = 1, .empty = false, .in_place = false});
    const View y = call.target("selfRef", self, {.min_rank = places.rank(), .max_rank = places.rank()});
    const auto given = static_cast<float>(call.scalar("value", value).value);
    check(reduce == 0 && check_axis(y, axis) == y.rank() - 1, "only replacing along the last axis is emulated");
    Shape wanted = y.shape;
    wanted.back() = places.shape.back();
    check_shape(places, wanted);
    call.add_kernel("BroadcastTo", places.bytes());
    return [=] {
      auto values = read(y);
      const auto columns = read<double>(places);
      for (int64_t i = 0; i < std::ssize(columns); ++i) {
        const auto column = static_cast<int64_t>(columns[i]);
        require(column >= 0 && column < y.shape.back(), code::core_fault, "index ", column, " is outside selfRef");
        values[i / places.shape.back() * y.shape.back() + column] = given;
      }
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnInplaceScatterValue)

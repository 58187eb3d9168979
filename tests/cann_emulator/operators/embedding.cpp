#include "cann_emulator/base/call.h"

using namespace cann_emulator;

aclnnStatus aclnnEmbeddingGetWorkspaceSize(const aclTensor* weight, const aclTensor* indices, const aclTensor* out,
                                           uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnEmbedding", size, executor, [&](Call& call) -> Work {
    const View table =
        call.input("weight", weight, {.types = numbers | bytes, .min_rank = 2, .max_rank = 2, .in_place = false});
    const View ids = call.input("indices", indices, {.types = integers, .in_place = false});
    Shape shape = ids.shape;
    shape.push_back(table.shape[1]);
    const View y = call.output("out", out, shape, {.types = only(table.type)});
    call.add_own_bytes(y.bytes() - table.bytes());  // It reads only the rows that are named.
    return [=] {
      std::vector<double> values;
      View row = table;
      row.shape[0] = 1;
      for (const double number : read<double>(ids)) {
        const auto id = static_cast<int64_t>(number);
        // The card faults on a negative index, and gives arbitrary values for one that is too large.
        require(id >= 0 && id < table.shape[0], code::core_fault, "index ", id, " is outside weight ", table.shape);
        row.offset = table.offset + id * table.strides[0];
        for (const double value : read<double>(row)) values.push_back(value);
      }
      write(y, values);
    };
  });
}
CANN_SECOND_PHASE(aclnnEmbedding)

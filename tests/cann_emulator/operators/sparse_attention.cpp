// Block-sparse attention. Of its layouts, only TND is emulated, with one sequence.

#include "cann_emulator/operators/inference_attention.h"

using namespace cann_emulator;

namespace {

View as_one_batch(const View& view) {
  return view.expanded({1, view.shape[0], view.shape[1], view.shape[2]}).transposed(1, 2);
}

}  // namespace

aclnnStatus aclnnBlockSparseAttentionGetWorkspaceSize(
    const aclTensor* query, const aclTensor* key, const aclTensor* value, const aclTensor* blocks,
    const aclTensor* mask, const aclIntArray* block_shape, const aclIntArray* query_lengths,
    const aclIntArray* key_lengths, const aclTensor* block_table,
    char* query_layout,  // NOLINT(readability-non-const-parameter): as the next
    char* key_layout,    // NOLINT(readability-non-const-parameter): the vendor's signature
    int64_t key_heads, int64_t mask_type, double scale, int64_t inner_precise, int64_t block_size,
    int64_t tokens_before, int64_t tokens_after, int64_t gives_log_sum_exp, aclTensor* out, aclTensor* log_sum_exp,
    uint64_t* size, aclOpExecutor** executor) {
  return prepare("aclnnBlockSparseAttention", size, executor, [&](Call& call) -> Work {
    for (const char* layout : {query_layout, key_layout})
      check(layout && std::string_view(layout) == "TND", "only the layout TND is emulated");
    check(!mask && !block_table && mask_type == 0 && block_size == 0 && tokens_before == INT32_MAX &&
              tokens_after == INT32_MAX,
          "masks, pages and windows are not supported");
    check(gives_log_sum_exp == 0 || gives_log_sum_exp == 1, "softmaxLseFlag must be 0 or 1");
    const int64_t precision = is_950() ? 4 : 0;
    check(inner_precise == precision, "innerPrecise is ", inner_precise, ", but on this chip must be ", precision);
    Rule rule{.types = halves, .min_rank = 3, .max_rank = 3, .strided = false, .empty = false, .in_place = false};
    const View q = as_one_batch(call.input("query", query, rule));
    rule.types = only(q.type);
    InferenceAttention a{
        q, as_one_batch(call.input("key", key, rule)), as_one_batch(call.input("value", value, rule)), {}};
    a.blocks = call.input("blockSparseMask", blocks, {.types = only(ACL_INT8), .strided = false, .in_place = false});
    a.out = as_one_batch(call.target("attentionOut", out, rule));
    rule.types = only(ACL_FLOAT);
    if (gives_log_sum_exp == 1) a.log_sum_exp = as_one_batch(call.target("softmaxLse", log_sum_exp, rule));
    a.scale = static_cast<float>(scale);
    a.check_shapes();
    check(key_heads == q.shape[1], "numKeyValueHeads is ", key_heads, ", but key has ", q.shape[1]);
    check(q.shape[3] == 64 || q.shape[3] == 128, "the head dimension is ", q.shape[3], ", but must be 64 or 128");
    check(call.array("actualSeqLengths", query_lengths) == Shape{q.shape[2]} &&
              call.array("actualSeqLengthsKv", key_lengths) == Shape{a.k.shape[2]},
          "the lengths must be those of one sequence");
    const Shape sides = a.block_shape = call.array("blockShape", block_shape);
    check(sides.size() == 2 && sides[0] > 0 && sides[1] > 0 && sides[1] % 128 == 0, "blockShape is ", sides,
          ", but must be two sizes, the second a multiple of 128");
    check_shape(a.blocks,
                {1, q.shape[1], (q.shape[2] + sides[0] - 1) / sides[0], (a.k.shape[2] + sides[1] - 1) / sides[1]});
    call.reserve(1 << 16);
    return a;
  });
}
CANN_SECOND_PHASE(aclnnBlockSparseAttention)

// The rules of the operators that training uses, each broken on purpose.

#include "cann_emulator/fixture.h"

namespace {

class CannEmulatorTraining : public CannEmulator {
 protected:
  static testing::AssertionResult rejects(int status, const std::string& words) {
    return refused(status, 161002, words);
  }

  aclTensor* bytes(const Sizes& shape, const Floats& values) {
    aclTensor* made = blank(shape, ACL_UINT8);
    EXPECT_EQ(LAUNCH(aclnnInplaceCopy, made, tensor(shape, values)), 0);
    return made;
  }

  /// Two equal queries, over two equal keys whose values are 2 and 4.
  int attend(aclTensor* mask, int64_t mode, int64_t before, int64_t after, aclTensor* out) {
    std::string layout = "BNSD";
    const Sizes shape{1, 1, 2, 1};
    return LAUNCH(aclnnFlashAttentionScore, tensor(shape, {1, 1}), tensor(shape, {1, 1}), tensor(shape, {2, 4}),
                  nullptr, nullptr, nullptr, mask, nullptr, 1.0, 1.0, before, after, 1, layout.data(), 0, mode,
                  blank({1, 1, 2, 8}), blank({1, 1, 2, 8}), nullptr, out);
  }

  /// Three tokens of two heads. All scores are 0, and the values are 1 to 6.
  int attend_packed(const Sizes& query_ends, const Sizes& key_ends, aclTensor* mask, int64_t mode, aclTensor* sums,
                    aclTensor* out, std::string layout = "TND") {
    const Sizes shape{3, 2, 1};
    return LAUNCH(aclnnFlashAttentionVarLenScore, tensor(shape, Floats(6)), tensor(shape, Floats(6)),
                  tensor(shape, {1, 2, 3, 4, 5, 6}), nullptr, nullptr, nullptr, mask, nullptr, array(query_ends),
                  array(key_ends), 1.0, 1.0, 3, 0, 2, layout.data(), 0, mode, blank({3, 2, 8}), sums, nullptr, out);
  }
};

TEST_F(CannEmulatorTraining, AMaskMustAgreeWithItsMode) {
  aclTensor* out = blank({1, 1, 2, 1});
  aclTensor* causal = bytes({2, 2}, {0, 1, 0, 0});
  ASSERT_EQ(attend(causal, 0, 2, 0, out), 0);
  EXPECT_EQ(values_of(out, {1, 1, 2, 1}), (Floats{2, 3}));
  ASSERT_EQ(attend(nullptr, 2, 2, 0, out), 0);
  EXPECT_EQ(values_of(out, {1, 1, 2, 1}), (Floats{3, 3}));

  EXPECT_TRUE(rejects(attend(causal, 2, 2, 0, out), "2048"));
  EXPECT_TRUE(rejects(attend(blank({2, 2}), 0, 2, 0, out), "attenMask"));
  EXPECT_TRUE(rejects(attend(bytes({1, 2}, {0, 1}), 1, 2, 0, out), "attenMask is"));
  EXPECT_TRUE(rejects(attend(causal, 0, 0, -1, out), "no band"));
  ASSERT_EQ(attend(causal, 0, 0, 0, out), 0);
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "disagrees"));
}

TEST_F(CannEmulatorTraining, PackedSequences) {
  aclTensor* out = blank({3, 2, 1});
  aclTensor* sums = blank({3, 2, 8});
  ASSERT_EQ(attend_packed({2, 2, 3}, {2, 2, 3}, nullptr, 0, sums, out), 0);
  EXPECT_EQ(values_of(out, {3, 2, 1}), (Floats{2, 3, 2, 3, 5, 6}));
  aclTensor* causal = bytes({2, 2}, {0, 1, 0, 0});
  ASSERT_EQ(attend_packed({2, 3}, {2, 3}, causal, 0, sums, out), 0);
  EXPECT_EQ(values_of(out, {3, 2, 1}), (Floats{1, 2, 2, 3, 5, 6}));
  Floats by_head;
  for (const float sum : Floats{1, 2, 1, 2, 1, 1}) by_head.insert(by_head.end(), 8, sum);
  EXPECT_EQ(values_of(sums, {3, 2, 8}), by_head);

  EXPECT_TRUE(rejects(attend_packed({3}, {3}, nullptr, 0, sums, out, "BSND"), "must be TND"));
  EXPECT_TRUE(rejects(attend_packed({2, 3}, {3}, nullptr, 0, sums, out), "as many"));
  EXPECT_TRUE(rejects(attend_packed(Sizes(2049, 3), Sizes(2049, 3), nullptr, 0, sums, out), "to 2048"));
  EXPECT_TRUE(rejects(attend_packed({2, 1}, {2, 3}, nullptr, 0, sums, out), "not cumulative"));
  EXPECT_TRUE(rejects(attend_packed({2, 4}, {2, 3}, nullptr, 0, sums, out), "past the tokens"));
  EXPECT_TRUE(rejects(attend_packed({3}, {3}, causal, 0, sums, out), "attenMask is"));
  EXPECT_TRUE(rejects(attend_packed({2, 3}, {1, 3}, blank({2048, 2048}, ACL_UINT8), 3, sums, out), "sees no key"));
}

TEST_F(CannEmulatorTraining, Norms) {
  const auto narrow = [&](const Sizes& shape) { return blank(shape, ACL_BF16); };
  EXPECT_TRUE(rejects(LAUNCH(aclnnAddRmsNorm, narrow({2, 4}), narrow({2, 4}), blank({4}), 1e-6, narrow({2, 4}),
                             blank({2, 1}), narrow({2, 4})),
                      "gamma"));
  EXPECT_TRUE(rejects(
      LAUNCH(aclnnRmsNormGrad, narrow({2, 4}), narrow({2, 4}), blank({2}), narrow({4}), narrow({2, 4}), narrow({4})),
      "dgammaOut"));
  const std::array wanted{true, false};
  aclBoolArray* too_short = aclCreateBoolArray(wanted.data(), wanted.size());
  EXPECT_TRUE(rejects(LAUNCH(aclnnLayerNormBackward, blank({2, 4}), blank({2, 4}), array({4}), blank({2, 1}),
                             blank({2, 1}), nullptr, nullptr, too_short, blank({2, 4}), nullptr, nullptr),
                      "outputMask"));
  EXPECT_EQ(aclDestroyBoolArray(too_short), 0);
}

TEST_F(CannEmulatorTraining, Activations) {
  EXPECT_TRUE(rejects(LAUNCH(aclnnSwiGlu, blank({2, 3}), -1, blank({2, 1})), "even"));
  EXPECT_TRUE(rejects(LAUNCH(aclnnSwiGluGrad, blank({2, 4}), blank({2, 8}), -1, blank({2, 8})), "64-byte"));
  EXPECT_TRUE(rejects(LAUNCH(aclnnSiluBackward, blank({2}, ACL_BF16), blank({2}), blank({2})), "gradOutput"));
  EXPECT_TRUE(rejects(LAUNCH(aclnnSoftmaxBackward, blank({2}), blank({3}), 0, blank({2})), "output"));
  std::string form = "erf";
  EXPECT_TRUE(rejects(LAUNCH(aclnnGeluBackwardV2, blank({2}), blank({2}), form.data(), blank({2})), "none or tanh"));
}

TEST_F(CannEmulatorTraining, AdamCountsFromTheStepBefore) {
  const auto step = [&](aclTensor* weight, aclTensor* count) {
    return LAUNCH(aclnnApplyAdamWV2, weight, tensor({1}, {0}), tensor({1}, {0}), nullptr, tensor({1}, {3}), count,
                  0.25F, 0.5F, 0.75F, 0.0F, 0.0F, false, false);
  };
  aclTensor* weight = tensor({1}, {1});
  ASSERT_EQ(step(weight, tensor({1}, {0})), 0);
  EXPECT_EQ(values_of(weight, {1}), Floats{0.75F});  // the first step is as long as the rate
  EXPECT_TRUE(rejects(step(blank({1}, ACL_BF16), blank({1})), "varRef"));
  EXPECT_TRUE(rejects(step(weight, blank({2})), "one element"));
}

}  // namespace

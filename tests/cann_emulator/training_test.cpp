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

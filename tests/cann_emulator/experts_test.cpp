#include "cann_emulator/fixture.h"

namespace {

class CannEmulatorExperts : public CannEmulator {
 protected:
  aclTensor* converted(const Sizes& shape, const Floats& values, aclDataType type) {
    aclTensor* made = blank(shape, type);
    EXPECT_EQ(LAUNCH(aclnnInplaceCopy, made, tensor(shape, values)), 0);
    return made;
  }

  /// Two groups of rows [3, k] times weights of ones [2, k, 32], whose columns' scales are 1 and then 2.
  int multiply(int64_t k, const Floats& ends, aclDataType output, aclFormat format, const Sizes& storage) {
    const auto list = [&](const Sizes& shape, const Floats& values, aclDataType type, aclFormat stored_as,
                          const Sizes& stored) {
      last_data = allocate(values.size() * 4);
      EXPECT_EQ(LAUNCH(aclnnInplaceCopy, view(last_data, shape, {.type = type}), tensor(shape, values)), 0);
      const aclTensor* made = aclCreateTensor(shape.data(), shape.size(), type, nullptr, 0, stored_as, stored.data(),
                                              stored.size(), last_data);
      return aclCreateTensorList(&made, 1);
    };
    Floats scales(64, 1);
    std::fill_n(scales.begin() + 32, 32, 2);
    const std::vector lists{list({3, k}, Floats(3 * k, 3), ACL_INT8, ACL_FORMAT_ND, {3 * k}),
                            list({2, k, 32}, Floats(64 * k, 1), ACL_INT8, format, storage),
                            list({2, 32}, scales, ACL_FLOAT, ACL_FORMAT_ND, {64}),
                            list({3, 32}, Floats(96), output, ACL_FORMAT_ND, {96})};
    const int status =
        LAUNCH(aclnnGroupedMatmulV4, lists[0], lists[1], nullptr, lists[2], nullptr, nullptr, nullptr, nullptr,
               converted({2}, ends, ACL_INT64), nullptr, nullptr, nullptr, 3, 0, 0, 0, lists[3], nullptr, nullptr);
    for (const aclTensorList* made : lists) EXPECT_EQ(aclDestroyTensorList(made), 0);
    return status;
  }

  void* last_data = nullptr;
};

TEST_F(CannEmulatorExperts, GroupedMatmulKeepsItsRules) {
  ASSERT_EQ(multiply(16, {1, 3}, ACL_FLOAT16, ACL_FORMAT_FRACTAL_NZ, {2, 1, 1, 16, 32}), 0);
  Floats expected(96, 96);
  std::fill_n(expected.begin(), 32, 48);
  EXPECT_EQ(values_of(view(last_data, {3, 32}, {.type = ACL_FLOAT16}), {3, 32}), expected);

  EXPECT_TRUE(refused(multiply(16, {1, 3}, ACL_BF16, ACL_FORMAT_ND, {1024}), 161002, "out is"));
  EXPECT_TRUE(refused(multiply(16, {1, 3}, ACL_FLOAT16, ACL_FORMAT_FRACTAL_NZ, {1024}), 161002, "storage"));
  EXPECT_TRUE(refused(multiply(8, {1, 3}, ACL_FLOAT16, ACL_FORMAT_FRACTAL_NZ, {512}), 161002, "multiple of 16"));
  ASSERT_EQ(multiply(16, {2, 1}, ACL_FLOAT16, ACL_FORMAT_ND, {1024}), 0);
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "groupList must rise"));
}

TEST_F(CannEmulatorExperts, UnpermuteSumsWeightedRows) {
  aclTensor* out = blank({1, 2});
  const auto unpermute = [&](const Floats& places, bool padded) {
    return LAUNCH(aclnnMoeTokenUnpermute, tensor({2, 2}, {1, 2, 10, 20}), converted({2}, places, ACL_INT32),
                  tensor({1, 2}, {3, -1}), padded, nullptr, out);
  };
  ASSERT_EQ(unpermute({1, 0}, false), 0);
  EXPECT_EQ(values_of(out, {1, 2}), (Floats{29, 58}));
  EXPECT_TRUE(refused(unpermute({1, 0}, true), 161002, "paddedMode"));
  ASSERT_EQ(unpermute({2, 0}, false), 0);
  EXPECT_TRUE(refused(aclrtSynchronizeStream(stream), 507015, "outside permutedTokens"));
}

}  // namespace

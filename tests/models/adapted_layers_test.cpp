// A card trains q, k and v, or a SwiGLU's two layers, as one matmul with an adapter for each. That must give what the
// layers give apart, which the Python tests compare with PEFT.

#include <map>

#include "support/kernel_test.h"
#include "upslope/core/copy.h"
#include "upslope/io/random_weights.h"
#include "upslope/nn/linear.h"
#include "upslope/ops/activation.h"
#include "upslope/ops/norm.h"
#include "upslope/ops/tape.h"

namespace upslope::test {
namespace {

struct GivenAdapters final : nn::TrainableWeightProvider {
  Tensor trainable_weight(const std::string& name, const Weight& /*stored*/, DType /*dtype*/) override {
    return trained[name];
  }
  nn::Adapter adapter(const std::string& name, const Spec& /*matrix*/) override { return adapters[name]; }

  std::map<std::string, nn::Adapter> adapters;
  std::map<std::string, Tensor> trained;
};

class AdaptedLayers : public KernelTest {
 protected:
  static constexpr int64_t tokens = 21;
  static constexpr int64_t in = 40;
  static constexpr int64_t out = 128;

  /// The adapters differ in rank and scale, as those of a continued LoRA may.
  std::vector<nn::Parameters> layers(int64_t count) {
    std::vector<nn::Parameters> all;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t rank = 3 + (5 * i);
      const std::string name = fmt::format("layer{}", i);
      provider_.adapters[name] = {random({out, rank}, 0.3), random({rank, in}, 0.3), 1 / static_cast<float>(1 + i)};
      all.push_back(nn::Parameters(weights_, placement()).trainable(provider_) / name);
    }
    return all;
  }

  /// Returns the result, and its gradients with respect to x and to each factor.
  Tensors differentiated(const std::function<Tensor()>& forward, const Tensor& x, const Tensor& dy) {
    Tensors watched{x};
    for (const auto& [name, adapter] : provider_.adapters) watched.insert(watched.end(), {adapter.up, adapter.down});
    return differentiate(forward, watched, dy);
  }

  static void expect_same(const Tensors& found, const Tensors& wanted) {
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_LT(relative_error(values_of(found[i]), values_of(wanted[i])), bound()) << "result " << i;
  }

  GivenAdapters& provider() { return provider_; }

 private:
  RandomWeights weights_;
  GivenAdapters provider_;
};
UPSLOPE_ON_EVERY_DEVICE(AdaptedLayers, false);

TEST_P(AdaptedLayers, QueriesKeysAndValues) {
  const std::vector<nn::Parameters> all = layers(3);
  const nn::LinearShape shape{.in = in, .out = out};
  const nn::Linear fused(all, shape);
  const std::array apart{nn::Linear(all[0], shape), nn::Linear(all[1], shape), nn::Linear(all[2], shape)};
  const Tensor x = random({1, tokens, in});
  const Tensor dy = random({1, tokens, 3 * out});
  const auto each = [&] { return concatenate(std::array{apart[0](x), apart[1](x), apart[2](x)}, 2); };
  expect_same(differentiated([&] { return fused(x); }, x, dy), differentiated(each, x, dy));

  const QkNormRotation then{random_f32({out}), random_f32({out}), random_f32({tokens, out / 2, 2}), 0.1F};
  const Tensor rotated(dy.spec(), device());
  fused.qkv(x, then, rotated);
  const auto [q, k, v] = each().unflatten(2, {3, out}).chunk<3>(2);
  const auto [queries, keys] = qk_norm_rotate(q, k, then.q_weight, then.k_weight, then.rotation, then.epsilon);
  expect_same({rotated}, {concatenate(std::array{queries, keys, v}, 2)});
}

TEST_P(AdaptedLayers, SwiGlu) {
  const std::vector<nn::Parameters> all = layers(2);
  const nn::LinearShape shape{.in = in, .out = out, .bias = false};
  const nn::Linear fused(all, shape);
  const nn::Linear gate(all[0], shape);
  const nn::Linear up(all[1], shape);
  const Tensor x = random({1, tokens, in});
  const Tensor dy = random({1, tokens, out});
  const Tensors wanted = differentiated([&] { return activate(gate(x), up(x), {op::Curve::silu}); }, x, dy);
  expect_same(differentiated([&] { return fused.swiglu(x, {}); }, x, dy), wanted);
  expect_same({fused.swiglu(x, {})}, {wanted[0]});
}

TEST_P(AdaptedLayers, ALayerThatIsLeftOutReadsItsInputForAnAdapter) {
  const std::vector<nn::Parameters> all = layers(4);
  for (const char* frozen : {"layer1", "layer2", "layer3"}) provider().adapters[frozen] = {};
  const nn::Linear fused(std::array{all[2], all[3]}, {.in = in, .out = in, .bias = false});
  const Tensor x = random({1, tokens, in});
  const Tensor dy = random({1, tokens, out});
  const std::array downs{nn::Linear(all[0], {.in = in, .out = out}), nn::Linear(all[1], {.in = in, .out = out})};
  std::erase_if(provider().adapters, [](const auto& entry) { return !entry.second.up; });
  for (const bool is_adapted : {true, false}) {
    const nn::Linear& down = downs[is_adapted ? 0 : 1];
    const auto block = [&](const Tensor& rows) {
      const Epilogue last{.ends_block = true};
      EXPECT_EQ(down.reads_input(last), is_adapted || !Tape::is_recomputing());
      return down(fused.swiglu(rows, {}, down.reads_input(last)), last);
    };
    const Tensors wanted = differentiated([&] { return block(x); }, x, dy);
    const Tensors found = differentiated([&] { return Tape::recomputed(block, x); }, x, dy);
    expect_same(found, {wanted.begin(), is_adapted ? wanted.end() : wanted.begin() + 2});
  }
}

TEST_P(AdaptedLayers, ALayerThatIsLeftOutReadsItsInputForItsOwnWeight) {
  const Tensor weight = provider().trained["layer0.weight"] = random({out, in});
  const nn::Linear trained(layers(1)[0], {.in = in, .out = out, .bias = false});
  const Epilogue last{.ends_block = true};
  int64_t recomputations = 0;
  const auto block = [&](const Tensor& rows) {
    recomputations += Tape::is_recomputing() ? 1 : 0;
    EXPECT_TRUE(trained.reads_input(last));
    return trained(rows, last);
  };
  differentiate([&] { return Tape::recomputed(block, random({1, tokens, in})); }, {weight}, random({1, tokens, out}));
  EXPECT_EQ(recomputations, 1);
}

TEST_P(AdaptedLayers, StayApartUnlessAllHaveOne) {
  const std::vector<nn::Parameters> all = layers(3);
  provider().adapters.erase("layer1");
  EXPECT_EQ(nn::fused_if_faster(all, {.in = in, .out = out}).size(), 3);
}

}  // namespace
}  // namespace upslope::test

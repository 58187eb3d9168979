// Linear layers that a file stores in 8 bits, and that run on 8-bit products.

#include <map>

#include "support/quantized.h"
#include "upslope/nn/linear.h"
#include "upslope/nn/quantized_weight.h"

namespace upslope::test {
namespace {

struct StoredLayers final : WeightSource {
  bool has(const std::string& name) const override { return weights.contains(name); }
  Weight take(const std::string& name, const Shape& /*shape*/) override { return weights.at(name); }
  void require_all_taken(std::span<const std::string_view> /*unneeded*/) const override {}
  void require_finite() const override {}

  std::map<std::string, Weight> weights;
};

class QuantizedLayers : public DeviceTest {
 protected:
  static constexpr int64_t in = 256;
  static constexpr int64_t out = 48;

  struct Codes final : HostMemory {
    std::vector<uint8_t> bytes;
  };

  struct Layer {
    Weight weight;
    Exact values;  // These are the codes times their scales, and so are still rotated.
  };

  /// Random codes with a deviation of `spread`. As in a file, each row has the largest code.
  Layer stored(Quantization form, int64_t scale_count, double spread = 32) {
    const bool is_int = form.type == DType::i8;
    const auto codes = std::make_shared<Codes>();
    std::vector<float> scales(static_cast<size_t>(scale_count));
    for (int64_t i = 0; i < scale_count; ++i) scales[i] = 1e-3F * static_cast<float>(1 + (i % 3));
    Exact values;
    for (const double value : values_of(random_f32({out, in}, spread))) {
      const auto whole = static_cast<int>(values.size() % in == 7 ? 127 : std::clamp(std::round(value), -127.0, 127.0));
      const auto byte = static_cast<uint8_t>(is_int ? whole : 95 + (std::abs(whole) / 4) + (whole < 0 ? 128 : 0));
      codes->bytes.push_back(byte);
      const double scale = scales.empty() ? 1 : scales[values.size() / in % scales.size()];
      values.push_back(scale * (is_int ? whole : double{decode::from_e4m3(byte)}));
    }
    return {{{out, in},
             is_int ? Encoding::int8 : Encoding::fp8_e4m3,
             reinterpret_cast<const std::byte*>(codes->bytes.data()),
             codes,
             scales,
             {.rotation = form.rotation}},
            values};
  }

  std::vector<Quantization> forms() const {
    std::vector<Quantization> all{DType::i8, {DType::i8, 16}, {DType::i8, 256}};
    if (can_quantize(placement(), DType::fp8)) all.emplace_back(DType::fp8);
    return all;
  }

  nn::Parameters layer(const std::string& name, const Weight& weight) {
    source_.weights.insert_or_assign(name + ".weight", weight);
    return nn::Parameters(source_, placement()).quantized(DType::i8) / name;
  }

 private:
  StoredLayers source_;
};
MARK_SUITE(QuantizedLayers, needs_int8.on("npu fp32"));
UPSLOPE_ON_EVERY_DEVICE(QuantizedLayers, false);

TEST_P(QuantizedLayers, KeepTheFilesCodesAndScales) {
  for (const Quantization form : forms()) {
    for (const int64_t scale_count : {int64_t{0}, int64_t{1}, out}) {
      auto [first, exact] = stored(form, scale_count);
      const auto [second, more] = stored(form, 1);
      exact.insert(exact.end(), more.begin() + (16 * in), more.end());
      const Weight both = Weight::stack(std::array{first, second.rows(16, out - 16)});
      ASSERT_EQ(nn::quantization_for(both, form.type, 64), form);
      EXPECT_EQ(meaning_of(nn::load_quantized(both, form, layer("both", both))), exact);
    }
  }
}

TEST_P(QuantizedLayers, EachRotatesTheInputInItsOwnGroups) {
  const Tensor x = random({1, 5, in});
  for (const std::array<int64_t, 3>& groups : {std::array<int64_t, 3>{256, 256, 256}, {256, 0, 64}}) {
    const std::array layers{stored({DType::i8, groups[0]}, out), stored({DType::i8, groups[1]}, 1),
                            stored({DType::i8, groups[2]}, out)};
    const nn::Projections<3> qkv(
        {layer("q", layers[0].weight), layer("k", layers[1].weight), layer("v", layers[2].weight)},
        {.in = in, .out = out, .bias = false});
    int computed = 0;
    const auto plain = [&] {
      ++computed;
      return Tensor(x);
    };
    const std::array<Tensor, 3> results = qkv(nn::Operand::piecewise(x, plain, false, nullptr));
    EXPECT_EQ(computed, 1);
    for (size_t i = 0; i < layers.size(); ++i) {
      const Exact rows = meaning_of(quantize(x, {DType::i8, groups[i]}));
      EXPECT_TRUE(is_close(results[i], exact_linear(rows, x.shape(), layers[i].values, {}, {})));
    }
  }
}

// The LoRA is about a tenth of the step between two levels, so rounding to the old levels would lose it.
TEST_P(QuantizedLayers, KeepAWeakLora) {
  for (const Quantization form : forms()) {
    const bool is_int = form.type == DType::i8;
    SCOPED_TRACE(fmt::format("{} in groups of {}", form.type, form.rotation));
    const auto [weight, before] = stored(form, 1, is_int && form.rotation == 0 ? 4 : 32);
    const std::vector<float> up = random_f32({out, 1}, is_int ? 1e-4 : 4e-4).to_host();
    const std::vector<float> down = random_f32({1, in}).to_host();
    const Weight merged = weight.with_update(
        {0, 1, std::make_shared<Weight>(Shape{out, 1}, up), std::make_shared<Weight>(Shape{1, in}, down)});
    const Quantization chosen = nn::quantization_for(merged, form.type, 0);
    const Quantized loaded = nn::load_quantized(merged, chosen, layer("merged", merged));
    const Exact after = convrot_of(meaning_of(loaded), chosen.rotation);

    Exact exact = convrot_of(before, form.rotation);
    Exact wanted;
    Exact found;
    for (size_t i = 0; i < exact.size(); ++i) {
      wanted.push_back(double{up[i / in]} * down[i % in]);
      found.push_back(after[i] - exact[i]);
      exact[i] += wanted[i];
    }
    EXPECT_NEAR(dot(found, wanted) / dot(wanted, wanted), 1, is_int ? 0.1 : 0.4);
    EXPECT_LT(relative_error(after, exact), is_int ? 0.012 : 0.03);
  }
}

}  // namespace
}  // namespace upslope::test

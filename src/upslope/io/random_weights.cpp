#include "upslope/io/random_weights.h"

#include <sys/mman.h>

#include <bit>
#include <cmath>
#include <thread>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"

namespace upslope {
namespace {

struct Values final : HostMemory {
  explicit Values(int64_t count) : bits(new uint16_t[count]) {}
  std::unique_ptr<uint16_t[]> bits;  // NOLINT(modernize-avoid-c-arrays): a vector would write it all twice
};

constexpr int64_t rotation_group = 256;

const std::byte* blank_bytes(const Shape& shape) {
  constexpr int64_t mapped_bytes = int64_t{4} << 30;
  static const void* const zeros = mmap(nullptr, mapped_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require<Error>(zeros != MAP_FAILED && 2 * shape.count() <= mapped_bytes, "there is no room for a weight of {}",
                 shape);
  return static_cast<const std::byte*>(zeros);
}

/// Returns `count` words, each of which is word(its index, 32 random bits). `name` seeds them.
template <class Word>
std::shared_ptr<Values> drawn_words(const std::string& name, int64_t count, const Word& word) {
  auto values = std::make_shared<Values>(count);
  constexpr int64_t run = int64_t{1} << 22;
  const auto draw = [&, bits = values->bits.get()](int64_t first) {
    uint64_t state = std::hash<std::string>()(name + std::to_string(first));
    for (int64_t i = first; i < std::min(first + run, count); ++i) {
      // This is a linear congruential generator, because <random> would take minutes for 14B values.
      state = (state * 6364136223846793005U) + 1442695040888963407U;
      bits[i] = static_cast<uint16_t>(word(i, static_cast<uint32_t>(state >> 32)));
    }
  };
  std::vector<std::jthread> others;
  for (int64_t first = run; first < count; first += run) others.emplace_back(draw, first);
  draw(0);
  return values;
}

std::shared_ptr<Values> drawn_values(const std::string& name, const Shape& shape) {
  const bool is_norm =
      name.ends_with("gamma") || name.ends_with("running_var") || (shape.rank() == 1 && name.ends_with("weight"));
  const float centre = is_norm ? 1 : 0;
  const int64_t inputs = shape.rank() == 1 || is_norm ? shape[0] : shape.without(0).count();
  const float step = 0x1p-31F / std::sqrt(static_cast<float>(inputs));
  return drawn_words(name, shape.count(), [=](int64_t /*index*/, uint32_t bits) {
    return std::bit_cast<uint32_t>(centre + (step * static_cast<float>(static_cast<int32_t>(bits)))) >> 16;
  });
}

std::shared_ptr<Values> drawn_codes(const std::string& name, const Shape& shape, Encoding encoding) {
  const BlockSize block = block_size(encoding);
  const int64_t count = shape.count() / block.values * block.bytes / 2;
  if (encoding != Encoding::q4_0) {
    const uint32_t mask = encoding == Encoding::int8 ? 0xffff : 0xf7f7;  // No fp8 code is then a NaN.
    return drawn_words(name, count, [=](int64_t /*index*/, uint32_t bits) { return (bits >> 16) & mask; });
  }
  // A block starts with its step in fp16, which here is a power of two.
  constexpr int64_t block_words = block_size(Encoding::q4_0).bytes / 2;
  const auto step = static_cast<uint32_t>(15 - std::ilogb(8 * std::sqrt(static_cast<double>(shape[1])))) << 10;
  return drawn_words(name, count, [=](int64_t i, uint32_t bits) { return i % block_words == 0 ? step : bits >> 16; });
}

Weight stored_as(Encoding encoding, const Shape& shape, const std::byte* data,
                 std::shared_ptr<const HostMemory> memory) {
  if (encoding == Encoding::plain) return {{shape, DType::bf16}, data, std::move(memory)};
  std::vector<float> scales;
  if (encoding != Encoding::q4_0) scales.push_back(0x1p-7F / std::sqrt(static_cast<float>(shape[1])));
  return {shape,
          encoding,
          data,
          std::move(memory),
          std::move(scales),
          {.rotation = encoding == Encoding::int8 ? rotation_group : 0}};
}

}  // namespace

Weight RandomWeights::take(const std::string& name, const Shape& shape) {
  const bool is_packed = shape.rank() == 2 && shape[1] % rotation_group == 0 && name.ends_with("weight");
  const Encoding encoding = is_packed ? encoding_ : Encoding::plain;
  if (is_blank_) return stored_as(encoding, shape, blank_bytes(shape), std::make_shared<HostMemory>());
  if (const auto found = drawn_.find(name); found != drawn_.end()) return found->second;
  throw_if_interrupted();
  const auto values = encoding == Encoding::plain ? drawn_values(name, shape) : drawn_codes(name, shape, encoding);
  const Weight weight = stored_as(encoding, shape, reinterpret_cast<const std::byte*>(values->bits.get()), values);
  return drawn_.emplace(name, weight).first->second;
}

std::optional<Quantization> RandomWeights::quantization() const {
  const Shape row{1, rotation_group};
  return stored_as(encoding_, row, blank_bytes(row), nullptr).quantization();
}

}  // namespace upslope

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

Weight blank(const Shape& shape) {
  constexpr int64_t mapped_bytes = int64_t{4} << 30;
  static const void* const zeros = mmap(nullptr, mapped_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require<Error>(zeros != MAP_FAILED && 2 * shape.count() <= mapped_bytes, "there is no room for a weight of {}",
                 shape);
  return {{shape, DType::bf16}, static_cast<const std::byte*>(zeros), std::make_shared<HostMemory>()};
}

}  // namespace

Weight RandomWeights::take(const std::string& name, const Shape& shape) {
  if (is_blank_) return blank(shape);
  if (const auto found = drawn_.find(name); found != drawn_.end()) return found->second;
  throw_if_interrupted();
  const bool is_norm =
      name.ends_with("gamma") || name.ends_with("running_var") || (shape.rank() == 1 && name.ends_with("weight"));
  const float centre = is_norm ? 1 : 0;
  const int64_t inputs = shape.rank() == 1 || is_norm ? shape[0] : shape.without(0).count();
  const float step = 0x1p-31F / std::sqrt(static_cast<float>(inputs));

  const auto values = std::make_shared<Values>(shape.count());
  constexpr int64_t run = int64_t{1} << 22;
  const auto draw = [&](int64_t first) {
    uint64_t state = std::hash<std::string>()(name + std::to_string(first));
    for (uint16_t& bits : std::span(&values->bits[first], std::min(run, shape.count() - first))) {
      // This is a linear congruential generator, because <random> would take minutes for 14B values.
      state = (state * 6364136223846793005U) + 1442695040888963407U;
      const float value = centre + (step * static_cast<float>(static_cast<int32_t>(state >> 32)));
      bits = static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16);
    }
  };
  {
    std::vector<std::jthread> others;
    for (int64_t first = run; first < shape.count(); first += run) others.emplace_back(draw, first);
    draw(0);
  }
  const Weight weight({shape, DType::bf16}, reinterpret_cast<const std::byte*>(values->bits.get()), values);
  return drawn_.emplace(name, weight).first->second;
}

}  // namespace upslope

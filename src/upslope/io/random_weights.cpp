#include "upslope/io/random_weights.h"

#include <sys/mman.h>

#include <bit>
#include <cmath>

#include "upslope/core/error.h"
#include "upslope/core/interrupt.h"

namespace upslope {
namespace {

struct Values final : HostMemory {
  std::vector<uint16_t> bits;
};

Weight blank(const Shape& shape) {
  constexpr int64_t most_bytes = int64_t{4} << 30;
  static const void* const zeros = mmap(nullptr, most_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require<Error>(zeros != MAP_FAILED && 2 * shape.count() <= most_bytes, "there is no room for a weight of {}", shape);
  return {{shape, DType::bf16}, static_cast<const std::byte*>(zeros), std::make_shared<HostMemory>()};
}

}  // namespace

Weight RandomWeights::take(const std::string& name, const Shape& shape) {
  if (is_blank_) return blank(shape);
  if (const auto found = drawn_.find(name); found != drawn_.end()) return found->second;
  throw_if_interrupted();
  const bool is_norm = name.ends_with("gamma") || (shape.rank() == 1 && name.ends_with("weight"));
  const float centre = is_norm ? 1 : 0;
  const int64_t inputs = shape.rank() == 1 || is_norm ? shape[0] : shape.without(0).count();
  const float step = 0x1p-31F / std::sqrt(static_cast<float>(inputs));

  const auto values = std::make_shared<Values>();
  values->bits.resize(static_cast<size_t>(shape.count()));
  uint64_t state = std::hash<std::string>()(name);
  for (uint16_t& bits : values->bits) {
    state = (state * 6364136223846793005U) + 1442695040888963407U;  // <random> would take minutes over 14B values
    const float value = centre + (step * static_cast<float>(static_cast<int32_t>(state >> 32)));
    bits = static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16);
  }
  const Weight weight({shape, DType::bf16}, reinterpret_cast<const std::byte*>(values->bits.data()), values);
  return drawn_.emplace(name, weight).first->second;
}

}  // namespace upslope

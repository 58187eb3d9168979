#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace upslope {

class Weight;

/// What a LoRA, LoHa or LoKr adds to a weight's rows from `first_row` on, as its factors. The sum is left to a device.
struct WeightUpdate {
  enum class Kind : uint8_t {
    plain,      // factor * up * down, or factor * up where there is no down
    hadamard,   // that times the second such matrix, value by value
    kronecker,  // the Kronecker product of the two
  };

  /// The part of a Kronecker product that is added, since its factors cannot be cut.
  struct Window {
    int64_t first_row = 0;
    int64_t rows = 0;
    std::vector<std::pair<int64_t, int64_t>> columns{};  // the first and the count of each run; none for all of them
  };

  /// DoRA multiplies each updated row, or input channel, by its magnitude over its norm in `direction`.
  struct Magnitudes {
    std::shared_ptr<const Weight> values{};  // [rows, 1] or [1, inputs]; null where it is no DoRA
    std::shared_ptr<const Weight> direction{};
    bool of_inputs = false;
    float strength = 1;  // how far the weight moves towards that result
  };

  int64_t first_row = 0;
  float factor = 1;
  std::shared_ptr<const Weight> up{};    // [rows, rank], or shaped as the rows themselves
  std::shared_ptr<const Weight> down{};  // [rank, all of a row]
  Kind kind = Kind::plain;
  std::shared_ptr<const Weight> second_up{};
  std::shared_ptr<const Weight> second_down{};
  Window window{};
  Magnitudes magnitudes{};

  int64_t row_count() const;
  /// Whether its factors fit each other, and rows of `width` values.
  bool fits(int64_t width) const;
  /// `count` of its own rows from `start` on, for the rows of a weight from `place` on.
  WeightUpdate rows(int64_t start, int64_t count, int64_t place) const;
  bool is_finite() const;
};

}  // namespace upslope

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace upslope {

/// The objects that a pickle describes. Nothing is imported or called: a call is only recorded.
class Pickle {
 public:
  static constexpr size_t most_bytes = 16'000'000;
  static constexpr size_t most_objects = 1'000'000;

  enum class Kind : uint8_t {
    other,
    integer,
    text,
    list,        // or a tuple
    dict,        // items: each key, then its value
    global,      // items: the module, then the name
    call,        // items: the function, its arguments, then any keys and values set on the result
    persistent,  // items: the id
  };

  struct Object {
    Kind kind = Kind::other;
    int64_t integer = 0;
    std::string_view text{};
    std::vector<uint32_t> items{};
  };

  /// Keeps views of `bytes`. Throws an Error where they are not a pickle within the limits.
  explicit Pickle(std::string_view bytes);

  const Object& root() const { return objects_[root_]; }
  /// Throws where there is no such item.
  const Object& item(const Object& whole, size_t index) const;
  /// Also where it is of another kind.
  const Object& item(const Object& whole, size_t index, Kind kind) const;

 private:
  class Parser;

  std::vector<Object> objects_;  // which name each other by index, so that nesting and cycles cost no recursion
  uint32_t root_ = 0;
};

}  // namespace upslope

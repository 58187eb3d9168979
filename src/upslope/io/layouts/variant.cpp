#include "upslope/io/layouts/variant.h"

#include <algorithm>
#include <cctype>

namespace upslope {

std::string letters_and_digits(const std::string& name) {
  std::string kept;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) kept += static_cast<char>(std::tolower(letter));
  }
  return kept;
}

bool is_named(const Config& transformer, std::initializer_list<std::string_view> words) {
  const std::string name = letters_and_digits(transformer.text("_name_or_path", ""));
  return std::ranges::any_of(words, [&](std::string_view word) { return name.find(word) != std::string::npos; });
}

}  // namespace upslope

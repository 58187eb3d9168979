#include "upslope/io/text/unicode.h"

#include <utf8proc.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "upslope/core/error.h"

namespace upslope {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

/// Gives the length of the first character, or less than 1 where there is none.
utf8proc_ssize_t decode(std::string_view text, utf8proc_int32_t& code_point) {
  return utf8proc_iterate(bytes_of(text), std::ssize(text), &code_point);
}

std::string composed(std::string_view text, int options) {
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t length = utf8proc_map(bytes_of(text), std::ssize(text), &result,
                                               static_cast<utf8proc_option_t>(options | UTF8PROC_COMPOSE));
  if (length < 0) throw Error("text cannot be normalised: {}", utf8proc_errmsg(length));
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owned(result, std::free);
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(length)};
}

}  // namespace

size_t valid_utf8_prefix(std::string_view text) {
  size_t valid = 0;
  for (utf8proc_int32_t code_point = 0; valid < text.size();) {
    const utf8proc_ssize_t length = decode(text.substr(valid), code_point);
    if (length < 1 || code_point == 0) break;
    valid += static_cast<size_t>(length);
  }
  return valid;
}

char32_t first_code_point(std::string_view text) {
  utf8proc_int32_t code_point = 0;
  decode(text, code_point);
  return static_cast<char32_t>(code_point);
}

std::string to_utf8(char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code_point), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::vector<std::string_view> characters(std::string_view text) {
  std::vector<std::string_view> parts;
  for (utf8proc_int32_t code_point = 0; !text.empty(); text.remove_prefix(parts.back().size())) {
    const utf8proc_ssize_t length = decode(text, code_point);
    require<Error>(length > 0, "text is not UTF-8");
    parts.push_back(text.substr(0, static_cast<size_t>(length)));
  }
  return parts;
}

std::vector<std::string_view> graphemes(std::string_view text) {
  std::vector<std::string_view> clusters;
  utf8proc_int32_t state = 0;
  utf8proc_int32_t previous = 0;
  for (const std::string_view character : characters(text)) {
    const auto current = static_cast<utf8proc_int32_t>(first_code_point(character));
    if (clusters.empty() || utf8proc_grapheme_break_stateful(previous, current, &state)) {
      clusters.push_back(character);
    } else {
      clusters.back() = {clusters.back().begin(), character.end()};
    }
    previous = current;
  }
  return clusters;
}

std::string to_upper(std::string_view text) {
  std::string upper;
  for (const std::string_view character : characters(text)) {
    // utf8proc gives the capital sharp s, where Unicode's full mapping gives two letters.
    const auto code_point = static_cast<utf8proc_int32_t>(first_code_point(character));
    upper += character == "ß" ? "SS" : to_utf8(static_cast<char32_t>(utf8proc_toupper(code_point)));
  }
  return upper;
}

std::string nfc(std::string_view text) { return composed(text, UTF8PROC_STABLE); }

std::string nfkc(std::string_view text) { return composed(text, UTF8PROC_STABLE | UTF8PROC_COMPAT); }

}  // namespace upslope

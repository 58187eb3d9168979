#include "upslope/io/json.h"

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"

namespace upslope {
namespace {

constexpr size_t max_bytes = 100'000'000;
constexpr int max_levels = 32;

// Deep nesting is refused because copying and printing a value are recursive, although the parser is not.
bool nests_too_deep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      if (++depth > max_levels) return true;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return false;
}

// Python writes NaN and the infinities as bare words, which JSON forbids. Once they are quoted, code that expects a
// number refuses them by name.
std::string with_non_finite_quoted(std::string_view text) {
  std::string quoted;
  size_t copied = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      i += text[i] == '\\' ? 1 : 0;
      continue;
    }
    if (text[i] != '-' && text[i] != 'I' && text[i] != 'N') continue;
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (text[i] != word[0] || !text.substr(i).starts_with(word)) continue;
      quoted.append(text.substr(copied, i - copied)).append(1, '"').append(word).append(1, '"');
      copied = i + word.size();
      i = copied - 1;
      break;
    }
  }
  return quoted.append(text.substr(copied));
}

}  // namespace

Json parse_json_object(std::string_view text, std::string_view origin) {
  require_input(text.size() <= max_bytes, "{} is {} bytes of JSON; the limit is {}. Check that it is the right file",
                origin, text.size(), max_bytes);
  require_input(!nests_too_deep(text), "{} nests deeper than {} levels. Check that it is the right file", origin,
                max_levels);
  try {
    Json value = Json::parse(text);
    // The excerpt is made only on failure, since it prints the whole value first.
    if (!value.is_object())
      throw InputError("{} holds {}, but must hold a JSON object. Download it again", origin, excerpt(value));
    return value;
  } catch (const Json::exception& error) {
    throw InputError("{} is not valid JSON in UTF-8 ({:.200}). Mend it or download it again", origin, error.what());
  }
}

Json read_json_object(const std::filesystem::path& path) {
  const MappedFile file(path);
  // A file that is too large is refused without being read.
  if (file.text().size() > max_bytes) return parse_json_object(file.text(), path.string());
  return parse_json_object(with_non_finite_quoted(file.text()), path.string());
}

std::string excerpt(const Json& value) {
  constexpr size_t longest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= longest ? text : text.substr(0, longest) + "...";
}

}  // namespace upslope

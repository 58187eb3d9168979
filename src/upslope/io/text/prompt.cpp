#include "upslope/io/text/prompt.h"

#include "upslope/core/error.h"
#include "upslope/io/text/html.h"
#include "upslope/io/text/lines.h"
#include "upslope/io/text/regex.h"
#include "upslope/io/text/unicode.h"

namespace upslope {
namespace {

constexpr size_t longest_prompt = 100'000;

std::string fix_characters(const std::string& text) {
  static const Regex c1_control(R"([\x{80}-\x{9f}])");
  static const Regex ligature_or_wide(R"([ĲĳŉǄ-ǌǱ-ǳﬀ-ﬆ\x{3000}\x{ff01}-\x{ffef}])");
  static const Regex single_quote(R"([\x{2bc}\x{2018}-\x{201b}])");
  static const Regex double_quote(R"([\x{201c}-\x{201f}])");
  static const Regex terminal_escape(R"(\e\[[\d;]*[a-zA-Z])");
  static const Regex control(R"([\x00-\x08\x0b\x0e-\x1f\x7f\x{206a}-\x{206f}\x{feff}\x{fff9}-\x{fffc}])");

  std::string fixed = c1_control.replace(text, [](std::string_view c) { return windows_1252(first_code_point(c)); });
  fixed = ligature_or_wide.replace(fixed, [](std::string_view c) { return c == "ﬅ" ? "ſt" : nfkc(c); });
  fixed = double_quote.replace(single_quote.replace(fixed, "'"), "\"");
  return nfc(control.replace(terminal_escape.replace(fixed, ""), ""));
}

std::string fix_text(std::string_view text) {
  constexpr int max_rounds = 16;  // each round undoes one level of escaping
  static const Regex line(R"([^\n]+)");
  bool is_markup = false;  // As in ftfy, text from the first '<' on counts as HTML, and its references are kept.
  return line.replace(text, [&](std::string_view original) {
    is_markup = is_markup || original.find('<') != std::string_view::npos;
    std::string fixed(original);
    std::string before;
    for (int round = 0; round < max_rounds && fixed != before; ++round) {
      before = fixed;
      fixed = fix_characters(is_markup ? fixed : unescape_whole_references(fixed));
    }
    return fixed;
  });
}

std::string fold_white_space(std::string_view text) {
  static const Regex space(R"([\t-\r\x1c-\x1f\x{85}\p{Z}]+)");
  static const Regex edge("^ | $");
  return edge.replace(space.replace(text, " "), "");
}

}  // namespace

std::string problem_with_prompt(std::string_view text) {
  if (const size_t valid = valid_utf8_prefix(text); valid < text.size()) {
    return fmt::format("is not UTF-8 text, from byte {} on. Save or convert it as UTF-8", valid + 1);
  }
  if (text.size() <= longest_prompt) return "";
  return fmt::format("is {} bytes long; the limit is {}. Shorten it", text.size(), longest_prompt);
}

void require_valid_prompt(std::string_view text, std::string_view origin) {
  const std::string problem = problem_with_prompt(text);
  require_input(problem.empty(), "{} {}", origin, problem);
}

std::vector<std::string> read_prompt_file(const std::filesystem::path& path) {
  std::vector<std::string> prompts;
  size_t number = 0;
  for (const std::string& line : read_lines(path, "--prompt_file")) {
    require_valid_prompt(line, fmt::format("line {} of --prompt_file {}", ++number, path.string()));
    if (!fold_white_space(line).empty()) prompts.push_back(line);
  }
  require_input(!prompts.empty(), "--prompt_file {} holds no prompt. Put one on each line", path.string());
  return prompts;
}

std::string clean_prompt(std::string_view text) {
  return fold_white_space(unescape_html(unescape_html(fix_text(text))));
}

}  // namespace upslope

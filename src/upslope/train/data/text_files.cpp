#include "upslope/train/data/text_files.h"

#include <algorithm>
#include <fstream>

#include "upslope/core/error.h"
#include "upslope/io/text/unicode.h"

namespace upslope::train {
namespace {

constexpr uintmax_t largest_text_file = uintmax_t{256} << 20;

std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") plain += text[i] == '\r' ? '\n' : text[i];
  }
  return plain;
}

class CsvParser {
 public:
  CsvParser(std::string_view text, std::string origin) : rest_(text), origin_(std::move(origin)) {
    if (const size_t first = text.find_first_of(",;\t"); first < text.find('\n')) stops_[0] = text[first];
  }

  bool is_done() const { return rest_.empty(); }

  CsvRow row() {
    CsvRow next{line_, {field()}};
    while (skip(stops_[0])) next.fields.push_back(field());
    require_input(skip('\n') || is_done(),
                  "line {} of {} has text after a closing quote. Put the whole caption in quotes, and double each "
                  "quote in it",
                  line_, origin_);
    ++line_;
    return next;
  }

 private:
  bool skip(char c) {
    const bool is_next = rest_.starts_with(c);
    if (is_next) rest_.remove_prefix(1);
    return is_next;
  }

  std::string take_until(std::string_view stops) {
    std::string taken(rest_.substr(0, rest_.find_first_of(stops)));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  std::string field() {
    skip_spaces();
    if (!skip('"')) return take_until(stops_);
    std::string value;
    while (true) {
      value += take_until("\"");
      require_input(skip('"'), "line {} of {} opens a quote that is never closed. Close it", line_, origin_);
      if (!skip('"')) break;
      value += '"';
    }
    line_ += std::ranges::count(value, '\n');
    skip_spaces();
    return value;
  }

  std::string_view rest_;
  std::string origin_;
  std::string stops_ = ",\n";
  int64_t line_ = 1;
};

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  require_input(!error, "{} cannot be read: {}. Check the file", path.string(), error.message());
  require_input(size <= largest_text_file, "{} is over the limit of {} MiB. Split the data", path.string(),
                largest_text_file >> 20);
  std::string text(size, 0);
  const bool was_read = std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text)).good();
  require_input(was_read, "{} cannot be read. Check its permissions", path.string());

  if (text.starts_with("\ufeff")) text.erase(0, std::string_view("\ufeff").size());
  text = with_plain_line_ends(text);
  const size_t valid = valid_utf8_prefix(text);
  require_input(valid == text.size(),
                "line {} of {} is not UTF-8 text: it may be UTF-16, GBK or Windows-1252. Save it as UTF-8",
                1 + std::ranges::count(std::string_view(text).substr(0, valid), '\n'), path.string());
  return text;
}

std::vector<CsvRow> parse_csv(std::string_view text, const std::string& origin) {
  std::vector<CsvRow> rows;
  for (CsvParser parser(text, origin); !parser.is_done();) {
    CsvRow row = parser.row();
    if (!std::ranges::all_of(row.fields, &std::string::empty)) rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace upslope::train

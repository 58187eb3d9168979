#pragma once

// Text as editors and spreadsheets save it.

#include <filesystem>
#include <string>
#include <vector>

namespace upslope::train {

/// A UTF-8 file, with plain line ends and no byte order mark. Anything else is an InputError.
std::string read_text_file(const std::filesystem::path& path);

struct CsvRow {
  int64_t line;  // on which it starts
  std::vector<std::string> fields;
};

/// RFC 4180, with whichever of comma, semicolon and tab comes first. Blank lines are passed over.
std::vector<CsvRow> parse_csv(std::string_view text, const std::string& origin);

}  // namespace upslope::train

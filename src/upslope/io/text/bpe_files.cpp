#include "upslope/io/text/bpe_files.h"

#include "upslope/core/error.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/regex.h"

namespace upslope {

int32_t to_id(const Json& value) {
  if (!value.is_number_unsigned() || value > INT32_MAX) throw Error("{} is not a token's number", excerpt(value));
  return value.get<int32_t>();
}

BytePairEncoding::Ids ids_in(const Json& pieces) {
  BytePairEncoding::Ids ids(pieces.size());
  for (const auto& [piece, id] : pieces.items()) ids[piece] = to_id(id);
  return ids;
}

std::pair<std::string, std::string> split_merge(std::string_view line) {
  const size_t space = line.find(' ');
  require<Error>(space != std::string_view::npos, "the merge {:.80?} is not two pieces", line);
  return {std::string(line.substr(0, space)), std::string(line.substr(space + 1))};
}

BytePairEncoding::Merges merges_in(const Json& list) {
  BytePairEncoding::Merges merges;
  for (const Json& each : list) {
    merges.push_back(each.is_string() ? split_merge(each.get<std::string>())
                                      : each.get<BytePairEncoding::Merges::value_type>());
  }
  return merges;
}

BytePairEncoding::Merges read_merges(const std::filesystem::path& folder) {
  static const Regex line(R"([^\r\n]+)");
  constexpr size_t max_bytes = 16'000'000;
  const MappedFile lines(folder / "merges.txt");
  require<Error>(lines.text().size() <= max_bytes, "merges.txt is over the limit of {} bytes", max_bytes);
  BytePairEncoding::Merges merges;
  for (const std::string& each : line.matches(lines.text())) {
    if (!each.starts_with("#version")) merges.push_back(split_merge(each));
  }
  return merges;
}

Json read_if_there(const std::filesystem::path& path) {
  return lexists(path) ? read_json_object(path) : Json::object();
}

Tokenizer::Vocabulary read_or_refuse(const std::filesystem::path& folder, std::string_view kind,
                                     const std::function<Tokenizer::Vocabulary()>& read) {
  try {
    return read();
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError("{} is not a {} tokenizer: {:.200}. Download it again", folder.string(), kind, error.what());
  }
}

}  // namespace upslope

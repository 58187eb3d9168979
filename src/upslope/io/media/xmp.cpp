#include "upslope/io/media/xmp.h"

#include <fmt/format.h>

#include "upslope/io/text/html.h"
#include "upslope/io/text/unicode.h"

namespace upslope {

std::string xmp_with_description(std::string_view text) {
  std::string escaped;
  for (const char c : text) escaped += c == '&' || c == '<' || c == '>' ? fmt::format("&#{:d};", c) : std::string(1, c);
  return fmt::format(
      R"(<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">)"
      R"(<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:description><rdf:Alt>)"
      R"(<rdf:li xml:lang="x-default">{}</rdf:li></rdf:Alt></dc:description></rdf:Description></rdf:RDF></x:xmpmeta>)",
      escaped);
}

std::string description_in_xmp(std::string_view xmp) {
  for (const std::string_view before : {"<dc:description>", "<rdf:li", ">"}) {
    const size_t at = xmp.find(before);
    if (at == std::string_view::npos) return "";
    xmp.remove_prefix(at + before.size());
  }
  const std::string_view text = xmp.substr(0, xmp.find('<'));
  return valid_utf8_prefix(text) == text.size() ? unescape_html(text) : "";
}

}  // namespace upslope

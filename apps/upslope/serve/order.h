#pragma once

#include "serve/http.h"
#include "upslope/io/json.h"
#include "upslope/options/arguments.h"

namespace upslope::serve {

/// The bytes of each uploaded file, by the name of its input.
using Uploads = std::map<std::string, std::vector<std::string>>;

/// The field that an input is uploaded as. OpenAI's routes have a name of their own for the first frame.
inline std::string upload_field(const std::string& input) { return input == "image" ? "input_reference" : input; }
/// Returns the input that is uploaded as this field, or an empty string if no family has one.
std::string input_uploaded_as(std::string_view field);

/// What a client asks for, as flags of `generate`. None of them names a file, and the seed is a number.
struct Order {
  bool is_video = true;
  Arguments::Values flags{};
  std::vector<std::string> loras{};  // Each is NAME or NAME:STRENGTH, with a name from --lora_modules.
  Uploads uploads{};

  /// Returns the results' `output_format`, which is also their files' ending.
  std::string ending() const;
  std::string media_type() const { return (is_video ? "video/" : "image/") + ending(); }
  /// Returns `output_compression`, which is the quality of a JPEG or a WebP.
  std::optional<int> quality() const;

  /// Returns the fields that would repeat this request, except its uploads. They hold no derived setting.
  Json fields() const;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Order, is_video, flags, loras)
};

}  // namespace upslope::serve

#include "serve/openapi.h"

#include "serve/embedded.h"
#include "serve/field_schemas.h"
#include "serve/guard.h"

namespace upslope::serve {
namespace {

std::string with_replaced(std::string text, std::string_view old, std::string_view replacement) {
  for (size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += replacement.size())
    text.replace(at, old.size(), replacement);
  return text;
}

/// The routes of videos and of images are described once, with KIND and Kind in place of the word.
Json with_both_kinds(const Json& paths) {
  const std::string text = paths.dump();
  Json both = Json::object();
  for (const auto& [word, capitalised] : {std::pair{"video", "Video"}, {"image", "Image"}})
    both.update(Json::parse(with_replaced(with_replaced(text, "KIND", word), "Kind", capitalised)));
  return both;
}

/// Each request's schema in the file has only the fields that are its own.
void add_request_fields(Json& schemas, const Catalogue& catalogue) {
  const Model& model = catalogue.base();
  Json shared = schemas["SharedFields"];
  schemas.erase("SharedFields");
  shared.update(option_schemas(catalogue));
  shared["background"]["enum"] = {"auto", model.vae().channels() == 4 ? "transparent" : "opaque"};
  if (catalogue.loras().empty()) shared.erase("lora");

  for (const std::string name : {"VideoRequest", "ImageRequest", "GenerationRequest", "EditRequest"}) {
    Json fields = shared;
    if (name != "VideoRequest") fields.erase("num_frames");
    Json required{"prompt"};
    for (const InputSpec& input : model.inputs()) {
      const bool is_edited = name == "EditRequest" && input.name == "image";
      const std::string field = is_edited ? input.name : upload_field(input.name);
      fields[field] = input_schema(input);
      if (input.is_required || is_edited) required.push_back(field);
    }
    Json& schema = schemas[name];
    schema["properties"].update(fields);
    schema["required"] = required;
  }
}

}  // namespace

Json openapi_description(const std::vector<HttpServer::Route>& routes, const Catalogue& catalogue) {
  Json description = Json::parse(embedded_file("openapi.json"));
  Json described = with_both_kinds(std::exchange(description["paths"], Json::object()));
  for (const auto& [method, pattern] : routes) {
    // A route's parameter is written as :id, or as a regular expression at its end.
    const size_t group = pattern.find('(');
    const std::string path =
        group == std::string::npos ? with_replaced(pattern, ":id", "{id}") : pattern.substr(0, group) + "{id}";
    Json operation = described[path][in_lower_case(method)];
    if (operation.is_null()) throw Error("openapi.json does not describe {} {}", method, path);
    operation["responses"]["default"] = {{"$ref", "#/components/responses/Error"}};
    description["paths"][path][in_lower_case(method)] = operation;
  }
  description["info"]["title"] = "Upslope, serving " + catalogue.name;
  add_request_fields(description["components"]["schemas"], catalogue);
  return description;
}

}  // namespace upslope::serve

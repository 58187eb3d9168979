#include "serve/page.h"

#include "serve/embedded.h"
#include "upslope/models/registry.h"

namespace upslope::serve {

HttpReply page_file(const std::string& name) {
  static const std::map<std::string, std::string> types{
      {".html", "text/html"}, {".css", "text/css"}, {".js", "text/javascript"}, {".svg", "image/svg+xml"}};
  // The browser runs the page's own files and nothing inline, and fetches from nowhere else.
  constexpr const char* policy =
      "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src blob:; "
      "connect-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";
  const std::string_view text = embedded_file("page/" + name);
  if (text.empty()) throw Refusal(404, "", "the page has no file {:.80?}", name);
  return {.type = types.at(name.substr(name.rfind('.'))) + "; charset=utf-8",
          .body = std::string(text),
          .headers = {{"Content-Security-Policy", policy}}};
}

Json form_hints(const Model& model) {
  const auto rules = model.image_to_image();
  const bool stretches = rules && rules->size == ImageToImage::Size::of_model;
  Json hints{{"size_multiple", model.geometry().spatial_scale * model.geometry().patch},
             {"ignores_input_shape", stretches || model.options().has("max_area")}};
  if (model.name() == demo_folder().filename()) {
    hints["example_prompt"] = "a red ball moving left in the snow";
    hints["description"] =
        "This small demo model knows a ball, square, triangle or star in six colours, moving left, right, up or down, "
        "at night, over the sea, in the desert or in the snow.";
  }
  return hints;
}

}  // namespace upslope::serve

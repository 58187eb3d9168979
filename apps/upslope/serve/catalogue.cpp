#include "serve/catalogue.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/io/media/picture_bytes.h"
#include "upslope/pipelines/sampling_flags.h"
#include "upslope/pipelines/shortcut_flags.h"

namespace upslope::serve {

std::vector<std::string> Catalogue::loras() const {
  std::vector<std::string> names;
  for (const auto& [lora, model] : models) {
    if (!lora.empty()) names.push_back(lora);
  }
  return names;
}

const std::shared_ptr<const Model>& Catalogue::model_for(const Order& order) const {
  if (const auto found = models.find(order.lora); found != models.end()) return found->second;
  throw InputError("--lora {:?} is not among the names that this server was started with, {}", order.lora, loras());
}

JobPlan Catalogue::plan_for(const Order& order, Listener& listener) const {
  constexpr int64_t most_uploaded_pixels = 64'000'000;
  const Model& model = *model_for(order);
  require_input(!order.image.empty() || model.image_use() != ImageUse::needed,
                "--image is missing: {} makes a video from a picture. Upload one", name);
  require_input(order.image.empty() || model.image_use() != ImageUse::none,
                "--image cannot be used: {} works from text alone. Leave it out", name);
  std::optional<Picture> image;
  if (!order.image.empty()) image = decode_picture(order.image, "--image", most_uploaded_pixels);

  const Arguments arguments(order.flags);
  JobPlan plan = read_plan(arguments, model, listener, std::move(image));
  plan.max_device_memory = max_device_memory;
  const Settings& s = plan.settings;
  const int64_t pixels = s.width * s.height * s.num_frames * std::ssize(s.prompt);
  require_input(pixels <= max_pixels,
                "--width {} --height {} --num_frames {} make {} pixels in all; this server's limit is {}. Ask for less",
                s.width, s.height, s.num_frames, pixels, max_pixels);

  plan.settings = with_shortcuts(arguments, model, plan.settings, placement, degrees, listener);
  return plan;
}

}  // namespace upslope::serve

#include "serve/uploads.h"

#include <algorithm>

#include "upslope/engine/input_flags.h"
#include "upslope/engine/mask.h"
#include "upslope/io/media/clip_bytes.h"
#include "upslope/io/media/picture_bytes.h"

namespace upslope::serve {
namespace {

constexpr PixelLimits upload_limits{.in_a_frame = 64'000'000, .in_all = 256'000'000};

bool has_hole(const Picture& picture) { return std::ranges::count(picture.alpha, 0) > 0; }

/// Whether the model can only start from a picture, and cannot take it as a reference.
bool only_redraws(const Model& model) { return std::ranges::count(model.own_inputs(), "image", &InputSpec::name) == 0; }

/// OpenAI's inpainting model takes a picture's transparency as its mask, and its editing models do not.
bool masks_by_transparency(const Model& model) {
  const std::vector<InputSpec> inputs = model.inputs();
  const auto mask = std::ranges::find(inputs, "mask", &InputSpec::name);
  return mask != inputs.end() && model.vae().channels() < 4 && (mask->is_required || only_redraws(model));
}

/// Whether width and height give only the result's aspect ratio, and max_area its pixels.
bool scales_to_area(const Order& order, const Model& model) {
  return model.options().has("max_area") && !order.uploads.contains("mask");
}

/// A pipeline whose default size ignores the picture gets that area in the picture's shape.
void keep_aspect_ratio(Order& order, const Inputs& inputs, const Model& model) {
  Arguments::Values& flags = order.flags;
  if (flags.contains("width") || flags.contains("height")) return;
  const Settings usual = model.defaults(inputs, Arguments(flags));
  const Picture& picture = inputs.at("image")[0];
  const int64_t multiple = model.geometry().spatial_scale * model.geometry().patch;
  const ImageSize size = GivenSize{}.keeping_aspect_ratio(ImageSize::of(picture), usual.height * usual.width, multiple);
  flags["width"] = {std::to_string(size.width)};
  flags["height"] = {std::to_string(size.height)};
  keep_size(order, model);
}

}  // namespace

void keep_size(Order& order, const Model& model) {
  if (!scales_to_area(order, model)) return;
  const Arguments given(order.flags);
  const int64_t area = given.whole("width", 1, 1, 8192) * given.whole("height", 1, 1, 8192);
  order.flags.insert({"max_area", {std::to_string(area)}});
}

std::string file_in_data_url(const std::string& field, std::string_view url) {
  constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const size_t comma = url.find(',');
  if (!url.starts_with("data:") || comma == std::string_view::npos || !url.substr(0, comma).ends_with(";base64")) {
    throw Refusal(400, field, "{} must be an upload or a data URL in base64: this server opens no path and no URL",
                  field);
  }
  std::string file;
  size_t bits = 0;
  size_t count = 0;
  for (const char digit : url.substr(comma + 1, url.find_last_not_of("=\r\n") - comma)) {
    if (digit == '\r' || digit == '\n') continue;
    const size_t value = digits.find(digit);
    if (value == std::string_view::npos) throw Refusal(400, field, "{} is not valid base64. Encode it again", field);
    bits = (bits << 6) | value;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    file += static_cast<char>(bits >> count);
  }
  return file;
}

Inputs decode_uploads(const Uploads& uploads, const Model& model) {
  // A small file can hold a huge picture, so the files are counted before any is decoded.
  for (const auto& [input, files] : uploads) require_taken(input, files.size(), model);
  Inputs inputs;
  PixelLimits left = upload_limits;
  for (const auto& [input, files] : uploads) {
    for (const std::string& file : files) {
      std::vector<Picture> frames;
      try {
        frames = model.is_clip(input) ? decode_frames(file, left)
                                      : std::vector{load_picture(file, "it", left.in_a_frame).picture};
      } catch (const InputError& error) {
        throw OptionError(Message::format("{} cannot be used: {}", Field{input}, error.what()));
      }
      left.in_all -= std::ssize(frames) * frames[0].height * frames[0].width;
      require_option(left.in_all >= 0, "{} takes the uploads past their limit of {} million pixels. Scale them down",
                     Field{input}, upload_limits.in_all / 1'000'000);
      std::ranges::move(frames, std::back_inserter(inputs[input]));
    }
  }
  return inputs;
}

void translate_edit(Order& order, const Model& model, Listener& listener) {
  const Inputs inputs = decode_uploads(order.uploads, model);
  const Picture& image = inputs.at("image")[0];
  const auto mask_hole_of = [&](const Picture& picture) {
    order.uploads["mask"] = {encode_png(mask_of_transparency(picture, 0))};
  };
  if (inputs.contains("mask")) {
    if (has_hole(inputs.at("mask")[0])) mask_hole_of(inputs.at("mask")[0]);
  } else if (has_hole(image) && masks_by_transparency(model)) {
    listener.warn(
        Message::format("there is no {}, so the transparent part of {} is repainted", Field{"mask"}, Field{"image"}));
    mask_hole_of(image);
    if (model.image_to_image()) order.flags.insert({"strength", {"1"}});  // The hole has nothing to keep.
  } else if (only_redraws(model) && order.flags.insert({"strength", {"0.6"}}).second) {
    listener.warn(Message::format("this model redraws {} and follows no instruction; using a {} of 0.6", Field{"image"},
                                  Field{"strength"}));
  }
  const auto rules = model.image_to_image();
  const bool is_start = order.flags.contains("strength") || order.uploads.contains("mask");
  const bool stretches = is_start && rules && rules->size == ImageToImage::Size::of_model;
  if (stretches || scales_to_area(order, model)) keep_aspect_ratio(order, inputs, model);
}

}  // namespace upslope::serve

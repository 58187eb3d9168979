#include "upslope/models/flux/kontext.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "upslope/models/flux/magcache_tables.h"
#include "upslope/models/flux/text_to_image.h"

namespace upslope::flux {
namespace {

constexpr FamilySetting<int64_t> max_area{"max_area"};

/// Kontext was trained on pictures of these sides. The nth from the start goes with the nth from the end.
constexpr std::array<int64_t, 17> preferred_sides{672,  688,  720,  752,  800,  832,  880,  944, 1024,
                                                  1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568};

double aspect_ratio(ImageSize size) { return static_cast<double>(size.width) / static_cast<double>(size.height); }

/// Returns the preferred resolution whose aspect ratio is nearest to that of the picture in whole tokens.
ImageSize preferred_resolution(const Picture& picture, int64_t multiple) {
  const double wanted = aspect_ratio(ImageSize::of(picture).rounded_down(multiple));
  std::array<ImageSize, preferred_sides.size()> sizes{};
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = {preferred_sides[sizes.size() - 1 - i], preferred_sides[i]};
  const auto distance = [&](ImageSize size) { return std::abs(aspect_ratio(size) - wanted); };
  return std::ranges::min(sizes, {}, distance).rounded_down(multiple);
}

class Kontext final : public Flux {
 public:
  explicit Kontext(const ModelFiles& files) : Flux(files) {}

  std::vector<InputSpec> own_inputs() const override { return {{.name = "image", .is_usual = true}}; }

  std::optional<MagCacheTable> magcache(const Settings& /*settings*/) const override {
    return is_like_dev() ? std::optional(magcache_kontext()) : std::nullopt;
  }

  std::optional<ImageToImage> image_to_image() const override {
    return ImageToImage{.samples_posterior = false, .inpainting_strength = 1, .discards_a_draw = true};
  }

  // The width and the height give only the aspect ratio, and inpainting ignores them.
  ImageSize size_for(const GivenSize& /*given*/, const Inputs& inputs, const Settings& settings) const override {
    if (inputs.contains("mask")) return preferred_resolution(inputs.at("image")[0], token_side());
    const auto area = static_cast<double>(max_area.of(settings).value_or(int64_t{1024} * 1024));
    const double ratio = aspect_ratio({settings.height, settings.width});
    const ImageSize scaled{std::llrint(std::sqrt(area / ratio)), std::llrint(std::sqrt(area * ratio))};
    return scaled.rounded_down(token_side());
  }

  Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                             const EncodeContext& context) const override {
    Conditioning encoded = Model::encode_inputs(inputs, settings, context);
    const std::vector<Picture>& image = inputs.at("image");
    const ImageSize size = preferred_resolution(image[0], token_side());
    const bool is_start = encoded.contains(start_mean_key) && size == ImageSize{settings.height, settings.width};
    encoded[reference_key] = is_start ? encoded.at(start_mean_key) : encode(image, size, context).mean;
    return encoded;
  }

  TrainingInfo training_info() const override {
    TrainingInfo info = Flux::training_info();
    info.control = {"image", {{reference_key, {vae().latent_channels(), 1, -1, -1}}}};
    return info;
  }

  Conditioning encode_training_inputs(const Inputs& inputs, const Settings& /*settings*/,
                                      const EncodeContext& context) const override {
    if (inputs.empty()) return {};
    return {{reference_key, encode_unscaled(inputs.at("image"), context)}};
  }

 protected:
  void check_settings(Settings& settings, Listener& listener) const override {
    Flux::check_settings(settings, listener);
    const bool inpaints = settings.count_of("mask") > 0;
    if (inpaints && max_area.of(settings)) {
      listener.warn(Message::format("{} has no effect with a {}, since Kontext inpaints at its preferred resolutions",
                                    Field{max_area.name}, Field{"mask"}));
    }
    // Scaling a rounded size to the requested area again could change it. Scaling it to its own area does not, so a job
    // that is repeated from its record keeps its size.
    max_area.set(settings, inpaints ? std::nullopt : std::optional(settings.height * settings.width));
  }

 private:
  int64_t token_side() const { return vae().spatial_scale() * patch; }

  Settings default_settings() const override { return defaults_with(28, 3.5); }
  void adapt_defaults(Settings& /*settings*/, const Inputs& /*inputs*/, const Arguments& /*given*/) const override {}
  SettingsTable own_options() const override { return kontext_options(); }
};

}  // namespace

SettingsTable kontext_options() {
  const SettingsTable::Row area{.name = max_area.name,
                                .member = max_area.member(),
                                .help =
                                    "FLUX.1 Kontext: the pixels in the result, 1048576 by default. --width and "
                                    "--height give only its aspect ratio",
                                .limits = {{1, 8192 * 8192}}};
  return flux_options() + SettingsTable({area});
}

std::unique_ptr<Model> open_kontext(const ModelFiles& files) { return std::make_unique<Kontext>(files); }

}  // namespace upslope::flux

#pragma once

// Upslope's public C++ interface: `upslope generate` with the model kept loaded. docs/python.md describes it.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace upslope {

/// A model on one device. It makes one result at a time.
///
/// A wrong flag or file throws std::invalid_argument, whose message names it. Other failures are std::runtime_error.
class Generator {
 public:
  /// The flags of `upslope generate`, without the dashes. A name is repeated for each of several values, and a switch
  /// is on with the value "true".
  using Flags = std::multimap<std::string, std::string>;

  /// Each callback runs on the caller's thread, and may be null. An exception from one stops the work, and reaches the
  /// caller.
  struct Callbacks {
    /// The stages are "download", "load", "encode", "denoise" and "decode".
    std::function<void(std::string_view stage, double done, int64_t total)> progress{};
    /// Called after each denoising step of each prompt. Steps count from 0.
    std::function<void(int64_t step, double timestep)> step{};
    std::function<void(std::string_view message)> warning{};
    /// May overwrite the standard normal values that the seed gave. A prompt's draws count from 0, in diffusers' order:
    /// the VAE's sample of a start picture, if the model takes one, and then the initial latents. Some samplers make
    /// one more draw at each step. Unless `seed` is among the flags, the result then records no seed.
    std::function<void(int64_t prompt, int64_t draw, std::span<float> values)> noise{};
    /// If this is set, it gets the VAE's draws in place of `noise`. diffusers takes each once for all prompts.
    std::function<void(int64_t prompt, int64_t draw, std::span<float> values)> vae_noise{};
  };

  /// A picture in memory, with eight bits for each of red, green and blue, and optionally for alpha.
  struct Image {
    int64_t height;
    int64_t width;
    std::span<const uint8_t> pixels;
  };

  /// Pictures in place of the files that input flags such as `image` name. A name is repeated for each of several
  /// pictures, and for each frame of a clip.
  using Images = std::multimap<std::string, Image>;

  /// What denoising starts from, as diffusers' `latents`: noise, or with a strength a picture that is already noised.
  /// The shape is that of a result with `output_type` latent, or the unpacked [prompts, channels, height, width].
  struct Latents {
    std::vector<int64_t> shape;
    std::span<const float> values;
  };

  class Result {
   public:
    /// The values are [prompts, frames, height, width, 3], from 0 to 1, or have 4 channels if the model makes alpha.
    /// With `output_type` latent, they are the latents in diffusers' layout.
    const std::vector<int64_t>& shape() const;
    std::span<float> values() const;
    /// Returns the job's record as a JSON object: the model, the other inputs, and the settings in force.
    std::string settings() const;
    /// Writes what `--output` would, and returns the files' names.
    std::vector<std::filesystem::path> save(const std::filesystem::path& path) const;
    /// The quality of a JPEG or WebP is from 0 to 100, as `--output_quality`.
    std::vector<std::filesystem::path> save(const std::filesystem::path& path, std::optional<int> quality) const;

   private:
    friend class Generator;
    struct Contents;

    explicit Result(std::shared_ptr<Contents> contents);

    std::shared_ptr<Contents> contents_;
  };

  /// Loads a model. The flags name the model, its components, its LoRAs and the device.
  explicit Generator(const Flags& flags = {});
  Generator(const Flags& flags, const Callbacks& callbacks);
  Generator(Generator&& other) noexcept;
  Generator& operator=(Generator&& other) noexcept;
  ~Generator();

  /// Runs one job, which the flags describe. A single `image` is the input of that name.
  Result generate(const Flags& flags);
  Result generate(const Flags& flags, const Callbacks& callbacks, const Image* image = nullptr);
  Result generate(const Flags& flags, const Images& images, const Callbacks& callbacks,
                  const Latents* latents = nullptr);

  /// Replaces all LoRAs, including those that the model was loaded with, by those of the flags `lora`,
  /// `lora_high_noise` and `lora_low_noise`. The next job rewrites only the weights that they touch, and gives what a
  /// model that was loaded with them would. If this throws, the LoRAs stay as they were. Returns the components that
  /// they change, such as "transformer".
  std::vector<std::string> set_loras(const Flags& flags, const Callbacks& callbacks);
  std::vector<std::string> set_loras(const Flags& flags);

  /// Returns the device's name, such as "cuda:0".
  std::string device() const;

  /// Finalises the vendors' libraries that need it before the process exits, such as Ascend's. Call it last in `main`.
  static void shut_down();

 private:
  struct Loaded;

  std::unique_ptr<Loaded> loaded_;
};

}  // namespace upslope

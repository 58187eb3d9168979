#pragma once

#include <map>
#include <memory>
#include <string>

#include "upslope/io/model_files.h"
#include "upslope/models/draws.h"
#include "upslope/models/image_size.h"
#include "upslope/models/image_to_image.h"
#include "upslope/models/magcache_table.h"
#include "upslope/models/training_info.h"
#include "upslope/models/transformer.h"
#include "upslope/models/vae/vae.h"
#include "upslope/nn/blocks.h"

namespace upslope {

/// How a model's pixels, latents and tokens relate.
struct Geometry {
  int64_t channels;
  int64_t spatial_scale;  // One latent covers this many pixels along each side.
  /// Each latent frame but the first decodes to this many frames. It is 0 for a model of pictures.
  int64_t temporal_scale;
  int64_t patch;         // One token covers patch x patch latents.
  int64_t most_patches;  // The model takes at most this many tokens along any axis.
  int64_t heads;
  int64_t head_dim;
};

/// Classifier-free guidance in one step: the velocity is cond + (scale - 1) * (cond - uncond).
struct Guidance {
  float scale = 1;  // At 1, the step has no pass with the negative prompt.
  /// Corrects the guided velocity of some tokens, given their `cond`. Both are patches. It may be null.
  std::function<Tensor(const Tensor& guided, const Tensor& cond)> rescale{};
};

/// The polynomial with which TeaCache (Liu et al. 2024) estimates the change in a Denoiser's output from the change in
/// its signal.
struct TeaCacheFit {
  std::vector<double> polynomial{1, 0};  // The highest power comes first.
  double threshold = 0.1;
};

/// A model as it is stored: its configs, and weights that are on no device yet. Each family has one subclass.
class Model {
 public:
  explicit Model(const ModelFiles& files);
  virtual ~Model() = default;

  const std::string& name() const { return name_; }
  /// Return the sources and the files of the ModelFiles that opened this model.
  const std::vector<ModelSource>& sources() const { return sources_; }
  const std::vector<std::filesystem::path>& files() const { return files_; }

  /// Returns the model that this one only adds LoRAs to, if it was opened as such, and else null.
  const std::shared_ptr<const Model>& base() const { return base_; }
  void set_base(std::shared_ptr<const Model> base) { base_ = std::move(base); }
  /// Whether the two are known to differ at most in their LoRAs.
  bool has_base_of(const Model& other) const;
  /// Whether the two have the very same weights, LoRAs included, in the components whose names contain `word`.
  bool shares(std::string_view word, const Model& other) const;
  /// Returns a bound on the device memory that its LoRAs add.
  size_t lora_bytes() const;

  // What a job may ask for.

  virtual Geometry geometry() const = 0;
  bool makes_video() const { return geometry().temporal_scale > 0; }

  /// Returns the inputs that the model has a use of its own for, such as a first frame or references.
  virtual std::vector<InputSpec> own_inputs() const { return {}; }
  /// Returns how the model starts from a picture or a clip, or nothing if it takes no strength.
  virtual std::optional<ImageToImage> image_to_image() const { return ImageToImage(); }
  /// Returns all inputs that the model takes: its own, and then those of image-to-image and inpainting.
  std::vector<InputSpec> inputs() const;
  /// Returns the input that a strength starts from, and that a mask belongs to. Of several pictures, that is the first.
  std::string start_input() const { return makes_video() ? "video" : "image"; }
  /// Whether an input's pictures are the frames of one clip.
  bool is_clip(const std::string& input) const { return input == "video" || (input == "mask" && makes_video()); }
  /// Returns the required and the usual inputs at the size of `settings`, for a job that is only planned or timed.
  Inputs blank_inputs(const Settings& settings) const;

  /// Returns the options that every model takes, followed by this model's own.
  SettingsTable options() const { return shared_options() + own_options(); }
  /// Returns the options that can still change after denoising.
  SettingsTable decoding_options() const;
  /// Returns the default settings of a job with blank_inputs().
  Settings defaults() const;
  /// Returns the default settings of a request with these inputs and flags, and its strength. size_for() comes later.
  Settings defaults(const Inputs& inputs, const Arguments& given) const;
  /// Returns the size that a request makes. `settings` has the sides that are given, and else the default ones. Unless
  /// image_to_image() says otherwise, the result keeps the aspect ratio of the first input. --settings_from gives the
  /// result back as `given`, which must then stay as it is.
  virtual ImageSize size_for(const GivenSize& given, const Inputs& inputs, const Settings& settings) const;
  /// Returns the settings that a job's record holds. Those that it lacks come from `otherwise`.
  Settings settings_in(const Json& record, Settings otherwise = {}) const;
  /// Rounds sizes as diffusers does, with a warning, and refuses what this model cannot make.
  Settings fit(Settings settings, Listener& listener) const;

  // Encoding. An encoder gets each layer from encoder_layer(), and calls on_layer() after it.

  virtual int64_t prompt_layers() const = 0;
  virtual int64_t input_layers() const { return 1; }
  /// Returns the length of prompt that memory is planned for. A model that cuts no prompt overrides this.
  virtual int64_t most_prompt_tokens(const Settings& settings) const { return settings.max_sequence_length; }
  /// Returns the inputs that the text encoder looks at.
  Inputs prompt_inputs(const Inputs& inputs) const;
  /// The result is cached, so this gets only prompt_inputs(), and may read only the settings whose option has
  /// Stage::encode. A prompt's result must not depend on the other prompts.
  virtual std::vector<Conditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                                   const Settings& settings, const EncodeContext& context) const = 0;
  /// Returns the conditioning that all prompts share. It is called only if encodes_inputs(), and draws nothing. This
  /// version encodes the start and the mask of a job that has a strength, so an override adds to its result.
  virtual Conditioning encode_inputs(const Inputs& inputs, const Settings& settings,
                                     const EncodeContext& context) const;

  // Denoising.

  /// Returns the tensors that a job denoises. The VAE decodes the first, or the part of it that has latent_shape().
  virtual LatentSpecs latents(const Settings& settings) const;
  Shape latent_shape(const Settings& settings) const;
  int64_t latent_tokens(const Settings& settings) const;
  /// Returns `settings` with the size of latents whose shape ends in [frames, height, width].
  Settings sized_for(const Shape& shape, Settings settings) const;
  /// Takes one prompt's random draws, in its pipeline's order, on every rank. `encoded` is the result of
  /// encode_inputs(). This version samples the start's posterior if there is one, and then calls draw_noise().
  virtual InitLatents init_latents(const Conditioning& encoded, const Settings& settings, Draws& draws) const;
  /// Draws whole noise for each spec. A model overrides this if its pipeline draws in another layout than the spec's.
  virtual Latents draw_noise(const LatentSpecs& specs, Draws& draws) const;

  const SchedulerConfig& scheduler() const { return scheduler_; }
  /// Returns the scheduler's config with the sampler and the shift of `settings`.
  SchedulerConfig scheduler(const Settings& settings) const;
  /// Returns the shift of a job that gives no flow_shift.
  virtual double default_shift(const Settings& settings) const;
  /// Returns the steps that a job takes, which with a strength are only the last of whole_schedule().
  Schedule schedule(const Settings& settings) const;
  virtual Guidance guidance(const Settings& settings, float timestep) const;
  /// Whether any step has a pass with the negative prompt.
  bool is_guided(const Settings& settings) const;
  /// Whether the published weights give activations beyond fp16's range, so that no shortcut may compute in it.
  virtual bool overflows_fp16() const { return false; }
  virtual TeaCacheFit teacache() const { return {}; }
  /// Returns the table that MagCache's authors measured on this very model, if they did.
  virtual std::optional<MagCacheTable> magcache(const Settings& /*settings*/) const { return std::nullopt; }

  /// Returns the component names of the model's transformers. Each one takes a range of timesteps.
  virtual std::vector<std::string> transformer_names() const { return {"transformer"}; }
  virtual size_t transformer_at(float /*timestep*/) const { return 0; }
  virtual int64_t depth(size_t transformer) const = 0;
  virtual std::unique_ptr<TransformerModel> load(size_t transformer, const nn::Parameters& parameters,
                                                 nn::BlockOffloader& offloader) const = 0;

  // Decoding.

  /// Convert whole latents to the one tensor that diffusers returns, and back.
  virtual Tensor to_stored(const Latents& latents) const;
  virtual Latents from_stored(const Tensor& stored, const LatentSpecs& specs) const;
  /// Returns what the VAE decodes of the whole latents. This version returns the first tensor as it is.
  virtual Tensor to_decoded(const Latents& whole, const Settings& settings) const;
  virtual const Vae& vae() const = 0;

  // Fine-tuning. Most families override only training_info().

  /// This version throws an InputError, which says that the model cannot be fine-tuned.
  virtual TrainingInfo training_info() const;
  /// Returns the settings under which a clip of this size is encoded and trained on.
  virtual Settings training_settings(Settings sized) const;
  /// Encodes a clip to whole latents: the mode of the VAE's posterior, normalised for the transformer.
  virtual Latents encode_frames(std::span<const Picture> frames, const EncodeContext& context) const;
  /// Returns the inputs that a job would take from this clip to generate it, such as its first frame.
  virtual Inputs inputs_of(std::span<const Picture> /*frames*/) const { return {}; }
  /// Encodes a clip's inputs for a dataset. A reference keeps its size here, so that it stays aligned with the clip.
  virtual Conditioning encode_training_inputs(const Inputs& inputs, const Settings& settings,
                                              const EncodeContext& context) const;
  /// Returns what stands in for a caption that is dropped. This version encodes the empty prompt.
  virtual Conditioning dropped_caption(const EncodeContext& context) const;
  /// Converts a dataset's conditioning to what bind() takes. `settings` may have fewer frames than the clip.
  virtual Conditioning for_training(Conditioning stored, const Settings& /*settings*/) const { return stored; }

  bool has(const std::string& component) const { return weights_.contains(component); }
  const std::map<std::string, std::shared_ptr<WeightSource>>& components() const { return weights_; }
  WeightSource& weights(const std::string& component) const { return *weights_.at(component); }
  /// Throws an InputError that names any weight with a NaN or an infinity, in the components whose names start with
  /// `prefix`.
  void require_finite(std::string_view prefix) const;

 protected:
  /// Opens a component's weights, which the model keeps.
  WeightSource& open(const ModelFiles& files, const std::string& component);
  /// Encodes frames with the VAE, and in a dry run reads no pixel.
  Posterior encode(Frames frames, const EncodeContext& context) const;
  /// Stretches a picture, or a clip's frames, to `size` and encodes them.
  Posterior encode(std::span<const Picture> frames, ImageSize size, const EncodeContext& context) const;
  /// Returns the mode of the posterior of a picture or a clip, at its own size.
  Tensor encode_unscaled(std::span<const Picture> frames, const EncodeContext& context) const;
  virtual Schedule whole_schedule(const Settings& settings) const;
  Schedule schedule_with(Schedule::Spacing spacing, const Settings& settings) const;
  /// The last step of fit(), in which a family checks or adjusts the settings by its own rules.
  virtual void check_settings(Settings& settings, Listener& listener) const;

 private:
  virtual Settings default_settings() const = 0;
  /// Changes the defaults that depend on the request, as those of an image-to-image pipeline do. `settings` already has
  /// its strength and input counts, and as many frames as any clip.
  virtual void adapt_defaults(Settings& /*settings*/, const Inputs& /*inputs*/, const Arguments& /*given*/) const {}
  virtual SettingsTable own_options() const { return {}; }
  /// Whether diffusers returns the latents packed, as [1, tokens, patch_dim].
  virtual bool packs_latents() const { return false; }

  std::string name_;
  std::vector<ModelSource> sources_;
  std::vector<std::filesystem::path> files_;
  SchedulerConfig scheduler_;
  std::shared_ptr<const Model> base_;
  std::map<std::string, std::shared_ptr<WeightSource>> weights_;
};

}  // namespace upslope

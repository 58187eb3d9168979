#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>

#include "upslope/io/host_threads.h"
#include "upslope/models/loaded_transformer.h"
#include "upslope/sampling/host_conditioning.h"
#include "upslope/sampling/kept_graphs.h"
#include "upslope/sampling/latent_state.h"
#include "upslope/sampling/memory_plan.h"
#include "upslope/sampling/noise.h"
#include "upslope/sampling/pipeline_schedule.h"

namespace upslope {

/// This rank's part in encoding, denoising and decoding. The transformer and the VAE are loaded when they are first
/// needed.
///
/// All ranks of a replica encode and denoise a prompt together, and all ranks of the world decode together.
class Pipeline {
 public:
  using OnFrame = std::function<void(std::span<const float>)>;

  /// The conditioning for one prompt.
  struct Encoded {
    HostConditioning prompt;
    HostConditioning negative_prompt{};
    HostConditioning inputs{};
  };

  /// What a callback can ask of the step that has just been taken.
  struct StepView {
    std::function<void()> require_finite;  // Checks this rank's latents.
    /// Returns the whole clean latents that this step predicts. Either all ranks of the replica call it, or none does.
    std::function<Latents()> pred_original_sample;
  };
  /// Called on the first stage, in place of the check that the latents are finite.
  using AfterStep = std::function<void(const StepView&)>;

  /// Gets what the blocks added to the denoised tokens, whenever a step cache stores it.
  using OnResidual = std::function<void(Branch, int64_t step, const Tensor&)>;

  /// This rank's totals so far in the job.
  struct Totals {
    std::array<double, stage_names.size()> seconds{};
    size_t parameter_bytes = 0;  // This counts only the largest transformer.
    double step_bytes_sent = 0;
    int64_t passes = 0;  // This counts the passes in which the blocks ran. Each pipeline patch is a pass.
    int64_t tokens = 0;  // This is the length of the transformer's longest sequence.
  };

  Pipeline(std::shared_ptr<const Model> model, Placement placement, Listener& listener, MemoryPlan plan = {},
           Mesh mesh = Mesh());

  /// Starts another job, and keeps what is loaded if the job's plan allows.
  void begin_job(Listener& listener, const MemoryPlan& plan);
  /// Changes to a model that differs only in its LoRAs. The transformer takes them when it is next needed.
  void change_loras(std::shared_ptr<const Model> model);
  /// From now on the encoders' layers come from `resident`, which must outlive their use.
  void keep_encoders_in(ResidentLayers& resident) { resident_ = &resident; }

  std::vector<HostConditioning> encode_prompts(std::span<const std::string> prompts, const Inputs& inputs,
                                               const Settings& settings);
  /// Returns empty conditioning if there are no inputs.
  HostConditioning encode_inputs(const Inputs& inputs, const Settings& settings);
  /// Returns the warnings that the listener got from the last of those two calls.
  const std::vector<Message>& encoder_warnings() const { return encoder_warnings_; }

  /// Runs work for another job, which this job's listener and totals do not learn of.
  void unreported(const std::function<void()>& work);

  /// Returns the final latents for the seed of `settings`, in diffusers' layout.
  Weight denoise(const Settings& settings, const Encoded& encoded, const AfterStep& on_step = nullptr,
                 const Noise::OnDraw& on_draw = nullptr);

  /// Calls `on_frame` with each frame in host memory, as [height, width, 3 or 4] from 0 to 1, while the device works
  /// on the next. Only the first rank gets the frames.
  void decode(const Weight& latents, const Settings& settings, const OnFrame& on_frame);

  /// Only one of a model's transformers is loaded at a time.
  const TransformerModel& transformer(size_t index, std::optional<DType> quantize = {});
  const Decoder& decoder();
  /// Gives the transformer's memory back to the driver.
  void unload_transformer();

  void watch_residuals(OnResidual on_residual) { on_residual_ = std::move(on_residual); }

  const Totals& totals() const { return totals_; }
  Placement placement() const { return placement_; }
  const MemoryPlan& plan() const { return plan_; }
  Listener& listener() const { return *listener_; }

 private:
  class StageScope;
  class EarlyLoad;
  class EncoderListener;

  Device& device() const { return *placement_.device; }
  double& seconds(Stage stage) { return totals_.seconds[static_cast<size_t>(stage)]; }
  void reserve(size_t bytes);
  void load_transformer(size_t index, std::optional<DType> quantize, std::function<void()> on_block);
  /// Leaves to swaps of LoRAs the spare memory that the encoders have not taken.
  void limit_copies();
  /// Gives the loaded transformer the model's LoRAs, or else drops it.
  void swap_loras();
  /// Reserves the memory that the plan gives to the steps, so that no step asks the driver for any.
  void reserve_for_steps();
  /// Takes the prompt's random draws.
  LatentState::Start start_of(const Settings& settings, const HostConditioning& inputs,
                              const Noise::OnDraw& on_draw) const;
  std::unique_ptr<StageRunner> bind(const Settings& settings, const Encoded& encoded, Branch branch,
                                    std::span<const float> timesteps, Range steps, StageScope& stage);
  Tensor whole_frame(const Tensor& rows, int64_t latent_rows) const;
  void require_finite(const Conditioning& conditioning, std::string_view what, std::string_view encoder) const;
  void decode_frames(const Tensor& latents, const Decoder::Strips& strips, const OnFrame& on_frame);
  [[noreturn]] void fail_on_non_finite(std::string_view what, std::string_view suspects) const;

  std::shared_ptr<const Model> model_;
  Placement placement_;
  Listener* listener_;
  MemoryPlan plan_;
  Mesh mesh_;
  std::unique_ptr<LoadedTransformer> transformer_;
  std::optional<DType> quantize_;
  KeptGraphs graphs_;
  std::unique_ptr<Decoder> decoder_;
  HostBuffer<float> pixels_;  // Each frame is downloaded to the same memory.
  ResidentLayers* resident_ = nullptr;
  std::vector<Message> encoder_warnings_;
  Totals totals_;
  OnResidual on_residual_;
  std::set<std::string> declined_;  // The listener has been warned of these reasons for declined kernels.
};

}  // namespace upslope

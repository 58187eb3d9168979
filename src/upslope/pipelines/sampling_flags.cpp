#include "upslope/pipelines/sampling_flags.h"

#include <algorithm>
#include <random>

#include "upslope/core/error.h"
#include "upslope/io/text/prompt.h"
#include "upslope/pipelines/device_flags.h"
#include "upslope/pipelines/job.h"

namespace upslope {
namespace {

uint64_t read_seed(const Arguments& arguments, uint64_t otherwise) {
  if (arguments.text("seed", "") == "random") return std::random_device()();  // 32 bits are all that the noise uses
  return static_cast<uint64_t>(arguments.whole("seed", static_cast<int64_t>(otherwise), 0, INT64_MAX));
}

Settings read_settings(const Arguments& arguments, Settings settings, Listener& listener) {
  settings.prompt = arguments.list("prompt");
  for (const std::string& file : arguments.list("prompt_file")) {
    for (std::string& prompt : read_prompt_file(file)) settings.prompt.push_back(std::move(prompt));
  }
  settings.negative_prompt = arguments.text("negative_prompt", settings.negative_prompt);
  settings.seed = read_seed(arguments, settings.seed);
  read_size(arguments, settings);
  if (arguments.has("timesteps")) {
    settings.timesteps = arguments.numbers("timesteps");
    settings.num_inference_steps = std::ssize(settings.timesteps);
    if (settings.sampler == Solver::unipc) settings.sampler = Solver::euler;
  }
  settings.num_inference_steps = arguments.whole("num_inference_steps", settings.num_inference_steps);
  if (!arguments.has("timesteps") && settings.num_inference_steps != std::ssize(settings.timesteps))
    settings.timesteps.clear();

  if (arguments.has("guidance_scale")) settings.guidance_scale_2.reset();  // the one given then serves both
  settings.guidance_scale = arguments.number("guidance_scale", settings.guidance_scale);
  for (auto [flag, value] : {std::pair{"guidance_scale_2", &settings.guidance_scale_2},
                             {"true_cfg_scale", &settings.true_cfg_scale},
                             {"flow_shift", &settings.flow_shift}}) {
    if (arguments.has(flag)) *value = arguments.number(flag, 0);
  }
  if (settings.true_cfg_scale > 1 && settings.true_cfg_scale <= 1000 && !arguments.has("negative_prompt")) {
    listener.warn("--true_cfg_scale has no effect without a --negative_prompt, which may be empty");
    settings.true_cfg_scale = 1;
  }
  settings.max_sequence_length = arguments.whole("max_sequence_length", settings.max_sequence_length);
  if (arguments.has("sampler")) settings.sampler = solver_named(arguments.text("sampler", ""));
  return settings;
}

std::optional<Picture> read_image(const Arguments& arguments, const Model& model, std::optional<Picture> given) {
  if (!given && !arguments.has("image")) {
    require_input(model.image_use() != ImageUse::needed, "{} makes a video from an image. Give --image FILE",
                  model.name());
    return std::nullopt;
  }
  require_input(model.image_use() != ImageUse::none,
                "--image{} cannot be used: {} works from text alone. Name an image-to-video --model",
                given ? "" : " " + arguments.text("image", ""), model.name());
  return given ? std::move(given) : read_picture(arguments.text("image", ""));
}

void warn_of_stretching(const Picture& image, const Settings& settings, Listener& listener) {
  const double stretch =
      static_cast<double>(settings.width * image.height) / static_cast<double>(settings.height * image.width);
  if (std::max(stretch, 1 / stretch) < 1.1) return;
  listener.warn(
      fmt::format("--image is {}x{}, and is stretched to {}x{}. Without --width and --height it keeps its shape",
                  image.width, image.height, settings.width, settings.height));
}

JobPlan read_saved_plan(const Arguments& arguments, const Model& model) {
  const auto refuse = [&](bool is_refused, const char* flag) {
    require_input(!is_refused, "--{} cannot change the latents of --from_latents. Leave one of them out", flag);
  };
  for (const char* flag : {"prompt", "prompt_file", "negative_prompt", "image", "seed", "num_frames",
                           "num_inference_steps", "timesteps", "guidance_scale", "guidance_scale_2", "true_cfg_scale",
                           "flow_shift", "sampler", "max_sequence_length", "preset", "quantize"}) {
    refuse(arguments.has(flag), flag);
  }
  Settings given = model.defaults();
  read_size(arguments, given);
  SavedLatents saved = SavedLatents::read(arguments.text("from_latents", ""), model, given);
  refuse(arguments.has("height") && given.height != saved.settings.height, "height");
  refuse(arguments.has("width") && given.width != saved.settings.width, "width");
  return {.settings = std::move(saved.settings), .output = {}, .saved_latents = std::move(saved.latents)};
}

}  // namespace

std::vector<Flag> with_sampling_flags(std::vector<Flag> flags) {
  flags.insert(flags.begin(),
               {
                   {"prompt", "TEXT", "What to show. Several prompts make several clips", Flag::Takes::several},
                   {"negative_prompt", "TEXT", "What to steer away from"},
                   {"seed", "N|random", "Prompt i gets this plus i; 42 by default"},
                   {"num_inference_steps", "N", "Denoising steps"},
                   {"guidance_scale", "X", "How hard to follow the prompt; 1 or less turns guidance off"},
                   {"guidance_scale_2", "X", "The same for the second of Wan2.2's two transformers"},
                   {"true_cfg_scale", "X", "FLUX's guidance against a negative prompt"},
                   {"sampler", "NAME", "unipc, euler, or lcm for a distilled model"},
                   {"timesteps", "T", "Those that a model or LoRA was distilled for, such as 1000 757 522",
                    Flag::Takes::several},
                   {"flow_shift", "X", "Higher values spend more of the steps at high noise"},
                   {"max_sequence_length", "N", "The tokens that a prompt is cut or padded to"},
                   {"fps", "N", "Frames a second in the output"},
               });
  return flags;
}

JobPlan read_plan(const Arguments& arguments, const Model& model, Listener& listener, std::optional<Picture> image) {
  JobPlan plan{.settings = {}, .output = {}};
  std::optional<double> saved_shift;  // it may have followed from the size, and be past what a user may ask for
  if (arguments.has("from_latents")) {
    plan = read_saved_plan(arguments, model);
    saved_shift.swap(plan.settings.flow_shift);
  } else {
    plan.image = read_image(arguments, model, std::move(image));
    plan.settings = read_settings(arguments, model.defaults(plan.image ? &*plan.image : nullptr), listener);
  }
  plan.settings.fps = arguments.whole("fps", plan.settings.fps);
  plan.settings = model.fit(plan.settings, listener);
  if (saved_shift) plan.settings.flow_shift = saved_shift;
  if (plan.image) warn_of_stretching(*plan.image, plan.settings, listener);
  plan.max_device_memory = arguments.bytes("max_device_memory");

  // xDiT calls decoded frames "pil".
  plan.outputs_latents = arguments.choice("output_type", {"video", "latent", "pil"}) == "latent";
  const char* ending = plan.settings.num_frames == 1 ? "png" : "mp4";
  plan.output = arguments.text("output", fmt::format("output.{}", plan.outputs_latents ? "safetensors" : ending));
  return plan;
}

}  // namespace upslope

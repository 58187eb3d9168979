#include "result_flags.h"

#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/io/media/clip_writer.h"
#include "upslope/models/true_cfg.h"

namespace upslope::cli {
namespace {

/// Some pipelines count guidance_scale from 0, and so already guide at 1.
bool counts_guidance_from_zero(const Model& model) {
  constexpr float first_timestep = 1000;
  Settings settings = model.defaults();
  settings.guidance_scale = 1;
  settings.family = Json::object();
  return model.guidance(settings, first_timestep).scale > 1;
}

}  // namespace

Flag cfg_flag() {
  return {"cfg", "X", "Classifier-free guidance as in ComfyUI, with one meaning on every model. 1 turns it off",
          Flag::Takes::one, groups::sampling};
}

Flags result_flags() {
  const Flags sampling = in_group(
      groups::sampling,
      {cfg_flag(), {"num_images_per_prompt", "N", "Make this many results of each prompt, each with the next seed"}});
  const Flags outputs = in_group(
      groups::output,
      {{"output", "FILE",
        "A file that ends in .mp4, .gif, .png, .jpg, .webp or .safetensors, or a folder that ends in /. By default "
        "output.mp4 or output.png, or the next free name"},
       {"output_quality", "N",
        fmt::format("The quality of a JPEG or WebP, up to 100; {} by default. At 100, WebP is lossless",
                    usual_quality)},
       {"output_type", "video|latent", "video (the default), or latent to stop before decoding"},
       {"no_metadata", "", "Leave the prompt and the settings out of the output file", Flag::Takes::nothing}});
  return setting_flags() + sampling + input_flags() + outputs;
}

Arguments::Values with_cfg_applied(Arguments::Values values, const Model& model, Listener& listener) {
  const Arguments given(values);
  if (!given.has("cfg")) return values;
  const double cfg = given.number("cfg", 1);
  require_between("cfg", cfg, 0.0, 1000.0);
  const bool is_true_cfg = model.options().has(true_cfg_scale.name);
  const std::string flag = is_true_cfg ? true_cfg_scale.name : "guidance_scale";
  const bool is_one_less = !is_true_cfg && counts_guidance_from_zero(model);
  // Twelve digits drop the error of the subtraction, so that 4.1 gives 3.1.
  values[flag] = {is_one_less ? fmt::format("{:.12g}", std::max(cfg - 1, 0.0)) : given.text("cfg", "")};
  const double scale = Arguments(values).number(flag, 0);
  require_option(given.number(flag, scale) == scale, "{} {} is {} {} for this model, but {} is given. Give one of them",
                 Field{"cfg"}, cfg, Field{flag}, scale, given.text(flag, ""));
  if (is_true_cfg || is_one_less) {
    const bool embeds_guidance = is_true_cfg && model.defaults().guidance_scale > 0;
    listener.note(fmt::format("--cfg {} is --{} {} for this model{}", cfg, flag, scale,
                              embeds_guidance ? ". Its embedded guidance is --guidance_scale" : ""));
  }
  return values;
}

void imply_negative_prompt(Arguments::Values& values) {
  if (values.contains("cfg") && values.contains(true_cfg_scale.name)) values.insert({"negative_prompt", {""}});
}

}  // namespace upslope::cli

#include "trial_job.h"

#include "job_lines.h"
#include "result_flags.h"
#include "upslope/engine/input_flags.h"
#include "upslope/engine/job_flags.h"
#include "upslope/models/registry.h"

namespace upslope::cli {
namespace {

std::vector<std::string> built_in_prompts(const Model& model) {
  if (model.name() == demo_folder().filename()) {
    return {"a red ball moving left in the snow", "a blue star moving up at night",
            "a green square moving down over the sea", "a yellow triangle moving right in the desert"};
  }
  return {"A red fox trots through deep snow in a birch forest, in the low light of morning",
          "A close-up of an old fisherman who mends a net on a pier, and looks up with a smile",
          "A crowded street market at night in the rain, with a neon sign that reads OPEN",
          "A watercolour of a small sailing boat that crosses a calm lake below mountains"};
}

}  // namespace

Flags trial_job_flags() {
  const Flag prompt_file{"prompt_file", "FILE", "A text file with one prompt on each line. Four prompts are built in",
                         Flag::Takes::one, groups::inputs};
  return without(setting_flags(), {"fps"}) + Flags{cfg_flag(), prompt_file} + input_flags();
}

JobPlan read_trial_job(const Arguments& arguments, const Model& model, Console& console) {
  for (const std::string& file : arguments.list("prompt_file")) {
    require_input(!has_job_lines(file),
                  "--prompt_file {} holds jobs, which only generate runs. Give a text file with a prompt on each line",
                  file);
  }
  Arguments::Values values = with_cfg_applied(arguments.values(), model, console);
  imply_negative_prompt(values);
  if (!arguments.has("prompt") && !arguments.has("prompt_file")) values["prompt"] = built_in_prompts(model);
  values["output_type"] = {"latent"};
  return read_plan(Arguments(std::move(values)), model, console);
}

}  // namespace upslope::cli

#pragma once

#include "support/models.h"
#include "upslope/engine/job.h"
#include "upslope/io/json.h"

namespace upslope::test {

/// A stored model, one of the registry's small ones, or one with 12 heads, 8 blocks and random weights.
inline std::shared_ptr<const Model> small_model(const std::string& name) {
  if (name.starts_with("small-")) return open_random_model(name);
  if (name != "twelve-heads") return stored_model(name);
  return open_model(*random_model(name, R"({
    "scheduler": {"prediction_type": "flow_prediction", "use_flow_sigmas": true},
    "transformer": {"num_attention_heads": 12, "attention_head_dim": 8, "num_layers": 8, "ffn_dim": 256, "text_dim": 8,
                    "freq_dim": 8},
    "vae": {"base_dim": 2, "num_res_blocks": 1},
    "text_encoder": {"vocab_size": 128, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 1}})",
                                  {}));
}

/// A short, small, guided job, with `changes` to its settings as JSON.
inline Job::Plan small_plan(const Model& model, const std::string& changes = "{}") {
  Job::Plan plan{.settings = model.defaults(), .outputs_latents = true};
  // FLUX is guided by true_cfg_scale, and schnell refuses a guidance_scale.
  Json record = Json::parse(R"({"prompt": "a red ball", "height": 32, "width": 96, "num_frames": 1,
      "num_inference_steps": 3, "guidance_scale": 3, "true_cfg_scale": 2, "max_sequence_length": 7})");
  if (model.options().has("true_cfg_scale") && plan.settings.guidance_scale == 0) record["guidance_scale"] = 0;
  record.update(Json::parse(changes));
  Listener nobody;
  plan.settings = model.fit(model.settings_in(record, plan.settings), nobody);
  for (const InputSpec& input : model.own_inputs()) {
    if (input.is_required || input.name == "image") plan.inputs[input.name] = {read_picture(data("photo.png"))};
  }
  return plan;
}

struct Outcome {
  Exact values;  // only the first rank has them
  Job::Report report;
};

inline Outcome run_job(const std::shared_ptr<const Model>& model, Placement placement, Job::Plan plan,
                       const Mesh& mesh = Mesh()) {
  const Scratch scratch;
  Listener nobody;
  plan.output = scratch / "out.safetensors";
  const Job::Report report = Job(model, placement, plan, mesh).run(nobody);
  if (mesh.world().rank() > 0) return {{}, report};
  return {values_in(Safetensors(plan.output).weight(plan.outputs_latents ? "latents" : "video")), report};
}

}  // namespace upslope::test

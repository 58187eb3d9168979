#include "upslope/train/data/schema.h"

namespace upslope::train {

TrainingInfo::Shapes conditioning_shapes(const Model& model, bool is_pair) {
  TrainingInfo info = model.training_info();
  if (is_pair && info.control) info.conditioning.merge(info.control->conditioning);
  return info.conditioning;
}

std::string control_input_of(const Model& model) {
  const auto control = model.training_info().control;
  return control ? control->input : "";
}

bool needs_pairs(const Model& model) {
  return std::ranges::any_of(model.own_inputs(), [control = control_input_of(model)](const InputSpec& input) {
    return input.is_required && input.name == control;
  });
}

std::vector<std::string> tensor_names(const Model& model, bool is_pair) {
  std::vector<std::string> names;
  for (const LatentSpec& spec : model.latents(model.defaults()))
    names.push_back((names.empty() ? "vae" : spec.name) + "_latent");
  for (const auto& [key, shape] : conditioning_shapes(model, is_pair)) names.push_back(key);
  return names;
}

std::vector<Column> schema_of(const Model& model, bool has_pairs) {
  using enum Column::Kind;
  std::vector<Column> schema{{"id", text}};
  for (const std::string& name : tensor_names(model, has_pairs))
    schema.insert(schema.end(), {{name + "_bytes", bytes}, {name + "_shape", wholes}, {name + "_dtype", text}});
  schema.insert(schema.end(), {{"file_name", text},
                               {"caption", text},
                               {"media_type", text},
                               {"width", whole},
                               {"height", whole},
                               {"num_frames", whole},
                               {"duration_sec", real},
                               {"fps", real}});
  return schema;
}

}  // namespace upslope::train

#include "flag_names.h"

#include "upslope/options/suggestion.h"

namespace upslope::cli {
namespace {

const Spellings& short_names() {
  static const Spellings names{{"output", "o"},
                               {"quiet", "q"},
                               {"num_inference_steps", "steps"},
                               {"num_images_per_prompt", "num_videos_per_prompt"}};
  return names;
}

}  // namespace

std::string dashed(const std::string& name) { return (name.size() == 1 ? "-" : "--") + name; }

Flags with_short_names(const Flags& flags) {
  Flags all;
  for (const Flag& flag : flags) {
    all.push_back(flag);
    if (!short_names().contains(flag.name)) continue;
    all.push_back({short_names().at(flag.name), flag.value, "The same as --" + flag.name, flag.takes, flag.group});
  }
  return all;
}

Spellings expand_short_names(Arguments::Values& values) {
  Spellings typed;
  for (const auto& [flag, name] : short_names()) {
    const auto given = values.extract(name);
    if (given.empty()) continue;
    const std::string& value = given.mapped().back();
    const std::string other = Arguments(values).text(flag, value);
    require_option(other == value, "{} {:.200} and {} {:.200} are one setting, with two values. Give one of them",
                   Field{name}, value, Field{flag}, other);
    values[flag] = {value};
    typed[flag] = name;
  }
  return typed;
}

std::string flag_meant_by(const std::string& name, const Flags& flags) {
  // These are the words of ComfyUI, of OpenAI's API and of the models' own scripts.
  static const std::map<std::string, std::string> elsewhere{{"batch_count", "num_images_per_prompt"},
                                                            {"batch_size", "num_images_per_prompt"},
                                                            {"cfg", "guidance_scale"},
                                                            {"cfg_scale", "cfg"},
                                                            {"checkpoint", "model"},
                                                            {"ckpt_dir", "model"},
                                                            {"ckpt_name", "model"},
                                                            {"count", "num_images_per_prompt"},
                                                            {"denoise", "strength"},
                                                            {"format", "output"},
                                                            {"frame_num", "num_frames"},
                                                            {"generator", "seed"},
                                                            {"length", "num_frames"},
                                                            {"m", "model"},
                                                            {"mask_image", "mask"},
                                                            {"n", "num_images_per_prompt"},
                                                            {"out", "output"},
                                                            {"p", "prompt"},
                                                            {"positive", "prompt"},
                                                            {"resolution", "width"},
                                                            {"sample_guide_scale", "cfg"},
                                                            {"sample_shift", "flow_shift"},
                                                            {"save_file", "output"},
                                                            {"scheduler", "sampler"},
                                                            {"size", "width"},
                                                            {"text", "prompt"}};
  if (const auto known = elsewhere.find(name); known != elsewhere.end() && has_flag(flags, known->second))
    return known->second;
  std::vector<std::string> names(flags.size());
  std::ranges::transform(flags, names.begin(), &Flag::name);
  return nearest_name(name, names);
}

}  // namespace upslope::cli

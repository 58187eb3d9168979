#include "upslope/options/settings.h"

#include <fmt/ranges.h>

#include "upslope/io/text/prompt.h"

namespace upslope {
namespace {

using Row = SettingsTable::Row;

Member<Settings> sampler_member() {
  std::vector<std::pair<std::string, Solver>> solvers;
  solvers.reserve(solver_names.size());
  for (const std::string_view name : solver_names) solvers.emplace_back(name, static_cast<Solver>(solvers.size()));
  return choice(solvers, &Settings::sampler);
}

void require_not_sigmas(const Arguments& arguments, const Settings& settings) {
  require_option(std::ranges::any_of(settings.timesteps, [](float timestep) { return !(timestep <= 1); }),
                 "{} {} has none above 1. They run from 1000 down: multiply sigmas by 1000", Field{"timesteps"},
                 fmt::to_string(fmt::join(arguments.list("timesteps"), " ")));
}

std::vector<Row> job_rows() {
  return {
      {.name = "prompt",
       .member = member(&Settings::prompt),
       .help = "What to show. Several prompts make several results",
       .group = groups::inputs,
       .stage = Stage::encode},
      {.name = "negative_prompt",
       .member = member(&Settings::negative_prompt),
       .help = "What classifier-free guidance steers away from",
       .group = groups::inputs,
       .stage = Stage::encode},
      {.name = "max_sequence_length",
       .member = member(&Settings::max_sequence_length),
       .help = "The number of tokens that a prompt is cut or padded to",
       .limits = {{1, 2048}},
       .group = groups::inputs,
       .stage = Stage::encode},
      {.name = "strength",
       .member = member(&Settings::strength),
       .help = "Start from --image or --video, and take this share of the steps. Higher values change more",
       .limits = {{0, 1}},
       .group = groups::inputs},
      {.name = "height",
       .member = member(&Settings::height),
       .help = "In pixels. It is rounded to a size that the model can make, usually down to a multiple of 16",
       .limits = {{1, 8192}},
       .group = groups::size},
      {.name = "width",
       .member = member(&Settings::width),
       .help = "In pixels, and rounded like the height",
       .limits = {{1, 8192}},
       .group = groups::size},
      {.name = "num_frames",
       .member = member(&Settings::num_frames),
       .help = "1 more than a multiple of 4, such as 81. One frame makes a picture",
       .limits = {{1, 4093}},
       .group = groups::size},
      {.name = "fps",
       .member = member(&Settings::fps),
       .help = "Frames a second in the output file",
       .limits = {{1, 240}},
       .group = groups::output,
       .stage = Stage::decode},
      {.name = "seed",
       .member = member(&Settings::seed),
       .help = "The seed of the noise; 42 by default. Each further prompt adds 1 to it"},
      {.name = "num_inference_steps",
       .member = member(&Settings::num_inference_steps),
       .help = "The number of denoising steps",
       .limits = {{1, 1000}}},
      {.name = "guidance_scale",
       .member = member(&Settings::guidance_scale),
       .help = "How closely to follow the prompt. 0 turns classifier-free guidance off, and so does 1 on most models",
       .limits = {{0, 1000}}},
      {.name = "sampler", .member = sampler_member(), .help = "unipc, euler, dpm++, or lcm for a distilled model"},
      {.name = "timesteps",
       .member = member(&Settings::timesteps),
       .help = "The timesteps that a model or LoRA was distilled for, such as 1000 757 522",
       .limits = {{0.001, 1000}},
       .omits_default = true,
       .check = require_not_sigmas},
      {.name = "flow_shift",
       .member = member(&Settings::flow_shift),
       .help = "The scheduler's shift. Higher values spend more of the steps at high noise",
       .limits = {{0.01, 100}}},
  };
}

std::vector<Row> shortcut_rows() {
  constexpr auto all = &Settings::shortcuts;
  std::vector<Row> rows{
      {.name = "quantize",
       .member = choice<std::optional<DType>>({{"none", {}}, {"fp8", DType::fp8}, {"int8", DType::i8}}, all,
                                              &Shortcuts::quantize),
       .help = "fp8, int8 or none: the type of the blocks' matrix products, and of attention where the device can"},
      {.name = "attention_bits",
       .member = member(all, &Shortcuts::attention_bits),
       .help = "8 or 16: the precision of attention. --quantize makes 8 the default"},
      {.name = "attention_dtype",
       .member = choice<std::string>({{"auto", "auto"}, {"fp16", "fp16"}}, all, &Shortcuts::attention_dtype),
       .help = "fp16 allows a faster attention kernel that computes in fp16. auto, the default, follows --dtype"},
      {.name = "attention_share",
       .member = member(all, &Shortcuts::attention_share),
       .help = "Sparse attention, for video: each block of queries attends to this share of the keys",
       .limits = {{0.01, 1}}},
      {.name = "dense_ratio",
       .member = member(all, &Shortcuts::dense_ratio),
       .help = "Sparse attention begins after this share of the steps; 0.2 by default",
       .limits = {{0, 1}}},
      {.name = "dense_blocks",
       .member = member(all, &Shortcuts::dense_blocks),
       .help = "Sparse attention leaves this many of the first blocks dense; 1 by default",
       .limits = {{0, 1000}}},
      {.name = "exact_attention_steps",
       .member = member(all, &Shortcuts::exact_attention_steps),
       .help = "Keep attention exact in this many steps at the start, and as many at the end",
       .limits = {{0, 1000}}},
      {.name = "computed_share",
       .member = member(all, &Shortcuts::computed_share),
       .help = "A step cache with a fixed schedule: the blocks run in this share of the steps",
       .limits = {{0.01, 1}}},
      {.name = "use_fbcache",
       .member = member(all, &Shortcuts::use_fbcache),
       .help = "First-block cache: skip the other blocks until the first one's output has changed enough"},
      {.name = "use_teacache",
       .member = member(all, &Shortcuts::use_teacache),
       .help = "TeaCache: skip the blocks until their input has changed enough"},
      {.name = "use_magcache",
       .member = member(all, &Shortcuts::use_magcache),
       .help = "MagCache: skip the blocks in the steps where a table says that their residual changes little"},
      {.name = "mag_ratios",
       .member = member(all, &Shortcuts::mag_ratios),
       .help = "MagCache's table as numbers: each step's residual's magnitude over the step before's",
       .limits = {{0.001, 1000}}},
      {.name = "negative_mag_ratios",
       .member = member(all, &Shortcuts::negative_mag_ratios),
       .help = "The same for the negative prompt; by default, --mag_ratios",
       .limits = {{0.001, 1000}}},
      {.name = "max_skip_steps",
       .member = member(all, &Shortcuts::max_skip_steps),
       .help = "MagCache skips at most this many steps in a row. 0, the default, takes the table's number",
       .limits = {{0, 1000}}},
      {.name = "retention_ratio",
       .member = member(all, &Shortcuts::retention_ratio),
       .help = "A step cache skips nothing in this share of the steps, at the start",
       .limits = {{0, 1}}},
      {.name = "cache_threshold",
       .member = member(all, &Shortcuts::cache_threshold),
       .help = "The change that is enough for --use_fbcache, --use_teacache or --use_magcache. Higher values skip more "
               "steps",
       .limits = {{0, 100}}},
      {.name = "cache_order",
       .member = member(all, &Shortcuts::cache_order),
       .help = "In a skipped step, 0 reuses the blocks' last residual, and 1 extrapolates from the last two",
       .limits = {{0, 1}}},
      {.name = "negative_every",
       .member = member(all, &Shortcuts::negative_every),
       .help = "Run the negative prompt in one step of this many, and reuse its guidance in between",
       .limits = {{1, 1000}}},
  };
  for (Row& row : rows) {
    row.group = groups::shortcuts;
    row.omits_default = true;
  }
  return rows;
}

void require_usable_prompt(const std::string& text, std::string_view flag) {
  const std::string problem = problem_with_prompt(text);
  require_option(problem.empty(), "{} {}", Field{flag}, problem);
}

}  // namespace

Settings Settings::part(size_t first, size_t count) const {
  Settings part = *this;
  part.prompt.assign(prompt.data() + first, prompt.data() + first + count);
  part.seed += first;
  return part;
}

const SettingsTable& shared_options() {
  static const SettingsTable table = SettingsTable(job_rows()) + shortcut_rows();
  return table;
}

void require_valid(const Settings& settings) {
  constexpr size_t most_prompts = 4096;
  require_input(!settings.prompt.empty(), "there is no prompt. Give --prompt TEXT or --prompt_file FILE");
  require_input(settings.prompt.size() <= most_prompts,
                "--prompt and --prompt_file give {} prompts; the limit is {}. Split the job", settings.prompt.size(),
                most_prompts);
  for (const std::string& text : settings.prompt) require_usable_prompt(text, "prompt");
  require_usable_prompt(settings.negative_prompt, "negative_prompt");
  shared_options().require_within_limits(settings);
  const std::vector<float>& timesteps = settings.timesteps;
  require_option(std::ranges::adjacent_find(timesteps, std::less_equal<>()) == timesteps.end(),
                 "{} must fall from each to the next. Give them as in 1000 757 522", Field{"timesteps"});
  require_option(timesteps.empty() || std::ssize(timesteps) == settings.num_inference_steps,
                 "{} gives {} steps, but {} is {}. Leave that flag out", Field{"timesteps"}, timesteps.size(),
                 Field{"num_inference_steps"}, settings.num_inference_steps);
  require_valid(settings.shortcuts);
}

void require_valid(const Shortcuts& s) {
  require_option(s.attention_bits == 8 || s.attention_bits == 16, "{} {} cannot be used. Give 8 or 16",
                 Field{"attention_bits"}, s.attention_bits);
  require_option(
      std::ranges::count(std::array{s.use_fbcache, s.use_teacache, s.use_magcache, s.computed_share < 1}, true) <= 1,
      "{}, {}, {} and {} each choose the steps to skip. Give one of them", Field{"use_fbcache"}, Field{"use_teacache"},
      Field{"use_magcache"}, Field{"computed_share"});
  constexpr size_t most_steps = 1000;
  require_option(s.mag_ratios.size() <= most_steps, "{} has {} numbers; the limit is {}. Give one for each step",
                 Field{"mag_ratios"}, s.mag_ratios.size(), most_steps);
  require_option(s.negative_mag_ratios.empty() || s.negative_mag_ratios.size() == s.mag_ratios.size(),
                 "{} has {} numbers, but {} has {}. Give as many of each", Field{"negative_mag_ratios"},
                 s.negative_mag_ratios.size(), Field{"mag_ratios"}, s.mag_ratios.size());
}

void to_json(Json& json, const Settings& settings) {
  json = shared_options().record(settings);
  json.update(settings.family);
  if (settings.prompt.size() == 1) json["prompt"] = settings.prompt[0];
  // The default of attention_bits follows --quantize, so the record must say 16 too.
  if (settings.shortcuts.quantize) json["attention_bits"] = settings.shortcuts.attention_bits;
}

void to_json(Json& json, const Shortcuts& shortcuts) {
  const Json all = Settings{.shortcuts = shortcuts};
  json = Json::object();
  for (const Row& row : shared_options().rows()) {
    if (row.group == groups::shortcuts && all.contains(row.name)) json[row.name] = all[row.name];
  }
}

std::string flags_for(const Shortcuts& shortcuts) {
  const Json json = shortcuts;
  std::string text;
  for (const auto& [name, value] : json.items()) {
    text += " --" + name;
    if (value.is_array()) text += fmt::format(" {} ...", value[0].get<float>());
    if (value.is_primitive() && !value.is_boolean())
      text += " " + (value.is_string() ? value.get<std::string>() : value.dump());
  }
  return text.empty() ? text : text.substr(1);
}

}  // namespace upslope

#include "fastvideo_flags.h"

#include <fmt/ranges.h>

#include <set>

#include "upslope/io/json.h"

namespace upslope::cli {
namespace {

constexpr const char* fastvideo_group = "For FastVideo's scripts";

/// Each of these is another name of one of `train`'s flags.
constexpr std::array<std::pair<const char*, const char*>, 9> fastvideo_names{{
    {"data_path", "data"},
    {"model_path", "model"},
    {"pretrained_model_name_or_path", "model"},
    {"num_gpus", "num_devices"},
    {"training_state_checkpointing_steps", "checkpointing_steps"},
    {"num_height", "validation_height"},
    {"num_width", "validation_width"},
    {"validation_sampling_steps", "validation_num_inference_steps"},
    {"tracker_project_name", "run_name"},
}};

Flags harmless_fastvideo_flags() {
  constexpr const char* sharded = "No effect: the optimiser's state is always sharded over all ranks";
  constexpr const char* unread = "No effect, as in FastVideo's fine-tuning";
  return {{"hsdp_replicate_dim", "N", sharded},
          {"hsdp_shard_dim", "N", sharded},
          {"tp_size", "N", "No effect: every rank has whole layers"},
          {"dataloader_num_workers", "N", "No effect: one thread reads ahead"},
          {"train_sp_batch_size", "N", unread},
          {"weight_only_checkpointing_steps", "N", unread},
          {"multi_phased_distill_schedule", "TEXT", unread},
          {"not_apply_cfg_solver", "", unread, Flag::Takes::nothing},
          {"num_euler_timesteps", "N", unread},
          {"ema_start_step", "N", unread}};
}

bool turns_samples_off(const Arguments& arguments) {
  return arguments.has("data_path") && !arguments.has("log_validation") && !arguments.has("validation_prompt");
}

/// Moves values from FastVideo's flags to `train`'s.
class FlagTranslation {
 public:
  explicit FlagTranslation(const Arguments& arguments) : given_(&arguments), values_(arguments.values()) {}

  Arguments::Values translate() && {
    for (const auto& [theirs, ours] : fastvideo_names) rename(theirs, ours);
    translate_types();
    const int64_t replicas = translate_degrees();
    if (given_->has("data_path")) {
      take_their_defaults(replicas);
      rename("num_frames", "validation_num_frames");
    }
    translate_lora_training();
    translate_validation();
    require_input(!is_true("inference_mode"),
                  "--inference_mode True cannot be used in training. See `upslope generate`");
    for (const Flag& flag : fastvideo_flags()) values_.erase(flag.name);
    return std::move(values_);
  }

 private:
  bool is_true(const char* flag) const {
    const std::string word = given_->choice(flag, {"False", "True", "false", "true"});
    return word == "True" || word == "true";
  }

  void set(const std::string& theirs, const std::string& ours, const std::string& value) {
    const std::string other = Arguments(values_).text(ours, value);
    const std::string& rival = given_->has(ours) ? ours : set_by_.emplace(ours, theirs).first->second;
    require_input(other == value, "--{} {:.200} does not fit --{} {:.200}. Give one of them", theirs,
                  given_->text(theirs, ""), rival, given_->text(rival, ""));
    values_[ours] = {value};
  }

  void rename(const std::string& theirs, const std::string& ours) {
    if (values_.erase(theirs) > 0) set(theirs, ours, given_->text(theirs, ""));
  }

  void translate_choice(const char* theirs, const char* ours, const std::map<std::string, std::string>& meanings) {
    if (!given_->has(theirs)) return;
    std::vector<std::string> choices;
    choices.reserve(meanings.size());
    for (const auto& entry : meanings) choices.push_back(entry.first);
    set(theirs, ours, meanings.at(given_->choice(theirs, choices)));
  }

  void translate_types() {
    translate_choice("mixed_precision", "dtype", {{"bf16", "bf16"}, {"no", "fp32"}});
    translate_choice("enable_gradient_checkpointing_type", "recompute", {{"full", "full"}, {"ops", "selective"}});
    require_input(given_->text("dit_precision", "fp32") == "fp32",
                  "--dit_precision {:.20} cannot be used: the trained weights are always kept in fp32",
                  given_->text("dit_precision", ""));
    require_input(given_->text("validation_sampling_steps", "").find(',') == std::string::npos,
                  "--validation_sampling_steps takes one number here. Try others with `upslope generate`");
  }

  /// Returns the number of data-parallel groups.
  int64_t translate_degrees() {
    if (!given_->has("sp_size")) return 1;
    const int64_t group = given_->whole("sp_size", 1, 1, 1024);
    const int64_t devices = Arguments(values_).whole("num_devices", group, 1, 1024);
    require_input(devices % group == 0, "--sp_size {} does not divide the {} devices", group, devices);
    set("sp_size", "ulysses_degree", std::to_string(group));
    set("sp_size", "data_parallel_degree", std::to_string(devices / group));
    return devices / group;
  }

  // FastVideo's batch is that of one data-parallel group.
  void take_their_defaults(int64_t replicas) {
    values_["train_batch_size"] = {std::to_string(replicas * given_->whole("train_batch_size", 1, 1, 65536))};
    for (const char* flag : {"training_cfg_rate", "weight_decay", "max_grad_norm"})
      values_.try_emplace(flag, std::vector<std::string>{"0"});
  }

  void translate_lora_training() {
    if (is_true("lora_training") || !(given_->has("data_path") || given_->has("lora_training"))) return;
    require_input(given_->text("lora_rank", "0") == "0",
                  "--lora_rank needs --lora_training True, since FastVideo otherwise trains all weights");
    values_["lora_rank"] = {"0"};
  }

  void translate_validation() {
    if (given_->has("log_validation")) {
      read_validation_file();
    } else if (turns_samples_off(*given_)) {
      const auto is_for_samples = [](const auto& entry) {
        return entry.first.starts_with("validation_") && entry.first != "validation_split";
      };
      std::erase_if(values_, is_for_samples);
    } else {
      require_input(!given_->has("validation_dataset_file"), "--validation_dataset_file needs --log_validation");
    }
  }

  // As in FastVideo, the size and the steps come from the flags, and not from the file.
  void read_validation_file() {
    const std::filesystem::path file = given_->text("validation_dataset_file", "");
    require_input(file.extension() == ".json", "--log_validation needs a --validation_dataset_file that ends in .json");
    const Json entries = read_json_object(file).value("data", Json());
    require_input(entries.is_array() && !entries.empty(),
                  "{} must have a list `data` of objects, each with a `caption`", file.string());
    for (const Json& entry : entries) {
      require_input(entry.contains("caption") && entry["caption"].is_string(), "{} has an entry with no `caption`: {}",
                    file.string(), excerpt(entry));
      values_["validation_prompt"].push_back(entry["caption"]);
      if (const Json image = entry.value("image_path", Json()); image.is_string())
        values_["validation_image"].push_back(file.parent_path() / image.get<std::string>());
    }
  }

  const Arguments* given_;
  Arguments::Values values_;
  std::map<std::string, std::string> set_by_;  // This gives the first of FastVideo's flags that set each of ours.
};

}  // namespace

Flags fastvideo_flags() {
  Flags flags;
  for (const auto& [theirs, ours] : fastvideo_names)
    flags.push_back({theirs, "VALUE", fmt::format("The same as --{}", ours)});
  flags[0].help +=
      ", and takes FastVideo's defaults: all weights are trained, and each data-parallel group has a batch";
  const Flags translated{
      {"sp_size", "N", "The same as --ulysses_degree. The other devices are data parallel"},
      {"mixed_precision", "bf16|no", "The same as --dtype bf16 or fp32"},
      {"enable_gradient_checkpointing_type", "full|ops", "The same as --recompute full or selective"},
      {"lora_training", "True|False", "False is the same as --lora_rank 0"},
      {"log_validation", "", "Make samples of the captions in --validation_dataset_file", Flag::Takes::nothing},
      {"validation_dataset_file", "FILE", "JSON, with a list `data` of objects that each have a `caption`"},
      {"dit_precision", "fp32", "The trained weights are always fp32"},
      {"inference_mode", "False", "It must be False"}};
  return in_group(fastvideo_group, flags + translated + harmless_fastvideo_flags());
}

Arguments from_fastvideo(const Arguments& arguments) { return Arguments(FlagTranslation(arguments).translate()); }

void note_fastvideo_flags(const Arguments& arguments, Listener& listener) {
  if (turns_samples_off(arguments)) listener.note("Without --log_validation, no samples are made");
  std::vector<std::string> unneeded;
  for (const Flag& flag : harmless_fastvideo_flags()) {
    if (arguments.has(flag.name)) unneeded.push_back("--" + flag.name);
  }
  if (!unneeded.empty())
    listener.note(
        fmt::format("These flags of FastVideo's are not needed, and have no effect: {}", fmt::join(unneeded, " ")));
  if (arguments.has("tracker_project_name"))
    listener.note("--tracker_project_name titles report.html. Nothing is sent to a tracker");
}

void refuse_fastvideo_flag(const std::string& name) {
  static const std::vector<std::pair<std::set<std::string>, const char*>> remedies{
      {{"resume_from_checkpoint"},
       "A run resumes from the checkpoint in its --output_dir, and reads none of FastVideo's"},
      {{"init_weights_from_safetensors"}, "Give --transformer FILE"},
      {{"num_train_epochs"}, "Give --max_train_steps"},
      {{"use_ema", "ema_decay"}, "No moving average of the weights is kept"},
      {{"betas"}, "AdamW's betas are 0.9 and 0.999"},
      {{"logit_mean", "logit_std", "mode_scale"},
       "--weighting_scheme logit_normal has a mean of 0 and a deviation of 1"},
      {{"lr_num_cycles", "lr_power", "min_lr_ratio", "scale_lr"}, "See --lr_scheduler"},
      {{"VSA_sparsity", "VSA_decay_rate", "VSA_decay_interval_steps"}, "Attention is exact in training"},
      {{"trackers", "wandb_run_name"}, "See report.html, or the events for TensorBoard, in --output_dir"}};
  for (const auto& [names, remedy] : remedies)
    require_input(!names.contains(name), "--{} is a flag of FastVideo's that Upslope lacks. {}", name, remedy);
}

}  // namespace upslope::cli

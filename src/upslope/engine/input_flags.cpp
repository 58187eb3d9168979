#include "upslope/engine/input_flags.h"

#include "upslope/engine/mask.h"
#include "upslope/io/media/clip_reader.h"
#include "upslope/io/media/picture_bytes.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

Picture read_first_frame(const std::string& name, const std::string& file, Listener& listener) {
  LoadedPicture loaded = load_picture(file, name);
  if (loaded.frames > 1) {
    listener.warn(
        Message::format("{} {} is animated: the first of its {} frames is used", Field{name}, file, loaded.frames));
  }
  return std::move(loaded.picture);
}

/// The readers of clips leave their caller to name the input.
template <class Work>
auto naming_clip(const std::string& name, const std::string& file, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw OptionError(
        Message::format("{}{} cannot be used: {}", Field{name}, file.empty() ? "" : " " + file, error.what()));
  }
}

void require_one_clip(std::span<const Picture> frames) {
  const Picture& first = frames[0];
  require_clip_within_limits(std::ssize(frames), first.height, first.width);
  for (const Picture& frame : frames) {
    require_input(ImageSize::of(frame) == ImageSize::of(first),
                  "it has frames of {}x{} and of {}x{}. Give them one size", first.width, first.height, frame.width,
                  frame.height);
  }
}

void remove_alpha(Inputs& inputs) {
  for (auto& [name, pictures] : inputs) {
    for (Picture& picture : pictures) picture = over_white(std::move(picture));
  }
}

}  // namespace

Flags input_flags() {
  Flags flags;
  for (const InputSpec& input : all_inputs())
    flags.push_back({input.name, "FILE", input.help, input.most > 1 ? Flag::Takes::several : Flag::Takes::one});
  return in_group(groups::inputs, flags);
}

void require_taken(const std::string& name, size_t count, const Model& model, const std::string& file) {
  const std::vector<InputSpec> taken = model.inputs();
  const auto input = std::ranges::find(taken, name, &InputSpec::name);
  require_option(input != taken.end(), "{}{} cannot be used: {} {}. Leave it out, or use a model that takes it",
                 Field{name}, file.empty() ? "" : " " + file, model.name(),
                 taken.empty() ? "works from text alone" : "has no such input");
  require_option(count <= input->most, "{} has {} pictures, but {} takes at most {}. Give fewer", Field{name}, count,
                 model.name(), input->most);
}

void read_inputs(const Arguments& arguments, const Model& model, Listener& listener, JobPlan& plan) {
  for (const auto& entry : plan.inputs) {
    const std::string& name = entry.first;
    require_taken(name, model.is_clip(name) ? 1 : entry.second.size(), model);
    require_option(!arguments.has(name), "{} is given both as a file and as pixels. Give one", Field{name});
    if (model.is_clip(name)) naming_clip(name, "", [&] { require_one_clip(entry.second); });
  }
  for (const Flag& flag : input_flags()) {
    if (!arguments.has(flag.name)) continue;
    const std::vector<std::string> files =
        flag.takes == Flag::Takes::several ? arguments.list(flag.name) : std::vector{arguments.text(flag.name, "")};
    require_taken(flag.name, files.size(), model, files[0]);
    plan.input_files[flag.name].assign(files.begin(), files.end());
    std::vector<Picture>& pictures = plan.inputs[flag.name];
    if (model.is_clip(flag.name)) {
      pictures = naming_clip(flag.name, files[0], [&] { return read_frames(files[0]); });
      continue;
    }
    for (const std::string& file : files) pictures.push_back(read_first_frame(flag.name, file, listener));
  }
  for (const InputSpec& input : model.inputs()) {
    require_option(
        !input.is_required || plan.inputs.contains(input.name), "{} is missing: {} needs that {} file",
        Field{input.name}, model.name(),
        input.name == "video" ? "clip. Give it as an MP4 or GIF" : "picture. Give it as a PNG, JPEG or WebP");
  }
  if (plan.inputs.contains("mask")) settle_mask(plan.inputs, model, listener);
  if (model.vae().channels() < 4) remove_alpha(plan.inputs);
}

void require_usable_strength(const JobPlan& plan, const Model& model) {
  constexpr Field strength{"strength"};
  const std::string start = model.start_input();
  if (plan.settings.strength) {
    require_option(model.image_to_image().has_value(), "{} cannot be used: {} always starts from noise. Leave it out",
                   strength, model.name());
    require_option(plan.inputs.contains(start), "{} has nothing to start from. Give {} too", strength, Field{start});
    return;
  }
  const std::vector<InputSpec> own = model.own_inputs();
  require_option(!plan.inputs.contains(start) || std::ranges::count(own, start, &InputSpec::name) > 0,
                 "{} needs a {}: {} can only start from it. Give one from 0 to 1, where 1 changes the most",
                 Field{start}, strength, model.name());
}

}  // namespace upslope

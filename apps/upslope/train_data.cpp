#include "train_data.h"

#include <unistd.h>

#include "dataset_flags.h"
#include "upslope/io/digest.h"
#include "upslope/parallel/host_values.h"

namespace upslope::cli {
namespace {

/// Later runs on the same clips share the cache, so it lies with them, unless their folder is read-only. Each model and
/// size has its own.
std::filesystem::path cache_for(const train::Preprocessing& work, const Model& model, const Arguments& arguments) {
  const bool is_writable = access(work.clips.c_str(), W_OK) == 0;
  const std::filesystem::path home = is_writable ? work.clips : std::filesystem::path(arguments.text("output_dir", ""));
  return home / train::cache_folder_name / fmt::format("{}-{:.8}", model.name(), digest_of_text(sizes_text(work)));
}

/// The other ranks hear from the first after each clip, so that a long wait is not taken for a hang.
void encode_on_first_rank(train::Preprocessing work, const Model& model, const Ranks& ranks, Console& console) {
  const auto goes_on = [&](bool has_more) {
    return all_gather_scalar(has_more ? 1 : 0, *ranks.world, *ranks.placement.device)[0] > 0;
  };
  if (ranks.world->rank() > 0) {
    while (goes_on(false)) {
    }
    return;
  }
  work.on_clip = [&, draw = work.on_clip](std::string_view stage, int64_t done, int64_t total) {
    draw(stage, done, total);
    goes_on(true);
  };
  console.say(fmt::format("Reading {}: {}", work.clips.string(), sizes_text(work)));
  const train::Preprocessed made = train::preprocess(model, ranks.placement, work, console);
  describe_dataset(made, console);
  console.say(fmt::format("{}: {} clips, of which {} are newly encoded, and {} skipped", made.file.string(), made.clips,
                          made.encoded, skipped_files(made).size()));
  ranks.placement.device->pool().trim();
  goes_on(false);
}

}  // namespace

std::unique_ptr<train::Clips> open_training_data(const Arguments& arguments, const ModelRequest& request,
                                                 const Model& model, const Ranks& ranks, Console& console) {
  const std::string data = arguments.text("data", "");
  if (train::holds_encoded_clips(data)) {
    for (const Flag& flag : dataset_flags()) {
      require_input(
          !arguments.has(flag.name),
          "--{} cannot be used: --data {} is encoded already. Give that flag to `upslope preprocess`, or name "
          "the folder of the clips themselves",
          flag.name, data);
    }
    return train::open_clips(data, model, console);
  }
  train::Preprocessing work = read_preprocessing(arguments, request, model, console);
  work.output_folder = cache_for(work, model, arguments);
  work.other_dataset = train::OtherDataset::update;
  encode_on_first_rank(work, model, ranks, console);
  return train::open_clips(work.output_folder / train::dataset_file_name, model, console);
}

}  // namespace upslope::cli

#include "upslope/train/data/preprocess.h"

#include "model_flags.h"
#include "report.h"
#include "training_flags.h"
#include "upslope/models/trainable.h"

namespace upslope::cli {
namespace {

void run_preprocess(const Arguments& arguments) {
  const Stopwatch clock;
  Console console;
  const std::string data = needed_folder(arguments, "data");
  const std::string folder = needed_folder(arguments, "output_dir");
  const auto model = read_model(arguments, console);
  Trainable::of(*model);
  Settings settings = model->defaults();
  settings.prompt = {""};
  read_size(arguments, settings);
  settings.fps = arguments.whole("fps", settings.fps);
  settings = model->fit(settings, console);
  const Placement placement = read_placement(arguments);
  console.say(fmt::format("{} on {} in {}: {}x{}, {} frames at {} fps", model->name(), placement.device->name(),
                          placement.dtype, settings.width, settings.height, settings.num_frames, settings.fps));

  const auto on_clip = [&](int64_t done, int64_t total) {
    console.tally("encode", static_cast<double>(done) / static_cast<double>(total),
                  fmt::format("{}/{} clips", done, total));
  };
  const train::Preprocessed made = train::preprocess(*model, placement, {data, folder, settings, on_clip}, console);
  console.say(fmt::format("Wrote {} in {}: {} clips, and {} skipped", made.file.string(),
                          duration_text(clock.seconds()), made.clips, made.skipped.size()));
  if (!arguments.has("json")) return;
  const Json json{{"model", model->name()},
                  {"device", placement.device->name()},
                  {"dtype", format_as(placement.dtype)},
                  {"height", settings.height},
                  {"width", settings.width},
                  {"num_frames", settings.num_frames},
                  {"fps", settings.fps},
                  {"files", {made.file.string()}},
                  {"clips", made.clips},
                  {"skipped", made.skipped},
                  {"seconds", {{"total", clock.seconds()}}}};
  print_report(json);
}

}  // namespace

Command preprocess_command() {
  return {.name = "preprocess",
          .help = "Encode a folder of captioned clips or stills, for `upslope train`",
          .flags = without_flags(
              with_model_flags(with_shared_flags({
                  {"data", "DIR", "Clips, each with a .txt of its name, or all in metadata.csv or metadata.jsonl"},
                  {"output_dir", "DIR", "Where clips.parquet goes"},
                  {"model", "DIR|ORG/NAME", "A Wan text-to-video model; by default, a small demo model"},
                  {"fps", "N", "The rate that clips are resampled to; the model's by default"},
              })),
              {"max_device_memory", "lora", "lora_high_noise", "lora_low_noise"}),
          .run = run_preprocess};
}

}  // namespace upslope::cli

#include "dataset_flags.h"
#include "model_flags.h"
#include "report.h"
#include "training_flags.h"

namespace upslope::cli {
namespace {

Json file_reports_json(const train::FileReports& file_reports) {
  Json all = Json::array();
  for (const auto& [file, file_report] : file_reports) {
    Json& entry = all.emplace_back(Json{{"file", file}, {"status", file_report.changes.empty() ? "used" : "changed"}});
    for (const auto& [kind, detail] : file_report.changes)
      entry["changes"].push_back({{"kind", kind}, {"detail", detail}});
    if (!file_report.why_skipped.empty()) entry.update({{"status", "skipped"}, {"reason", file_report.why_skipped}});
  }
  return all;
}

void run_preprocess(const Arguments& arguments) {
  const Stopwatch clock;
  Console console;
  needed_folder(arguments, "data");
  const std::string folder = needed_folder(arguments, "output_dir");
  const ModelRequest request = find_model_files(arguments, console);
  const auto model = open_requested_model(request, console);
  train::Preprocessing work = read_preprocessing(arguments, request, *model, console);
  work.output_folder = folder;
  if (arguments.has("overwrite")) work.other_dataset = train::OtherDataset::replace;
  const Placement placement = read_placement(arguments);
  console.say(
      fmt::format("{} on {} in {}: {}", model->name(), placement.device->name(), placement.dtype, sizes_text(work)));

  const train::Preprocessed made = train::preprocess(*model, placement, work, console);
  describe_dataset(made, console);
  const std::vector<std::string> skipped = skipped_files(made);
  console.say(fmt::format("{}: {} clips, and {} skipped",
                          made.is_new
                              ? fmt::format("Wrote {} in {}", made.file.string(), duration_text(clock.seconds()))
                              : made.file.string() + " is up to date",
                          made.clips, skipped.size()));
  if (!arguments.has("json")) return;
  const Settings& settings = work.settings;
  Json buckets = Json::array();
  for (const auto& [size, count] : made.sizes)
    buckets.push_back({{"width", size[0]}, {"height", size[1]}, {"num_frames", size[2]}, {"clips", count}});
  const Json json{{"model", model->name()},
                  {"device", placement.device->name()},
                  {"dtype", format_as(placement.dtype)},
                  {"height", work.buckets ? Json() : Json(settings.height)},
                  {"width", work.buckets ? Json() : Json(settings.width)},
                  {"buckets", buckets},
                  {"repeats", made.repeats},
                  {"num_frames", settings.num_frames},
                  {"fps", settings.fps},
                  {"files", {made.file.string()}},
                  {"clips", made.clips},
                  {"encoded", made.encoded},
                  {"skipped", skipped},
                  {"inputs", file_reports_json(made.file_reports)},
                  {"seconds", {{"total", clock.seconds()}}}};
  print_report(json);
}

}  // namespace

Command preprocess_command() {
  const Flags own{
      {"data", "DIR",
       "A folder of clips or stills. Each has a .txt or .caption file of the same name, or a row in a metadata.csv"},
      {"output_dir", "DIR", "The folder for clips.parquet. The same command resumes where it was stopped"},
      {"overwrite", "", "Replace another dataset that is in that folder", Flag::Takes::nothing}};
  return {.name = "preprocess",
          .help = "Encode a folder of captioned clips or stills, for `upslope train`",
          .examples = {"--data clips --output_dir dataset",
                       "--model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips --output_dir dataset --resolution 512"},
          .flags = own + dataset_flags() +
                   without(model_flags() + device_flags(),
                           {"max_device_memory", "lora", "lora_high_noise", "lora_low_noise"}) +
                   json_flag(),
          .run = run_preprocess};
}

}  // namespace upslope::cli

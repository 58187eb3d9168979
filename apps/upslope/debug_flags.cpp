#include "debug_flags.h"

#include "upslope/debug/inspection.h"
#include "upslope/io/output_folders.h"
#include "upslope/io/pending_file.h"

namespace upslope::cli {
namespace {

Inspection::Options read_inspection(const Arguments& arguments) {
  Inspection::Options options{.layers = arguments.list("stats_layers"),
                              .stops_on_non_finite = arguments.has("stop_on_non_finite")};
  for (const char* flag : {"stats_layers", "stats_steps"}) {
    require_input(!arguments.has(flag) || arguments.has("stats"), "--{} needs a file to write to. Give --stats FILE",
                  flag);
  }
  if (arguments.has("stats") && options.layers.empty()) options.layers = {"*"};
  for (const std::string& text : arguments.list("stats_steps")) {
    options.steps.push_back(Inspection::Steps::parse(text, "--stats_steps"));
  }
  return options;
}

}  // namespace

Flags debug_flags() {
  return in_group(
      "Debugging",
      {{"stop_on_non_finite", "", "Stop at the first tensor with a NaN or an infinity, and name its layer",
        Flag::Takes::nothing},
       {"stats", "FILE", "Write statistics of the layers' tensors to this file, as lines of JSON"},
       {"stats_layers", "PATTERN", "Only for the layers that match, such as 'transformer.blocks.1?'",
        Flag::Takes::several},
       {"stats_steps", "RANGE", "Only in these steps, such as 1-10, or 100-/50 for every 50th", Flag::Takes::several}});
}

void require_stats_file_of_its_own(const Arguments& arguments, const std::filesystem::path& output,
                                   std::span<const std::filesystem::path> inputs) {
  if (!arguments.has("stats")) return;
  const std::filesystem::path file = std::filesystem::absolute(arguments.text("stats", "-"));
  require_no_input("--stats", file, inputs);
  require_input(weakly_canonical(file) != weakly_canonical(absolute(output)),
                "--stats and --output are both {}. Name two files", output.string());
}

void run_inspected(const Arguments& arguments, Communicator& world, Device& device, Listener& listener,
                   const std::function<void()>& work) {
  const Inspection::Options options = read_inspection(arguments);
  if (options.layers.empty() && !options.stops_on_non_finite) {
    work();
    return;
  }
  const bool is_first = world.rank() == 0;
  std::optional<PendingFile> file;
  if (arguments.has("stats")) {
    const std::string name = arguments.text("stats", "") + (is_first ? "" : fmt::format(".rank{}", world.rank()));
    file.emplace(with_folders_made(name, "--stats"), "--stats");
  }
  const auto save = [&](const std::string& lines) {
    file->write(lines);
    file->commit();
  };
  Inspection inspection(options);
  try {
    const Inspection::Watch watch(inspection);
    work();
  } catch (const Error&) {
    const std::string lines = inspection.lines();  // After a failure, only this rank's statistics can be reached.
    try {
      if (!lines.empty()) save(lines);
    } catch (const Error& error) {
      listener.warn(error.what());
    }
    throw;
  }
  if (!file) return;
  const std::string lines = inspection.lines(world, device);
  if (lines.empty())
    listener.warn("no tensor was in --stats_layers and --stats_steps. Leave them out to see all names");
  if (is_first) save(lines);
}

}  // namespace upslope::cli

#include <algorithm>
#include <numeric>

#include "command.h"
#include "console.h"
#include "upslope/core/build_id.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/platform.h"
#include "upslope/io/json.h"
#include "upslope/pipelines/noise.h"
#include "upslope/pipelines/wan_pipeline.h"

namespace upslope::cli {
namespace {

/// A model with random weights, and the size to run it at.
struct Workload {
  WanModel model;
  Settings settings;
  bool is_small;
};

/// One layer has every shape that a stack of them has.
Workload real_workload(std::string_view name) {
  WanModel model = WanModel::random(name).value();  // NOLINT(bugprone-unchecked-optional-access): our own names
  model.text_encoder.vocabulary = 128;
  model.text_encoder.layers = 1;
  model.transformer.layers = 1;
  return {.model = model, .settings = {.num_inference_steps = 1, .guidance_scale = 1}, .is_small = false};
}

Workload small_workload(int64_t head_dim, int64_t channels) {
  WanModel model = real_workload("wan-1.3b").model;
  model.name = fmt::format("small, heads of {}", head_dim);
  model.text_encoder = {
      .vocabulary = 128, .width = 4 * channels, .layers = 1, .heads = 2, .head_dim = channels, .ffn_dim = 5 * channels};
  model.transformer = {
      .heads = 2, .head_dim = head_dim, .layers = 1, .ffn_dim = 9 * channels, .text_dim = 4 * channels};
  model.vae.base_dim = channels;
  model.vae.residual_blocks = 1;
  return {.model = model,
          .settings = {.height = 32, .width = 48, .num_frames = 5, .num_inference_steps = 3},
          .is_small = true};
}

void run_stages(const Workload& workload, Placement placement, bool composed, CrossCheck& check) {
  Listener nobody;
  WanPipeline pipeline(workload.model, placement, nobody);
  const auto noise = [&](const Shape& shape) {
    return Tensor::from_host(normal_noise(0, shape.count()), shape, *placement.device);
  };
  Tokens tokens(workload.is_small ? 11 : 128);
  std::iota(tokens.begin(), tokens.end(), 0);
  const Shape text{1, std::ssize(tokens), workload.model.transformer.text_dim};
  const Shape two_frames = workload.model.latent_shape(workload.settings).with(2, 2);

  check.watch([&] { pipeline.encode(std::array{tokens}); }, composed);
  check.watch([&] { pipeline.denoise(workload.settings, noise(text), noise(text)); }, composed);
  pipeline.unload_transformer();
  check.watch([&] { pipeline.decode(noise(two_frames), [](auto /*frame*/) {}); }, composed);
}

std::string verdict(const CrossCheck::Row& row) {
  const std::string what =
      row.failure.empty() ? fmt::format("error {:.2g} is over {:.2g}", row.error, row.bound) : row.failure;
  return fmt::format("{}({}): {}.{}", row.op, row.arguments, what,
                     row.can_be_composed ? fmt::format(" UPSLOPE_COMPOSE={} switches this kernel off.", row.op) : "");
}

/// A line for each op and type. The JSON has each call.
void print_table(const std::vector<CrossCheck::Row>& rows) {
  std::map<std::pair<std::string, std::string>, std::vector<CrossCheck::Row>> groups;
  for (const CrossCheck::Row& row : rows)
    groups[{row.op, row.arguments.substr(0, row.arguments.find('['))}].push_back(row);
  fmt::print("{:<16}{:<6}{:>7}{:>13}{:>13}{:>14}\n", "op", "type", "shapes", "worst error", "slowest ms",
             "its TFLOP/s");
  for (const auto& [key, group] : groups) {
    const CrossCheck::Row& slowest = *std::ranges::max_element(group, {}, &CrossCheck::Row::seconds);
    fmt::print("{:<16}{:<6}{:>7}{:>13.1e}{:>13.3f}{:>14}  {}\n", key.first, key.second, group.size(),
               std::ranges::max_element(group, {}, &CrossCheck::Row::error)->error, slowest.seconds * 1000,
               slowest.flops > 0 ? fmt::format("{:.3g}", slowest.flops / slowest.seconds / 1e12) : "",
               std::ranges::all_of(group, &CrossCheck::Row::passed) ? "ok" : "FAILED");
  }
}

void selftest(const Arguments& arguments) {
  Device& device = open_device(arguments.text("device", "auto"));
  Console console;
  console.say(fmt::format("Checking {} ({}) against the CPU", device.name(), device.traits().description));
  std::vector<Workload> workloads{small_workload(128, 8), small_workload(14, 3)};
  if (!arguments.has("quick")) workloads.insert(workloads.end(), {real_workload("wan-1.3b"), real_workload("wan-14b")});

  CrossCheck check(open_device("cpu"));
  for (const Workload& workload : workloads) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      console.say(fmt::format("  {} in {}", workload.model.name, dtype));
      run_stages(workload, {&device, dtype}, false, check);
      if (workload.is_small) run_stages(workload, {&device, dtype}, true, check);  // reaches the plain ops too
    }
  }

  Json calls = Json::array();
  for (const CrossCheck::Row& row : check.rows()) {
    calls.push_back({{"op", row.op},
                     {"arguments", row.arguments},
                     {"error", row.error},
                     {"bound", row.bound},
                     {"seconds", row.seconds},
                     {"flops", row.flops},
                     {"passed", row.passed()}});
    if (row.passed()) continue;
    calls.back()["failure"] = verdict(row);
    console.say(verdict(row));
  }
  const auto failures = std::ranges::count(check.rows(), false, &CrossCheck::Row::passed);
  if (arguments.has("json")) {
    const Json report{{"upslope", UPSLOPE_VERSION},
                      {"device", device.name()},
                      {"hardware", device.traits().description},
                      {"passed", failures == 0},
                      {"calls", calls}};
    fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
  } else {
    print_table(check.rows());
  }
  require<Error>(failures == 0, "{} of {} checks failed", failures, calls.size());
  console.say(fmt::format("All {} checks passed", calls.size()));
}

}  // namespace

Command selftest_command() {
  return {
      .name = "selftest",
      .help = "Check every kernel of a device against the CPU, in every type and at the real models' shapes",
      .flags = {{"device", "NAME", "auto (the default), or one that `upslope devices` lists"},
                {"quick", "", "Small shapes only: seconds, not minutes", Flag::Takes::nothing},
                {"json", "", "Print every check as one JSON object, to send with a bug report", Flag::Takes::nothing}},
      .run = selftest};
}

}  // namespace upslope::cli

#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <algorithm>
#include <set>

#include "command.h"
#include "console.h"
#include "report.h"
#include "sample_inputs.h"
#include "selftest_experts.h"
#include "selftest_ranks.h"
#include "selftest_training.h"
#include "upslope/core/build_id.h"
#include "upslope/core/copy.h"
#include "upslope/core/cross_check.h"
#include "upslope/core/environment.h"
#include "upslope/core/platform.h"
#include "upslope/core/tuning.h"
#include "upslope/io/pending_file.h"
#include "upslope/models/registry.h"
#include "upslope/nn/matrix.h"
#include "upslope/ops/quantized.h"
#include "upslope/sampling/noise.h"

namespace upslope::cli {
namespace {

void run_stages(const std::shared_ptr<const Model>& model, Placement placement, bool composed, CrossCheck& check) {
  Listener nobody;
  const Settings settings = sample_settings(*model);
  Pipeline pipeline(model, placement, nobody);
  check.watch([&] { pipeline.denoise(settings, encode_sample(pipeline, *model, settings)); }, composed);
  if (!composed) {
    Settings lossy = settings;
    if (model->makes_video()) lossy.shortcuts = {.attention_bits = 8, .attention_share = 0.3, .dense_ratio = 0};
    for (const DType type : {DType::i8, DType::fp8}) {
      if (!can_quantize(placement, type)) continue;
      lossy.shortcuts.quantize = type;
      lossy.num_inference_steps = 1;
      check.watch([&] { pipeline.denoise(lossy, encode_sample(pipeline, *model, lossy)); }, false);
    }
  }
  pipeline.unload_transformer();
  check.watch([&] { decode_sample(pipeline, *model, settings, *placement.device); }, composed);
}

/// The weights are arbitrary bytes, masked so that their scales and 8-bit floats are finite.
void unpack_every_encoding(Placement placement) {
  for (int number = 1; number <= packed_encodings; ++number) {
    const auto encoding = static_cast<Encoding>(number);
    const BlockSize block = block_size(encoding);
    const Shape shape{2 + number, 512};
    std::vector<std::byte> bytes(shape.count() / block.values * block.bytes);
    // The mask also keeps the values within fp16's range.
    const size_t mask = encoding == Encoding::fp8_e8m0 ? 0x87 : 0xaf;
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>((i * 37 % 251) & mask);
    const Scaling scaling{.rotation = encoding == Encoding::int8 || encoding == Encoding::int4 ? 256 : 0};
    const Weight weight(shape, encoding, bytes.data(), std::make_shared<HostMemory>(), {0.5F}, scaling);
    nn::Matrix(weight, placement).values();
  }
}

std::array<Tensor, 3> sample_heads(const Shape& shape, Placement placement) {
  return cast(Tensor::from_host(Noise(0).draw(shape.count()), shape, *placement.device), placement.dtype).chunk<3>(0);
}

/// Sparse attention and fp16 attention get checks of their own, since a small model has too few tokens for a device to
/// use them.
void attend_sparsely(Placement placement) {
  const Shape shape{3, 2100, 1, 128};
  const auto [q, k, v] = sample_heads(shape, placement);
  for (const bool eight_bit : {false, true}) {
    const AttentionLoss loss{eight_bit, 0.2F};
    if (loss_taken(loss, placement, shape[1], shape[3]).eight_bit == eight_bit) lossy_attention(q, k, v, loss);
  }
}

/// Only ConvRot's files rotate their activations, so no model with random weights would.
void rotate_and_quantize(Placement placement) {
  if (!can_quantize(placement, DType::i8)) return;
  const auto [x, scale, shift] = sample_heads({3, 9, 768}, placement);
  const auto first_row = [](const Tensor& rows) { return cast(rows.narrow(1, 0, 1), DType::f32); };
  for (const int64_t group : {16, 256}) {
    quantize(x, {DType::i8, group});
    norm_modulate_quantized(x, first_row(scale), first_row(shift), 1e-6F, {DType::i8, group});
  }
}

void attend_in_fp16(Placement placement) {
  const Shape shape{3, 4100, 1, 128};
  if (!loss_taken({.in_fp16 = true}, placement, shape[1], shape[3]).in_fp16) return;
  const auto [q, k, v] = sample_heads(shape, placement);
  lossy_attention(q, k, v, {.in_fp16 = true});
}

/// Suggests one UPSLOPE_COMPOSE setting for all failed ops, since several may share a faulty kernel.
std::string remedy(const std::vector<CrossCheck::Row>& rows) {
  std::set<std::string> ops;
  for (const CrossCheck::Row& row : rows) {
    if (!row.passed() && row.can_be_composed) ops.emplace(row.op);
  }
  return ops.empty() ? "" : fmt::format(". UPSLOPE_COMPOSE={} switches those kernels off", fmt::join(ops, ","));
}

/// Prints a line for each op and type. The JSON report lists each call.
void print_table(const std::vector<CrossCheck::Row>& rows) {
  std::map<std::pair<std::string, std::string>, std::vector<CrossCheck::Row>> groups;
  for (const CrossCheck::Row& row : rows)
    groups[{row.op, row.arguments.substr(0, row.arguments.find('['))}].push_back(row);
  fmt::print("{:<24}{:<6}{:>7}{:>13}{:>13}{:>14}\n", "op", "type", "shapes", "worst error", "slowest ms",
             "its TFLOP/s");
  for (const auto& [key, group] : groups) {
    const CrossCheck::Row& slowest = *std::ranges::max_element(group, {}, &CrossCheck::Row::seconds);
    fmt::print("{:<24}{:<6}{:>7}{:>13.1e}{:>13.3f}{:>14}  {}\n", key.first, key.second, group.size(),
               std::ranges::max_element(group, {}, &CrossCheck::Row::error)->error, slowest.seconds * 1000,
               slowest.flops > 0 ? fmt::format("{:.3g}", slowest.flops / slowest.seconds / 1e12) : "",
               std::ranges::all_of(group, &CrossCheck::Row::passed) ? "ok" : "FAILED");
  }
}

/// Converts the rows to JSON, and prints each failure.
Json listed(const std::vector<CrossCheck::Row>& rows, Console& console) {
  Json calls = Json::array();
  for (const CrossCheck::Row& row : rows) {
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
  return calls;
}

/// A library's message may quote a path in the user's home folder.
std::string without_home(std::string text) {
  const std::string home = std::string(environment("HOME")) + "/";
  for (size_t at = 0; home.size() > 2 && (at = text.find(home, at)) != std::string::npos;)
    text.replace(at, home.size(), "~/");
  return text;
}

Json report_of(Device& device, const Diagnostics& diagnostics, bool passed, const Json& calls) {
  Json tuned = Json::object();
  if (const Tuning* tuning = device.tuning()) {
    for (const auto& [name, choice] : tuning->choices()) tuned[name] = format_as(choice);
  }
  utsname system{};
  uname(&system);
  return {{"format", 1},
          {"upslope", UPSLOPE_VERSION},
          {"architecture", &system.machine[0]},
          {"device", device.name()},
          {"hardware", device.traits().description},
          {"versions", diagnostics.versions},
          {"emulated", diagnostics.kernels.has_value()},
          {"tuned", tuned},
          {"declined", diagnostics.declined},
          {"passed", passed},
          {"calls", calls}};
}

void conclude(const std::vector<CrossCheck::Row>& rows, Device& device, const Arguments& arguments,
              std::optional<PendingFile>& file, Console& console) {
  const Json calls = listed(rows, console);
  const auto failures = std::ranges::count(rows, false, &CrossCheck::Row::passed);
  const Diagnostics diagnostics = device.diagnostics();
  const Json report = report_of(device, diagnostics, failures == 0, calls);
  if (!arguments.has("json")) print_table(rows);
  if (diagnostics.kernels) console.say("This is an emulator, whose clock follows the bytes moved: these are no times");
  for (const std::string& reason : diagnostics.declined) console.warn("plainer kernels ran, since " + reason);
  if (failures == 0) console.say(fmt::format("All {} checks passed", calls.size()));
  if (file) {
    file->write(without_home(report.dump(1, ' ', false, Json::error_handler_t::replace)) + "\n");
    file->commit();
    console.say(fmt::format("Wrote {}", file->path().string()));
  }
  if (arguments.has("json")) print_report(report);
  require<Error>(failures == 0, "{} of {} checks failed{}", failures, calls.size(), remedy(rows));
}

/// Returns the random models, without those that repeat the shapes of another in their family, as a distilled one does.
std::vector<std::string> distinct_models() {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    std::set<std::string> seen;
    for (const auto& [name, configs] : family.random) {
      const auto model = open_random_model(name, {.layers = 1, .is_blank = true});
      const Geometry sizes = model->geometry();
      std::string shapes = fmt::format("{} {} {} {}", is_small(*model), sizes.channels, sizes.heads, sizes.head_dim);
      for (const InputSpec& input : model->own_inputs()) shapes += input.name;
      if (seen.insert(shapes).second) names.push_back(name);
    }
  }
  return names;
}

bool is_left_out(DType dtype, const Arguments& arguments) {
  return arguments.has("dtype") && arguments.choice("dtype", {"bf16", "fp16", "fp32"}) != format_as(dtype);
}

void selftest(const Arguments& arguments) {
  if (arguments.has("num_devices") || launched_ranks() > 1) {
    require_input(!arguments.has("report"), "--report is for one device. With several ranks, give --json");
    selftest_ranks(arguments);
    return;
  }
  std::optional<PendingFile> file;
  if (arguments.has("report")) file.emplace(arguments.text("report", ""), "--report");
  Device& device = open_device(arguments.text("device", "auto"));
  Console console;
  console.say(fmt::format("Checking {} ({}) against the CPU", device.name(), device.traits().description));
  const std::vector<std::string> names = random_models(arguments, distinct_models());

  // On small shapes, threads would only wait for each other.
  Device& trusted = open_device("cpu", {.threads = arguments.has("quick") ? 1 : 0});
  const bool has_real_ops = !arguments.has("quick") && !arguments.has("model");
  const auto expert_rows = check_expert_layer(device, !has_real_ops);
  CrossCheck check(trusted);
  for (const CrossCheck::Row& row : expert_rows) check.add(row);
  const std::array types{DType::f32, DType::bf16, DType::f16};
  for (const DType dtype : types) check.watch([&] { unpack_every_encoding({&device, dtype}); }, false);
  check.watch([&] { rotate_and_quantize({&device, DType::bf16}); }, false);
  check.watch([&] { attend_sparsely({&device, DType::bf16}); }, false);
  check.watch([&] { attend_in_fp16({&device, DType::bf16}); }, false);
  for (const DType dtype : types) {
    console.say(fmt::format("  training in {}", dtype));
    check_training_ops({&device, dtype}, true, check);
    if (has_real_ops && !is_left_out(dtype, arguments)) check_training_ops({&device, dtype}, false, check);
  }
  for (const std::string& name : names) {
    const auto model =
        // Two layers have every shape, since only a stack's last layer may differ.
        open_random_model(name, {.layers = 2});
    if (!is_small(*model) && arguments.has("quick")) continue;
    for (const DType dtype : types) {
      if (!is_small(*model) && is_left_out(dtype, arguments)) continue;
      console.say(fmt::format("  {} in {}", name, dtype));
      run_stages(model, {&device, dtype}, false, check);
      // The composed fallbacks reach the basic ops too.
      if (is_small(*model)) run_stages(model, {&device, dtype}, true, check);
    }
  }
  conclude(check.rows(), device, arguments, file, console);
}

}  // namespace

Command selftest_command() {
  return {.name = "selftest",
          .help = "Check every kernel of a device against the CPU, in every type and at the real models' shapes",
          .examples = {"--quick", "--device npu --report report.json", "--num_devices 8"},
          .flags = Flags{{"device", "NAME", "auto (the default), or one that `upslope devices` lists"},
                         {"model", "NAME", "Check only the shapes of these models, which `upslope bench --help` lists",
                          Flag::Takes::several},
                         {"dtype", "bf16|fp16|fp32", "Check only this type at the real models' shapes"},
                         {"num_devices", "N", "Check every collective among this many ranks instead, and time it"},
                         {"quick", "", "Small shapes only: seconds, not minutes", Flag::Takes::nothing},
                         {"report", "FILE",
                          "Write versions, checks, timings and tuned choices to this file, to send with a bug report"},
                         {"json", "", "Print the same as one JSON object", Flag::Takes::nothing}} +
                   rank_flags(),
          .run = selftest};
}

}  // namespace upslope::cli

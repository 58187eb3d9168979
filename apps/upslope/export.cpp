#include "upslope/onnx/export.h"

#include <fmt/ranges.h>

#include "command.h"
#include "console.h"
#include "upslope/core/error.h"
#include "upslope/core/platform.h"
#include "upslope/io/config.h"
#include "upslope/io/formats/tensor_file.h"
#include "upslope/io/output_folders.h"
#include "upslope/io/pending_file.h"

namespace upslope::cli {
namespace {

void export_to_onnx(const Arguments& arguments) {
  const auto needed = [&](const char* flag, std::string_view what) {
    require_input(arguments.has(flag), "--{} is missing. Give {}", flag, what);
    return arguments.text(flag, "");
  };
  const std::string kind = needed("layer", fmt::format("one of {}", fmt::join(layers::layer_kinds(), ", ")));
  const auto layer = layers::make_layer(kind, Config(needed("config", "a JSON file of the layer's arguments")));
  const std::string type = arguments.choice("dtype", {"fp32", "fp16", "bf16"});
  const DType half = type == "fp16" ? DType::f16 : DType::bf16;
  const DType dtype = type == "fp32" ? DType::f32 : half;
  const std::string path = layer->parameters().empty() ? "" : needed("weights", "a file with the layer's state_dict");
  const StoredTensors stored = layer->parameters().empty() ? StoredTensors() : read_tensor_file(path).tensors;

  const auto values_of = [&](const layers::Parameter& parameter) {
    const std::string name = arguments.text("prefix", "") + parameter.name;
    const auto found = stored.find(name);
    require_input(found != stored.end(), "--weights {} has no {}. Check --config, or give the --prefix of its names",
                  path, quote(name));
    return found->second.weight().upload(open_device("cpu"), dtype);
  };
  const std::string output = arguments.text("output", free_name("output.onnx"));
  require_no_input("--output", output, std::array<std::filesystem::path, 2>{arguments.text("config", ""), path});
  onnx::export_layer(*layer, kind, dtype, values_of, with_folders_made(output));
  Console().say("Wrote " + output);
}

}  // namespace

Command export_command() {
  return {
      .name = "export",
      .help = "Write one of the training layers as an ONNX model, with a dynamic batch size and length",
      .examples = {"--layer TransformerLayer --config layer.json --weights layer.safetensors"},
      .flags = {{"layer", "KIND",
                 "The layer's name in TransformerEngine or Liger-Kernel, such as TransformerLayer or LigerRMSNorm"},
                {"config", "FILE", "A JSON object of the layer's arguments"},
                {"weights", "FILE", "The layer's state_dict, or a whole model's, as safetensors or .pth"},
                {"prefix", "TEXT", "What the names of the layer's weights begin with in that file, such as layers.0."},
                {"dtype", "bf16|fp16|fp32", "fp32 (the default), fp16 or bf16"},
                {"output", "FILE", "By default output.onnx, or the next free name"}},
      .run = export_to_onnx};
}

}  // namespace upslope::cli

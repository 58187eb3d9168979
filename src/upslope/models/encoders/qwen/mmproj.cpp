#include "upslope/models/encoders/qwen/mmproj.h"

#include <algorithm>
#include <functional>

#include "upslope/core/error.h"
#include "upslope/io/layouts/component_files.h"
#include "upslope/io/layouts/variant.h"

namespace upslope::qwen {
namespace {

namespace fs = std::filesystem;

/// Lists the mmproj files beside `encoder` that are named after it, and then those that are named after no model.
std::vector<fs::path> mmproj_files_of(const fs::path& encoder) {
  const std::string own = letters_and_digits(encoder.stem());
  std::set<std::pair<size_t, fs::path>, std::greater<>> found;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::absolute(encoder).parent_path(), unreadable)) {
    const fs::path& file = entry.path();
    std::string model = letters_and_digits(file.stem());
    if (file.extension() != ".gguf" || model.find("mmproj") == std::string::npos) continue;
    for (const std::string_view word : {"mmproj", "model", "bf16", "fp16", "f16", "f32", "q80"}) {
      if (const size_t at = model.rfind(word); at != std::string::npos) model.erase(at, word.size());
    }
    if (own.starts_with(model)) found.emplace(model.size(), file);
  }
  std::vector<fs::path> files(found.size());
  std::ranges::transform(found, files.begin(), [](const auto& entry) { return entry.second; });
  return files;
}

RenameRules mmproj_rules(const Names& names, bool is_qwen3) {
  RenameRules rules{{"v.patch_embd", "visual.patch_embed.proj"},
                    {"v.position_embd", "visual.pos_embed"},
                    {"v.post_ln", is_qwen3 ? "visual.merger.norm" : "visual.merger.ln_q"},
                    {"mm.0", is_qwen3 ? "visual.merger.linear_fc1" : "visual.merger.mlp.0"},
                    {"mm.2", is_qwen3 ? "visual.merger.linear_fc2" : "visual.merger.mlp.2"}};
  add_module_rules(rules, "v.blk.#", "visual.blocks.#",
                   {{"ln1", "norm1"},
                    {"ln2", "norm2"},
                    {"attn_qkv", "attn.qkv"},
                    {"attn_q", "attn.q"},
                    {"attn_k", "attn.k"},
                    {"attn_v", "attn.v"},
                    {"attn_out", "attn.proj"},
                    {"ffn_gate", "mlp.gate_proj"},
                    {"ffn_up", is_qwen3 ? "mlp.linear_fc1" : "mlp.up_proj"},
                    {"ffn_down", is_qwen3 ? "mlp.linear_fc2" : "mlp.down_proj"}});
  // llama.cpp numbers DeepStack's mergers by the layers that they read, and transformers in their order.
  const int64_t layers = module_list_length(names, "v.blk");
  for (int64_t layer = 0, merger = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("v.deepstack.{}", layer);
    if (!any_starts_with(names, name + ".")) continue;
    add_module_rules(rules, name, fmt::format("visual.deepstack_merger_list.{}", merger++),
                     {{"norm", "norm"}, {"fc1", "linear_fc1"}, {"fc2", "linear_fc2"}});
  }
  return rules;
}

/// llama.cpp stores each frame of the patches' kernel as a 2D kernel, and numbers those after the first.
void join_patch_frames(StoredTensors& tensors) {
  const auto first = tensors.find("v.patch_embd.weight");
  if (first == tensors.end()) return;
  Shape shape = first->second.shape;
  std::vector<std::vector<float>> frames;
  for (auto frame = first; frame != tensors.end();
       frame = tensors.find(fmt::format("{}.{}", first->first, frames.size()))) {
    require_input(shape.rank() == 4 && shape.count() > 0 && shape == frame->second.shape,
                  "{}: {} cannot be {}. Download it again", frame->second.file, frame->first, frame->second.shape);
    frames.push_back(frame->second.values());
    if (frame != first) tensors.erase(frame);
  }
  const int64_t area = shape[2] * shape[3];
  std::vector<float> values;
  for (int64_t start = 0; start < shape.count(); start += area) {
    for (const auto& frame : frames) values.insert(values.end(), frame.begin() + start, frame.begin() + start + area);
  }
  shape.insert(2, std::ssize(frames));
  first->second = first->second.with_values(shape, std::move(values));
}

}  // namespace

void add_mmproj(ComponentWeights& weights, const fs::path& path) {
  const auto norm = weights.find("model.layers.0.input_layernorm.weight");
  if (path.extension() != ".gguf" || norm == weights.end() || any_starts_with(names_in(weights), "visual.")) return;
  const bool is_qwen3 = weights.contains("model.layers.0.self_attn.q_norm.weight");
  for (const fs::path& file : mmproj_files_of(path)) {
    StoredTensors tensors = read_file_or_index(file);
    const Names names = names_in(tensors);
    const auto output = tensors.find("mm.2.bias");
    if (output == tensors.end() || output->second.shape != norm->second.base.shape ||
        !any_starts_with(names, is_qwen3 ? "v.deepstack." : "v.blk.0.ffn_gate.")) {
      continue;
    }
    join_patch_frames(tensors);
    const RenameRules rules = mmproj_rules(names, is_qwen3);
    for (const auto& [name, tensor] : tensors) {
      weights.emplace(convert_key(name, rules).names.at(0), ComponentWeight{StoredRows(tensor)});
    }
    return;
  }
}

}  // namespace upslope::qwen

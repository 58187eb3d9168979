// A model whose LoRAs were swapped gives the bits of one that was loaded with them.

#include <regex>

#include "platforms/emulated_ascend.h"
#include "support/emulator_counts.h"
#include "support/jobs.h"
#include "support/layouts.h"
#include "support/ranks.h"
#include "upslope/engine/adapted_models.h"
#include "upslope/engine/engine.h"

namespace upslope::test {
namespace {

using LoraList = std::vector<ModelRequest::Lora>;

/// Writes random adapters for a tiny model.
class LoraWriter {
 public:
  explicit LoraWriter(const std::string& model, const std::string& component = "transformer")
      : prefix_(component + "."), weights_(arrays_of(model, component)) {}

  const Arrays& weights() const { return weights_; }

  /// `kind` is lora, dora, loha or lokr, which are for matrices only, or diff or replacement.
  ModelRequest::Lora write(const std::string& kind, const std::string& pattern, float strength = 1) {
    Arrays lora;
    const std::regex chosen(pattern);
    for (const auto& [name, weight] : weights_) {
      if (std::regex_search(name, chosen)) add(kind, name, weight.shape, lora);
    }
    // A file of nothing but replacements is no LoRA.
    if (kind == "replacement") add("lora", "proj_out.weight", weights_.at("proj_out.weight").shape, lora);
    return {write_safetensors(scratch_ / std::to_string(++files_), lora), strength};
  }

 private:
  void add(const std::string& kind, const std::string& name, const Shape& shape, Arrays& lora) {
    const bool is_weight = name.ends_with(".weight");
    const bool is_bias = name.ends_with(".bias");
    const std::string layer = prefix_ + (is_weight || is_bias ? name.substr(0, name.rfind('.')) : name);
    const auto put = [&](const std::string& leaf, const Shape& size) {
      Array& array = lora[layer + leaf] = {size, std::vector<float>(size.count())};
      for (float& value : array.values) value = std::normal_distribution<float>(0, 0.2F)(generator_);
    };
    if (kind == "diff") put(is_bias ? ".diff_b" : ".diff", shape);
    if (!is_weight || shape.rank() != 2 || kind == "diff") return;
    const auto pair = [&](const std::string& up, const std::string& down) {
      put(up, {shape[0], 2});
      put(down, {2, shape[1]});
    };
    if (kind == "replacement") put(".weight", shape);
    if (kind == "lora" || kind == "dora") pair(".lora_up.weight", ".lora_down.weight");
    if (kind == "dora") put(".dora_scale", {shape[0], 1});
    if (kind == "loha") {
      pair(".hada_w1_a", ".hada_w1_b");
      pair(".hada_w2_a", ".hada_w2_b");
    }
    if (kind == "lokr") {
      put(".lokr_w1", {1, 1});
      pair(".lokr_w2_a", ".lokr_w2_b");
    }
  }

  std::string prefix_;
  Arrays weights_;
  Scratch scratch_;
  int files_ = 0;
  std::mt19937 generator_{1};
};

/// One engine, which runs the same job with one set of LoRAs after another.
class Swapping final : public Listener {
 public:
  Swapping(ModelRequest request, Placement placement, const std::string& changes = "{}", const Mesh& mesh = Mesh())
      : request_(std::move(request)),
        placement_(placement),
        mesh_(mesh),
        models_(request_, Arguments({}), *this),
        plan_(small_plan(*with({}), changes)) {
    plan_.settings.width = 32;
    plan_.settings.num_inference_steps = 2;
    for (const InputSpec& input : with({})->own_inputs()) {
      if (!input.is_required) plan_.inputs.erase(input.name);
    }
  }

  std::shared_ptr<const Model> with(const LoraList& loras) {
    std::vector<AdaptedModels::Lora> opened;
    for (const ModelRequest::Lora& lora : loras) opened.push_back(models_.open(lora));
    return models_.with(opened, *this).model;
  }

  Exact run(const LoraList& loras) {
    if (!engine_) engine_.emplace(placement_, mesh_, Engine::Options());
    Exact values;
    engine_->run(with(loras), plan_, *this,
                 {.on_values = [&](std::span<const float> more) { values.assign(more.begin(), more.end()); }});
    return values;
  }

  std::shared_ptr<const Model> fresh_model(const LoraList& loras) const {
    ModelRequest request = request_;
    request.loras = loras;
    return open_model(*open_model_files(request));
  }

  /// Each set must also change the result.
  void expect_fresh_results(const std::vector<LoraList>& sets) {
    Exact last;
    for (size_t i = 0; i < sets.size(); ++i) {
      const Exact swapped = run(sets[i]);
      EXPECT_TRUE(swapped == run_job(fresh_model(sets[i]), placement_, plan_).values) << "set " << i;
      EXPECT_TRUE(swapped != std::exchange(last, swapped)) << "set " << i;
    }
  }

  /// Returns a pipeline's latents, which needs no memory plan.
  Exact denoise(Pipeline& pipeline) const {
    const HostConditioning prompt = pipeline.encode_prompts(plan_.settings.prompt, {}, plan_.settings)[0];
    return values_in(pipeline.denoise(plan_.settings, {prompt, prompt}));
  }

  void expect_fresh_latents(const std::vector<LoraList>& sets, const MemoryPlan& memory) {
    Listener nobody;
    Pipeline pipeline(with({}), placement_, *this, memory, mesh_);
    for (size_t i = 0; i < sets.size(); ++i) {
      pipeline.change_loras(with(sets[i]));
      Pipeline fresh(fresh_model(sets[i]), placement_, nobody, memory, mesh_);
      EXPECT_TRUE(denoise(pipeline) == denoise(fresh)) << "set " << i;
    }
  }

  void progress(Stage stage, double done, int64_t total) override {
    if (stage == Stage::load && done == 0) ++loads;
    if (stage == Stage::encode && done == 0 && total > 1) ++encodings;  // A cached prompt reports only one layer.
  }

  int loads = 0;
  int encodings = 0;

 private:
  ModelRequest request_;
  Placement placement_;
  Mesh mesh_;
  AdaptedModels models_;
  JobPlan plan_;
  std::optional<Engine> engine_;
};

constexpr const char* one_pass = R"({"true_cfg_scale": 1})";

std::vector<LoraList> sets_of_every_kind(LoraWriter& writer) {
  const auto attention = writer.write("lora", "attn.*to_[qv]", 0.5);
  return {{},
          {attention},
          {writer.write("lora", ""), attention},
          {writer.write("dora", "to_k|ff"), writer.write("loha", "to_out")},
          {writer.write("diff", "")},
          {writer.write("replacement", "to_q")},
          {writer.write("lokr", "blocks")},
          {}};
}

class LoraSwaps : public DeviceTest {
 protected:
  void expect_every_kind(const ModelRequest& request, const std::string& changes, const MemoryPlan& memory) {
    LoraWriter writer("flux-odd");
    Swapping swapping(request, placement(), changes);
    swapping.expect_fresh_latents(sets_of_every_kind(writer), memory);
    EXPECT_EQ(swapping.loads, 1);
  }

  const ModelRequest flux_{model_folder("flux-odd")};
  const MemoryPlan roomy_{.bytes = {.spare = size_t{1} << 30}};
};

MARK(long_tier.on("npu"), long_tier.on("fp16"), slow_tier.on("npu fp32"), unsanitized.on("cpu bf16"));
TEST_P(LoraSwaps, EveryKindOfUpdateIsSwappedWithoutALoad) { expect_every_kind(flux_, one_pass, roomy_); }

MARK(long_tier, slow_tier.on("fp32"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, WithStreamedBlocksAndNoRoomForCopies) { expect_every_kind(flux_, one_pass, {.resident_share = 0.5}); }

MARK(long_tier, slow_tier.on("fp32"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, InAPackedFile) {
  const Scratch scratch;
  LoraWriter writer("flux-odd");
  ModelRequest request = flux_;
  request.components["transformer"] = write_safetensors(scratch / "fp8.safetensors", writer.weights(), Packing::fp8);
  const auto lora = writer.write("lora", "");
  for (const double unpacked_share : {0.0, 0.5, 1.0}) {
    MemoryPlan memory = roomy_;
    memory.unpacked_share = unpacked_share;
    Swapping swapping(request, placement(), one_pass);
    swapping.expect_fresh_latents({{}, {lora}, {writer.write("dora", "attn")}, {}}, memory);
    EXPECT_EQ(swapping.loads, 1);
    // A plain matrix in place of a packed one is of another size, which a card cannot take in place.
    swapping.expect_fresh_latents({{lora}, {writer.write("replacement", "to_q")}, {lora}}, memory);
  }
}

void expect_requantized(Placement placement, const std::string& type) {
  const ModelRequest request{demo_folder()};
  const Scratch scratch;
  Swapping swapping(request, placement, fmt::format(R"({{"quantize": "{}", "guidance_scale": 1}})", type));
  const auto files = open_model_files(request);
  Arrays lora;
  for (const auto& [name, weight] : files->component("transformer").weights) {
    if (!name.starts_with("blocks.1.") || !name.ends_with(".weight") || weight.base.shape.rank() != 2) continue;
    const std::string layer = name.substr(0, name.rfind('.'));
    for (const auto& [leaf, shape] : {std::pair{".lora_up.weight", weight.base.shape.with(1, 1)},
                                      {".lora_down.weight", weight.base.shape.with(0, 1)},
                                      {".diff_b", {weight.base.shape[0]}}}) {
      lora[layer + leaf] = {shape, std::vector<float>(shape.count(), 0.125)};
    }
  }
  const fs::path file = write_safetensors(scratch / "lora", lora);
  swapping.expect_fresh_latents({{}, {{file}}, {{file, -0.5}}, {}}, {.bytes = {.spare = size_t{1} << 30}});
  EXPECT_EQ(swapping.loads, 1);
}

MARK(needs_int8, long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, Int8WeightsAreQuantisedAgain) { expect_requantized(placement(), "int8"); }

MARK(needs_fp8, long_tier, unsanitized);
TEST_P(LoraSwaps, Fp8WeightsAreQuantisedAgain) { expect_requantized(placement(), "fp8"); }

MARK(long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, OnlyAnEncodersLoraMakesItEncodeAgain) {
  LoraWriter transformer("flux-odd");
  LoraWriter encoder("flux-odd", "text_encoder");
  const auto style = transformer.write("lora", "attn");
  const auto words = encoder.write("lora", "self_attn");
  Swapping swapping(flux_, placement(), one_pass);
  swapping.expect_fresh_results({{}, {style}});
  EXPECT_EQ(swapping.encodings, 1);
  swapping.expect_fresh_results({{style, words}, {{words.file, 0.5}}, {}});
  EXPECT_EQ(swapping.loads, 1);
}

MARK(long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, EachOfTwoTransformersGetsItsOwn) {
  LoraWriter writer("wan-a14b-odd");
  const fs::path file = writer.write("lora", "attn1").file;
  LoraWriter second("wan-a14b-odd", "transformer_2");
  Swapping swapping({model_folder("wan-a14b-odd")}, placement());
  swapping.expect_fresh_results({{}, {{file}}, {second.write("lora", "attn1")}, {}});
}

MARK(long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, AThousandLeaveNoDriftAndTakeNoMoreMemory) {
  LoraWriter writer("flux-odd");
  Swapping swapping(flux_, placement(), one_pass);
  const LoraList loras{writer.write("lora", "blocks.0.attn"), writer.write("lora", "blocks.0.(attn.to_q|ff)")};
  Listener nobody;
  Pipeline pipeline(swapping.with({}), placement(), swapping, roomy_);
  const Exact before = swapping.denoise(pipeline);
  size_t held = 0;
  for (int i = 1; i <= 1000; ++i) {
    pipeline.change_loras(swapping.with({{loras[i % 2].file, static_cast<float>(1 + (i % 7)) / 3}}));
    pipeline.transformer(0);
    if (i == 10) held = device().pool().statistics().in_use;
  }
  EXPECT_EQ(device().pool().statistics().in_use, held);
  Pipeline fresh(swapping.fresh_model({{loras[0].file, 7.0F / 3}}), placement(), nobody);
  EXPECT_TRUE(swapping.denoise(pipeline) == swapping.denoise(fresh));
  pipeline.change_loras(swapping.with({}));
  EXPECT_TRUE(swapping.denoise(pipeline) == before);
  EXPECT_EQ(swapping.loads, 1);
}

UPSLOPE_ON_EVERY_DEVICE(LoraSwaps, false);

// A family that derives a value from a weight as it loads must be loaded again when that weight changes.
MARK(slow_tier, unsanitized);
TEST(LoraSwapsOfFamilies, EveryWeightMayChangeAndOnlyDerivedOnesNeedALoad) {
  for (const auto& [name, derived] : std::map<std::string, std::string>{{"wan-flf2v-odd", "^$"},
                                                                        {"wan-vace-odd", "^$"},
                                                                        {"flux-odd", "^$"},
                                                                        {"klein-odd", "guidance_embedder"},
                                                                        {"sd35-odd", "pos_embed.pos_embed"},
                                                                        {"z-image-odd", "_norm[12]"},
                                                                        {"qwen-image-odd", "^$"},
                                                                        {"qwen-image21-odd", "text_norm"},
                                                                        {"krea2-odd", "norm"}}) {
    SCOPED_TRACE(name);
    LoraWriter writer(name);
    ModelRequest request{model_folder(name)};
    if (name == "wan-vace-odd") request.components["transformer_2"] = "";
    Swapping swapping(request, {&open_device("cpu"), DType::f32},
                      name.starts_with("wan") ? R"({"num_frames": 5})" : "{}");
    swapping.expect_fresh_results({{}, {writer.write("diff", fmt::format("^(?!.*({}))", derived))}, {}});
    EXPECT_EQ(swapping.loads, 1);
    for (const auto& entry : writer.weights()) {
      if (!std::regex_search(entry.first, std::regex(derived))) continue;
      const LoraList loras{writer.write("diff", "^" + entry.first + "$")};
      swapping.run({});
      swapping.expect_fresh_results({loras});
    }
  }
}

MARK(long_tier, distributed, unsanitized);
TEST(LoraSwapsOnRanks, ShardsAndStagesAreSwappedAlike) {
  on_ranks({.ranks = 2}, [](Communicator& world, Device& device) {
    for (const ParallelConfig& parallel : {ParallelConfig{.tensor = 2}, ParallelConfig{.pipeline = 2}}) {
      LoraWriter writer("flux-odd");
      Swapping swapping({model_folder("flux-odd")}, {&device, DType::f32}, one_pass, Mesh(parallel, world));
      swapping.expect_fresh_latents(sets_of_every_kind(writer), {});
      EXPECT_EQ(swapping.loads, 1);
    }
  });
}

MARK(emulated, unsanitized);
TEST(LoraSwapsOnACard, UploadOnlyWhatTheDeviceLacks) {
  if (const std::string why = why_no_device("npu"); !why.empty()) GTEST_SKIP() << why;
  const Placement placement{&open_device("npu"), DType::f32};
  if (emulator_count("uploaded_bytes") < 0) GTEST_SKIP() << "this needs the emulator";
  LoraWriter writer("flux-odd");
  const std::string name = "transformer_blocks.0.ff.net.2.weight";
  const Shape shape = writer.weights().at(name).shape;
  const int64_t factors = (shape[0] + shape[1]) * 2 * 4;
  const int64_t matrix = 2 * shape.count();  // The model is stored in 16 bits, and the LoRA in 32.
  const int64_t bias = 2 * shape[0];         // A layer is built again whole.
  const auto first = writer.write("lora", "^" + name);
  const auto second = writer.write("lora", "^" + name);
  Swapping swapping({model_folder("flux-odd")}, placement);
  LoadedTransformer transformer(swapping.with({}), 0, placement, {});
  const auto uploads_for = [&](const LoraList& loras) {
    const int64_t before = emulator_count("uploaded_bytes");
    EXPECT_EQ(transformer.swap_to(swapping.with(loras)), nn::Swap::in_place);
    return emulator_count("uploaded_bytes") - before;
  };
  transformer.limit_copies(size_t{1} << 30);
  EXPECT_EQ(uploads_for({first}), factors + bias);
  EXPECT_EQ(uploads_for({second}), factors + bias);
  EXPECT_EQ(uploads_for({{first.file, 0.5}, second}), bias);
  EXPECT_EQ(uploads_for({}), bias);
  const size_t with_copies = placement.device->pool().statistics().in_use;
  transformer.limit_copies(0);
  EXPECT_LE(placement.device->pool().statistics().in_use + (2 * (matrix + factors)), with_copies);
  EXPECT_EQ(uploads_for({first}), factors + bias);
  EXPECT_EQ(uploads_for({second}), matrix + factors + bias);
}

}  // namespace
}  // namespace upslope::test

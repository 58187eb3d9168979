// A model whose LoRAs were swapped gives the bits of one that was loaded with them.

#include <regex>

#include "platforms/emulated_ascend.h"
#include "support/emulator_counts.h"
#include "support/jobs.h"
#include "support/layouts.h"
#include "support/ranks.h"
#include "upslope/core/interrupt.h"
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
  Swapping(ModelRequest request, Placement placement, const std::string& changes = "{}", Mesh mesh = Mesh())
      : request_(std::move(request)),
        placement_(placement),
        mesh_(std::move(mesh)),
        models_(request_, Arguments({}), *this),
        plan_(small_plan(*with({}), changes)) {
    plan_.settings.width = 32;
    plan_.settings.num_inference_steps = 2;
    for (const InputSpec& input : with({})->own_inputs()) {
      if (!input.is_required) plan_.inputs.erase(input.name);
    }
  }

  Settings& settings() { return plan_.settings; }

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
    if (stage == Stage::encode && done == static_cast<double>(total) && after_encoding) after_encoding();
  }

  int loads = 0;
  int encodings = 0;
  std::function<void()> after_encoding;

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

void expect_requantized(Placement placement, const std::string& type, Packing packing = Packing::none) {
  ModelRequest request{demo_folder()};
  const Scratch scratch;
  if (packing != Packing::none) {
    const Arrays arrays = arrays_of("wan-shapes", "transformer");
    request.components["transformer"] = write_safetensors(scratch / "packed.safetensors", arrays, packing);
  }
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
  // Codes that are a view of their file cannot be overwritten, but loading them again copies nothing.
  EXPECT_LE(swapping.loads, packing != Packing::none && placement.device->traits().maps_weights ? 2 : 1);
}

MARK(needs_int8, long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, Int8WeightsAreQuantisedAgain) { expect_requantized(placement(), "int8"); }

MARK(needs_int8, long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, AnInt8ConvrotFileGetsItsOwnCodesBack) {
  expect_requantized(placement(), "int8", Packing::int8_convrot);
}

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

MARK(needs_int8, long_tier, slow_tier.on("npu"), slow_tier.on("fp16"), unsanitized);
TEST_P(LoraSwaps, ATransformerInAnotherFormLeavesBeforeTheEncodersRun) {
  Swapping swapping(flux_, placement(), one_pass);
  Pipeline pipeline(swapping.with({}), placement(), swapping, roomy_);
  const size_t empty = device().pool().statistics().in_use;
  pipeline.transformer(0);
  swapping.settings().shortcuts.quantize = DType::i8;
  pipeline.encode_prompts(swapping.settings().prompt, {}, swapping.settings());
  EXPECT_EQ(device().pool().statistics().in_use, empty);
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

TEST(LoraSwapsOfAPeftFolder, FollowItsConfig) {
  LoraWriter writer("flux-odd");
  const std::filesystem::path written = writer.write("lora", "to_q").file;
  const ModelRequest::Lora lora{written.parent_path() / "adapter_model.safetensors", 1};
  std::filesystem::rename(written, lora.file);
  Swapping swapping({model_folder("flux-odd")}, {&open_device("cpu"), DType::f32}, one_pass);
  Exact last = swapping.run({lora});
  for (const char* config : {R"({"r": 2, "lora_alpha": 6})", R"({"r": 2, "lora_alpha": 0.5})"}) {
    write_file(written.parent_path() / "adapter_config.json", config);
    swapping.expect_fresh_results({{lora}});
    const Exact result = swapping.run({lora});
    EXPECT_NE(result, std::exchange(last, result));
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

/// Swaps beside what else an engine keeps on a card: graphs and the encoders' layers.
class WarmLoraSwaps : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped() && emulator_count("captures") < 0) GTEST_SKIP() << "this needs the emulator";
  }

  static int64_t counted(const char* what, Swapping& swapping, const LoraList& loras) {
    const int64_t before = emulator_count(what);
    swapping.run(loras);
    return emulator_count(what) - before;
  }
  MemoryPool::Statistics pool() { return device().pool().statistics(); }

  const ModelRequest flux_{model_folder("flux-odd")};
  LoraWriter transformer_{"flux-odd"};
};
MARK_SUITE(WarmLoraSwaps, long_tier, unsanitized, needs_memory_cache, emulated);
INSTANTIATE_TEST_SUITE_P(, WarmLoraSwaps, testing::Values(Target{"npu", DType::bf16, false}),
                         testing::PrintToStringParamName());

TEST_P(WarmLoraSwaps, AKeptGraphGivesFreshResultsWhateverChanges) {
  LoraWriter encoder("flux-odd", "text_encoder");
  const auto style = transformer_.write("lora", "");
  const auto words = encoder.write("lora", "self_attn");
  Swapping swapping(flux_, placement());
  Settings& settings = swapping.settings();
  settings.num_inference_steps = 5;
  swapping.expect_fresh_results({{}});
  EXPECT_EQ(counted("captures", swapping, {style}), 0);
  settings.prompt = {"a blue star"};
  swapping.expect_fresh_results({{{style.file, 0.5}, words}, {}});
  settings.guidance_scale = 5;
  swapping.expect_fresh_results({{style}});
  for (const std::vector<float>& ratios : {std::vector<float>{1, 1, 2, 2, 1}, {1, 2, 1, 2, 2}}) {
    settings.shortcuts = {.use_magcache = true, .mag_ratios = ratios};
    swapping.expect_fresh_results({{words}, {style}});
  }
  EXPECT_EQ(swapping.loads, 1);
}

TEST_P(WarmLoraSwaps, AnInterruptedSwapTakesTheGraphsWithIt) {
  const auto style = transformer_.write("lora", "attn");
  Swapping swapping(flux_, placement(), one_pass);
  swapping.settings().num_inference_steps = 5;
  swapping.run({});
  swapping.after_encoding = request_interrupt;
  EXPECT_THROW(swapping.run({style}), Interrupted);
  swapping.after_encoding = nullptr;
  swapping.settings().prompt = {"a blue star"};  // The transformer then loads while the encoders run.
  EXPECT_GT(counted("captures", swapping, {style}), 0);
  swapping.expect_fresh_results({{style}});
}

TEST_P(WarmLoraSwaps, AnEncodersLoraLeavesTheOtherEncoderResident) {
  LoraWriter clip("flux-odd", "text_encoder");
  Swapping swapping(flux_, placement(), one_pass);
  const auto plain = swapping.with({});
  const auto adapted = swapping.with({clip.write("lora", "self_attn")});
  ResidentLayers encoders;
  const ResidentLayers::Room room{.spare = size_t{1} << 30};
  const auto loads = [&](const Model& model, const std::string& component) {
    encoders.begin_job(model, device(), room);
    bool has_loaded = false;
    encoders.get(nn::Parameters(model.weights(component), placement()), typeid(int), [&] {
      has_loaded = true;
      return std::make_shared<int>();
    });
    return has_loaded;
  };
  EXPECT_TRUE(loads(*plain, "text_encoder"));
  EXPECT_TRUE(loads(*plain, "text_encoder_2"));
  EXPECT_TRUE(loads(*adapted, "text_encoder"));
  EXPECT_FALSE(loads(*adapted, "text_encoder_2"));
}

TEST_P(WarmLoraSwaps, AnEncodersLoraMayBeSavedAgainUnderItsPath) {
  LoraWriter encoder("flux-odd", "text_encoder");
  const auto words = encoder.write("lora", "self_attn");
  Swapping swapping(flux_, placement(), one_pass);
  swapping.run({words});
  fs::last_write_time(words.file, fs::last_write_time(words.file) - std::chrono::seconds(1));
  swapping.settings().prompt = {"a blue star"};
  swapping.expect_fresh_results({{words}});
  fs::rename(encoder.write("lora", "self_attn").file, words.file);
  swapping.expect_fresh_results({{words}});
}

TEST_P(WarmLoraSwaps, CopiesGiveWayToEncodersThatLoadLater) {
  Swapping swapping(flux_, placement(), one_pass);
  const auto model = swapping.with({});
  const Settings& settings = swapping.settings();
  // Returns what stays on the device beside the transformer, before the encoders run and after.
  const auto held_with = [&](size_t spare) {
    ResidentLayers encoders;
    encoders.begin_job(*model, device(), {.spare = size_t{1} << 30});
    Pipeline pipeline(model, placement(), swapping, {.bytes = {.spare = spare}});
    pipeline.keep_encoders_in(encoders);
    pipeline.transformer(0);
    const size_t loaded = pool().in_use;
    pipeline.change_loras(swapping.with({transformer_.write("lora", "")}));
    pipeline.transformer(0);
    const size_t copies = pool().in_use - loaded;
    pipeline.encode_prompts(settings.prompt, {}, settings);
    return std::array{copies, pool().in_use - loaded, encoders.bytes()};
  };
  const auto [no_copies, of_encoders, spare] = held_with(0);
  const auto [copies, held, same_spare] = held_with(spare);
  EXPECT_GT(copies, no_copies);
  EXPECT_EQ(held, of_encoders);
}

TEST_P(WarmLoraSwaps, EncodersDoNotLoadBesideWhatALargerJobLeftCached) {
  constexpr size_t room = size_t{64} << 20;
  Swapping swapping(flux_, placement(), one_pass);
  device().pool().trim();
  const size_t at_start = pool().reserved;
  device().pool().reserve(2 * room, device().copy_stream());
  ResidentLayers encoders;
  encoders.begin_job(*swapping.with({}), device(), {.weights = at_start, .spare = room});
  Pipeline pipeline(swapping.with({}), placement(), swapping);
  pipeline.keep_encoders_in(encoders);
  pipeline.encode_prompts(swapping.settings().prompt, {}, swapping.settings());
  EXPECT_GT(encoders.bytes(), 0);
  EXPECT_LE(pool().reserved, at_start + room);
}

}  // namespace
}  // namespace upslope::test

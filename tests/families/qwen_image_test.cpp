// The stored jobs cover these traps: the text's final norm and its dropped system turn, RoPE that is centred on grids
// with odd and even sides, the schedule's stretch to 0.02, the rescaled guidance, and the pictures' two sizes.

#include "support/stored_jobs.h"
#include "upslope/core/shape_device.h"
#include "upslope/ops/quantized.h"
#include "upslope/planning/presets.h"
#include "upslope/planning/workload.h"

namespace upslope::test {
namespace {

MARK(long_tier.on("npu"), long_tier.on("fp16"));
TEST_P(WholeJob, QwenImageEqualsDiffusers) { expect_stored_results("qwen-image-odd"); }
MARK(long_tier);
TEST_P(WholeJob, QwenImageFromAPictureEqualsDiffusers) { expect_stored_results("qwen-image-odd-editing"); }
MARK(long_tier, slow_tier.on("npu"), unsanitized);
TEST_P(WholeJob, QwenImageEditEqualsDiffusers) { expect_stored_results("qwen-edit-odd"); }
MARK(long_tier, slow_tier.on("npu"), unsanitized);
TEST_P(WholeJob, QwenImageEdit2511EqualsDiffusers) { expect_stored_results("qwen-edit-2511-odd"); }

MARK(long_tier);
TEST_P(WholeJob, QwenImageInpaintsInLittleMemory) {
  expect_the_same_in_little_memory("qwen-image-odd-editing", "inpainting");
}
MARK(slow_tier, unsanitized);
TEST_P(WholeJob, QwenImageEditsInLittleMemory) { expect_the_same_in_little_memory("qwen-edit-2511-odd", "two"); }
TEST_P(JobOnRanks, QwenImageInpaints) { expect_the_same_in_every_mode("qwen-image-odd-editing", {"inpainting"}); }
MARK(slow_tier);
TEST_P(JobOnRanks, QwenImageEdits) { expect_the_same_in_every_mode("qwen-edit-2511-odd", {"two"}); }

class QwenImage : public testing::Test, public Listener {
 protected:
  void warn(const Message& message) override { warnings_ += message.text(); }

  /// Reads a job, with `flags` as JSON.
  StoredJob job_of(const std::string& model, const std::string& flags) {
    Json all{{"model", model}, {"prompt", "a ball"}};
    all.update(Json::parse(flags));
    warnings_.clear();
    return StoredJob::of(all, *this);
  }

  static Exact latents_of(const StoredJob& job) {
    return run_job(job.model, {&open_device("cpu"), DType::f32}, job.plan).values;
  }

  std::string warnings_;
};

TEST_F(QwenImage, IsGuidedByAnyNegativePromptAndOnlyThen) {
  const auto scale_with = [&](const char* flags) {
    const StoredJob job = job_of("qwen-image-odd", flags);
    return job.model->guidance(job.plan.settings, 1000).scale;
  };
  EXPECT_EQ(scale_with("{}"), 1);
  EXPECT_EQ(scale_with(R"({"negative_prompt": ""})"), 4);
  EXPECT_EQ(scale_with(R"({"true_cfg_scale": 1, "guidance_scale": 1})"), 1);
  EXPECT_EQ(warnings_, "");
  EXPECT_EQ(scale_with(R"({"negative_prompt": "grass", "true_cfg_scale": 1})"), 1);
  EXPECT_TRUE(contains_all(warnings_, {"--negative_prompt has no effect"}));
  EXPECT_EQ(scale_with(R"({"guidance_scale": 4})"), 1);
  EXPECT_TRUE(contains_all(warnings_, {"--guidance_scale has no effect", "--true_cfg_scale"}));
  EXPECT_TRUE(throws<InputError>([&] { scale_with(R"({"true_cfg_scale": 4})"); }, {"needs a --negative_prompt"}));
  EXPECT_TRUE(throws<InputError>([&] { job_of("wan-odd", R"({"true_cfg_scale": 4})"); },
                                 {"is for FLUX.1", "Qwen-Image", "give --guidance_scale"}));
}

TEST_F(QwenImage, AFixedShiftOrTimestepsGiveLightningsSchedule) {
  const auto sigmas_with = [&](const char* flags) {
    const StoredJob job = job_of("qwen-image-odd", flags);
    const std::vector<float> sigmas = job.model->schedule(job.plan.settings).sigmas;
    return Exact(sigmas.begin(), sigmas.end());
  };
  const Exact lightning{1, 0.9, 0.75, 0.5, 0};
  EXPECT_LT(relative_error(sigmas_with(R"({"num_inference_steps": 4, "flow_shift": 3})"), lightning), 1e-6);
  EXPECT_LT(relative_error(sigmas_with(R"({"timesteps": [1000, 900, 750, 500]})"), lightning), 1e-6);
  EXPECT_NEAR(sigmas_with(R"({"num_inference_steps": 4})")[3], 0.02, 1e-6);
}

TEST_F(QwenImage, AnEditHasTheShapeOfItsLastPictureOrOfItsStart) {
  const auto size_with = [&](const char* more) {
    const std::string flags = fmt::format(R"({{"image": ["photo.png", "inputs/other.png"]{}}})", more);
    const Settings settings = job_of("qwen-edit-2511-odd", flags).plan.settings;
    return ImageSize{settings.height, settings.width};
  };
  EXPECT_EQ(size_with(""), (ImageSize{1184, 896}));
  EXPECT_EQ(size_with(R"(, "height": 64)"), (ImageSize{64, 896}));
  EXPECT_EQ(size_with(R"(, "strength": 0.5)"), (ImageSize{736, 1440}));
  EXPECT_TRUE(throws<InputError>([&] { job_of("qwen-edit-2511-odd", "{}"); }, {"--image is missing"}));
  EXPECT_TRUE(
      throws<InputError>([&] { job_of("qwen-edit-odd", R"({"image": ["photo.png", "photo.png"]})"); }, {"at most 1"}));
}

MARK(long_tier, unsanitized);
TEST_F(QwenImage, OnlyZeroCondTTellsEdit2511From2509) {
  const Scratch scratch;
  fs::copy(data("qwen-edit-2511-odd"), scratch / "2509", fs::copy_options::recursive);
  edit_file(scratch / "2509/transformer/config.json", R"("zero_cond_t": true)", R"("zero_cond_t": false)");
  StoredJob job = StoredJob::named("qwen-edit-2511-odd", "two");
  job.model = open_model(*open_model_files({.folder = scratch / "2509"}));
  EXPECT_GT(relative_error(latents_of(job), Stored("qwen-edit-2511-odd").values("two.latents")), 0.01);
}

MARK(long_tier, unsanitized);
TEST_F(QwenImage, AnEditWithAStrengthStartsFromItsFirstPicture) {
  // With a black mask, the latents are the start's, whatever else the model sees.
  const auto kept_with = [&](const char* pictures) {
    const std::string flags = fmt::format(
        R"({{"image": {}, "mask": "inputs/mask.png", "height": 96, "width": 160, "num_inference_steps": 2}})",
        pictures);
    StoredJob job = job_of("qwen-edit-2511-odd", flags);
    std::ranges::fill(job.plan.inputs.at("mask")[0].pixels, 0);
    return latents_of(job);
  };
  EXPECT_EQ(kept_with(R"(["photo.png", "inputs/other.png"])"), kept_with(R"("photo.png")"));
  EXPECT_NE(kept_with(R"("inputs/mask.png")"), kept_with(R"("photo.png")"));
}

MARK(long_tier, unsanitized);
TEST_F(QwenImage, TheRealSizeFitsIn16GiB) {
  const auto model = open_random_model("qwen-image", {.is_blank = true});
  Settings settings = model->defaults({}, Arguments(Arguments::Values{{"negative_prompt", {""}}}));
  settings.prompt = {"a ball"};
  settings = model->fit(settings, *this);
  ASSERT_TRUE(model->is_guided(settings));
  ShapeDevice card(/*maps_weights=*/false);
  const Inputs none;
  constexpr size_t budget = size_t{16} << 30;
  const MemoryPlan plan = plan_memory(model, {&card, DType::bf16}, {&settings, &none, 2, true, budget},
                                      {.free = 5 * budget, .overhead = budget / 16});
  EXPECT_GT(plan.resident_share, 0.25);
  EXPECT_LT(plan.bytes.weights + plan.bytes.steps, budget);
}

MARK(long_tier, needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST_F(QwenImage, TakesThePublishedConfigs) {
  const fs::path all = outside_folder("UPSLOPE_TEST_REAL_CONFIGS");
  for (const char* name : {"Qwen-Image", "Qwen-Image-Edit-2509", "Qwen-Image-Edit-2511"}) {
    const fs::path edit = all / "Qwen-Image-Edit-2511";
    const Json configs{{"index", Config(edit / "model_index.json").json()},
                       {"scheduler", Config(all / "Qwen-Image/scheduler/scheduler_config.json").json()},
                       {"text_encoder", Config(edit / "text_encoder/config.json").json()},
                       {"transformer", Config(all / name / "transformer/config.json").json()},
                       {"vae", Config(edit / "vae/config.json").json()}};
    const auto model = open_model(*random_model(name, configs.dump(), {.is_blank = true}));
    const Settings settings = model->defaults();
    const Workload work = Workload::of(model, settings, model->blank_inputs(settings), DType::bf16);
    EXPECT_NEAR(work.weight_bytes / 2, 20.4e9, 0.1e9) << name;
    EXPECT_EQ(work.sequence.of("references").count, 4096) << name;
  }
}

/// A small random model whose transformer has some weights multiplied. The factors' keys are parts of their names.
class ScaledModel final : public ModelFiles {
 public:
  using Factors = std::map<std::string, float>;

  explicit ScaledModel(Factors factors) : factors_(std::move(factors)) {}

  std::string name() const override { return files_->name(); }
  Config index() const override { return files_->index(); }
  bool has(const std::string& component) const override { return files_->has(component); }
  Config config(const std::string& component) const override { return files_->config(component); }
  Tokenizer tokenizer(const std::string& component) const override { return files_->tokenizer(component); }
  std::shared_ptr<WeightSource> weights(const std::string& component) const override {
    return std::make_shared<Weights>(files_->weights(component), component == "transformer" ? factors_ : Factors());
  }

 private:
  struct Weights final : WeightSource {
    Weights(std::shared_ptr<WeightSource> unscaled, Factors by) : source(std::move(unscaled)), factors(std::move(by)) {}

    bool has(const std::string& name) const override { return source->has(name); }
    void require_all_taken(std::span<const std::string_view> unneeded) const override {
      source->require_all_taken(unneeded);
    }
    void require_finite() const override { source->require_finite(); }
    Weight take(const std::string& name, const Shape& shape) override {
      for (const auto& [part, factor] : factors) {
        if (name.find(part) == std::string::npos) continue;
        std::vector<float> values;
        for (const double value : values_in(source->take(name, shape)))
          values.push_back(factor * static_cast<float>(value));
        return {shape, values};
      }
      return source->take(name, shape);
    }

    std::shared_ptr<WeightSource> source;
    Factors factors;
  };

  Factors factors_;
  std::shared_ptr<const ModelFiles> files_ = random_model("scaled", R"({
    "index": {"_class_name": "QwenImagePipeline"},
    "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler"},
    "text_encoder": {"model_type": "qwen2_5_vl", "vocab_size": 128, "hidden_size": 128, "intermediate_size": 8,
                     "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1},
    "transformer": {"num_attention_heads": 2, "num_layers": 3, "joint_attention_dim": 128},
    "vae": {"base_dim": 2, "num_res_blocks": 1}})",
                                                          {});
};

Exact scaled_latents(const ScaledModel::Factors& factors, Placement placement, std::optional<DType> quantize) {
  const auto model = open_model(ScaledModel(factors));
  Job::Plan plan = small_plan(*model, R"({"true_cfg_scale": 1, "num_inference_steps": 1})");
  plan.settings.shortcuts = {.quantize = quantize, .attention_bits = quantize ? 8 : 16};
  return run_job(model, placement, plan).values;
}

// The real model's activations reach many millions.
MARK(long_tier);
TEST_P(WholeJob, QwenImageKeepsHugeActivationsOrFails) {
  std::vector<std::optional<DType>> types(1);
  for (const DType type : {DType::i8, DType::fp8}) {
    if (can_quantize(placement(), type)) types.emplace_back(type);
  }
  if (dtype() == DType::f16) {
    // The weights fit, and only the last sum of one stream's first block does not. A clamp would hide that.
    for (const std::string mlp : {".0.img_mlp", ".0.txt_mlp"}) {
      for (const auto type : types) {
        const auto run = [&] {
          scaled_latents({{mlp + ".net.0", 0x1p8F}, {mlp + ".net.2", 0x1p19F}}, placement(), type);
        };
        EXPECT_TRUE(throws<Error>(run, {"non-finite", "--dtype bf16"})) << mlp << (type ? " in 8 bits" : "");
      }
    }
    return;
  }
  // This scales the residual stream and attention's values by 16 million, which each layer norm undoes.
  ScaledModel::Factors huge;
  for (const char* part : {"img_in", "txt_in", "to_v", "add_v_proj", "to_out.0.bias", "to_add_out.bias", "mlp.net.2"})
    huge[part] = 0x1p24F;
  const Exact exact = scaled_latents({}, {&open_device("cpu"), DType::f32}, {});
  for (const auto type : types) {
    const double usual_error = relative_error(scaled_latents({}, placement(), type), exact);
    EXPECT_LT(usual_error, 0.02);
    EXPECT_LT(relative_error(scaled_latents(huge, placement(), type), exact), (1.5 * usual_error) + 1e-5);
  }
}

TEST_F(QwenImage, NeverAttendsInFp16) {
  ShapeDevice card(/*maps_weights=*/false);  // This device offers every kernel.
  const auto attention_of = [&](const char* name) {
    const auto model = open_random_model(name, {.is_blank = true});
    return shortcuts_of(Preset::fast, *model, model->defaults(), {&card, DType::bf16}, {}).attention_dtype;
  };
  EXPECT_EQ(attention_of("flux-dev"), "fp16");
  EXPECT_EQ(attention_of("qwen-image"), "auto");
}

}  // namespace
}  // namespace upslope::test

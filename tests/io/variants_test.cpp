// Which family and which of its published models a transformer's file holds.

#include "support/layouts.h"
#include "support/marks.h"
#include "upslope/core/error.h"
#include "upslope/io/layouts/layout.h"
#include "upslope/io/layouts/single_file.h"

namespace upslope::test {
namespace {

class Variants : public testing::Test {
 protected:
  static Arrays tensors_of(const std::string& layout) {
    return in_layout(layout, arrays_of(models().at(layout), "transformer"));
  }

  /// A tiny model for each layout.
  static std::map<std::string, std::string> models() {
    return {{"wan_transformer", "wan-odd"},       {"flux", "flux-odd"},   {"sd3", "sd3-odd"},
            {"z_image", "z-image-odd"},           {"flux2", "klein-odd"}, {"qwen_image", "qwen-image-odd"},
            {"qwen_image21", "qwen-image21-odd"}, {"krea2", "krea2-odd"}};
  }

  fs::path file(const std::string& name, const Arrays& arrays) const {
    return write_safetensors(scratch_ / (name + ".safetensors"), arrays);
  }

  static std::shared_ptr<const ModelFiles> over(const std::string& model, const fs::path& transformer) {
    return open_model_files({model_folder(model), {{"transformer", transformer}}});
  }

  static std::shared_ptr<const ModelFiles> alone(const fs::path& transformer, const std::string& published) {
    return open_model_files({.folder = transformer, .published = model_folder(published)});
  }

  Scratch scratch_;
};

TEST_F(Variants, NoFamilyTakesAnothersTransformer) {
  const KnownFamilies families = known_families();
  for (const auto& [layout, model] : models()) {
    const size_t own = find_family(families, Config(model_folder(model) / "model_index.json"));
    for (const auto& names : {names_in(tensors_of(layout)), names_in(arrays_of(model, "transformer"))}) {
      for (size_t i = 0; i < families.size(); ++i) {
        if (families[i].tables.variant == nullptr) continue;
        const Architecture& transformer = *families[i].tables.components.at(0).architecture;
        EXPECT_EQ(find_layout(names, transformer) != nullptr || !wrapper_prefix(names, transformer).empty(), i == own)
            << model << " as " << families[i].name;
      }
    }
  }
}

TEST_F(Variants, ANameTellsWhatTheTensorsDoNot) {
  for (const auto& [layout, name, repository] : std::vector<std::array<std::string, 3>>{
           {"z_image", "z_image_turbo_bf16", "Tongyi-MAI/Z-Image-Turbo"},
           {"z_image", "z_image_bf16", "Tongyi-MAI/Z-Image"},
           {"z_image", "z_image_de_turbo_v1", "Tongyi-MAI/Z-Image"},
           {"z_image", "mine", "Tongyi-MAI/Z-Image-Turbo"},
           {"flux2", "flux-2-klein-4b-fp8", "black-forest-labs/FLUX.2-klein-4B"},
           {"flux2", "flux-2-klein-base-4b", "black-forest-labs/FLUX.2-klein-base-4B"},
           {"qwen_image", "qwen_image_2512_fp8_e4m3fn", "Qwen/Qwen-Image"},
           {"qwen_image", "Qwen_Image_Edit-Q4_K_M", "Qwen/Qwen-Image-Edit"},
           {"qwen_image", "qwen_image_edit_2509_fp8_e4m3fn", "Qwen/Qwen-Image-Edit-2509"},
           {"qwen_image", "qwen-image-edit-2511-Q8_0", "Qwen/Qwen-Image-Edit-2511"},
           {"qwen_image21", "qwen_image_2.1_int8_convrot", "Qwen/Qwen-Image-2.1"},
           {"qwen_image21", "qwen_image_2.1_turbo_int8_convrot", "Qwen/Qwen-Image-2.1-Turbo"},
           {"krea2", "krea2_turbo_fp8_scaled", "krea/Krea-2-Turbo"},
           {"krea2", "raw", "krea/Krea-2-Raw"}}) {
    const fs::path path = file(name, prefixed("model.diffusion_model.", tensors_of(layout)));
    const SingleFile single({path}, known_families());
    EXPECT_EQ(single.variant.repository, repository) << name;
    EXPECT_EQ(single.missing, (std::set<std::string>{"text_encoder", "tokenizer", "vae"}));
    const auto files = alone(path, models().at(layout));
    EXPECT_TRUE(single.variant.guess && single.variant.guess->suits(*files)) << name;
    EXPECT_TRUE(contains_all(files->warnings().at(0), {"is taken for " + single.variant.name, "--transformer"}));
  }
}

TEST_F(Variants, ATitleServesWhereTheNameSaysNothing) {
  const std::string bytes = read_file(file("any", tensors_of("krea2")));
  const std::string title = R"("__metadata__":{"modelspec.title":"Krea 2 Turbo"},)";
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof(length));
  length += title.size();
  const std::string titled = std::string(reinterpret_cast<const char*>(&length), 8) + "{" + title + bytes.substr(9);
  for (const auto& [name, variant] : {std::pair{"mine", "Krea-2-Turbo"}, {"raw", "Krea-2-Raw"}}) {
    write_file(scratch_ / name, titled);
    EXPECT_EQ(SingleFile({scratch_ / name}, known_families()).variant.name, variant);
  }
}

TEST_F(Variants, AFolderDecidesAndANameThatDisagreesIsWarnedOf) {
  EXPECT_EQ(over("krea2-odd", file("mine", tensors_of("krea2")))->warnings().size(), 0);
  EXPECT_EQ(over("krea2-odd", file("raw", tensors_of("krea2")))->warnings().size(), 0);
  const auto files = over("krea2-odd", file("turbo", tensors_of("krea2")));
  EXPECT_FALSE(files->index().flag("is_distilled", true));
  EXPECT_EQ(files->config("scheduler").json(),
            Config(model_folder("krea2-odd") / "scheduler/scheduler_config.json").json());
  EXPECT_TRUE(contains_all(files->warnings().at(0), {"--model krea/Krea-2-Turbo"}));
}

TEST_F(Variants, Edit2511IsKnownByItsMarkerOrItsFolder) {
  const auto has_time_zero = [](const auto& files) { return files->config("transformer").flag("zero_cond_t", false); };
  Arrays tensors = tensors_of("qwen_image");
  EXPECT_FALSE(has_time_zero(over("qwen-edit-odd", file("mine", tensors))));
  EXPECT_TRUE(has_time_zero(over("qwen-edit-2511-odd", file("mine", tensors))));
  EXPECT_EQ(over("qwen-edit-2511-odd", file("edit_2509", tensors))->warnings().size(), 1);
  tensors["__index_timestep_zero__"] = {{0}, {}};
  for (const char* prefix : {"", "model.diffusion_model."}) {
    const fs::path path = file("mine", prefixed(prefix, tensors));
    EXPECT_TRUE(has_time_zero(over("qwen-edit-odd", path)));
    const auto files = alone(path, "qwen-image-odd");
    EXPECT_TRUE(has_time_zero(files));
    EXPECT_EQ(files->index().text("_class_name", ""), "QwenImageEditPlusPipeline");
    EXPECT_EQ(files->warnings().size(), 0);
  }
}

TEST_F(Variants, KleinsSizeIsItsTextsAndDevIsRefused) {
  Arrays tensors = in_layout("flux2", arrays_of("klein-distilled-odd", "transformer"));
  const auto variant = [&](const std::string& name, int64_t text_dim) {
    tensors["txt_in.weight"] = {{10, text_dim}, std::vector<float>(10 * text_dim)};
    return SingleFile({file(name, tensors)}, known_families()).variant.name;
  };
  EXPECT_EQ(variant("mine", 7680), "FLUX.2-klein-4B");
  EXPECT_EQ(variant("mine", 12288), "FLUX.2-klein-9B");
  EXPECT_TRUE(throws<InputError>([&] { variant("mine", 15360); }, {"FLUX.2-dev", "Mistral"}));
  EXPECT_TRUE(throws<InputError>([&] { variant("flux2_dev_fp8mixed", 30); }, {"FLUX.2-dev", "Mistral"}));
}

TEST_F(Variants, ShapesSurviveGgufAndAConfigThatLacksThem) {
  for (const auto& [layout, model] : models()) {
    if (layout == "wan_transformer" || layout == "sd3") continue;  // Their shapes do not show their heads.
    Arrays tensors = tensors_of(layout);
    for (auto& [name, array] : tensors) {
      if (array.shape.rank() == 2 && array.shape[0] == 1) array.shape = array.shape.without(0);
    }
    const fs::path folder = scratch_ / model;
    fs::create_directory(folder);
    fs::copy(model_folder(model) / "model_index.json", folder);
    const auto files = open_model_files({folder, {{"transformer", write_gguf(scratch_ / layout, tensors)}}});
    const Arrays exact = arrays_of(model, "transformer");
    EXPECT_TRUE(are_alike(taken_like(*files, "transformer", exact), exact)) << model;
    const Json own = read_json_object(model_folder(model) / "transformer/config.json");
    const Config inferred = files->config("transformer");
    for (const auto& [key, value] : inferred.json().items()) {
      if (key == "mlp_ratio") {
        EXPECT_EQ(std::floor(30 * value.get<double>()), std::floor(30 * own[key].get<double>()));
      } else {
        EXPECT_EQ(value, own.value(key, Json())) << model << ' ' << key;
      }
    }
  }
}

MARK(needs_folder("UPSLOPE_TEST_REAL_CONFIGS"));
TEST_F(Variants, HaveThePublishedPipelinesAndSchedulers) {
  // These are diffusers' defaults, which a variant leaves out.
  const Json usual{{"shift", 1.0},
                   {"use_dynamic_shifting", false},
                   {"base_shift", 0.5},
                   {"max_shift", 1.15},
                   {"base_image_seq_len", 256},
                   {"max_image_seq_len", 4096},
                   {"shift_terminal", nullptr}};
  const KnownFamilies families = known_families();
  for (const std::string name : {"Z-Image-Turbo", "FLUX.2-klein-4B", "FLUX.2-klein-9B", "Qwen-Image-Edit-2509",
                                 "Qwen-Image-Edit-2511", "Qwen-Image-2.1", "Krea-2-Raw"}) {
    const fs::path root = outside_folder("UPSLOPE_TEST_REAL_CONFIGS");
    const Config index(root / name / "model_index.json");
    Json transformer =
        read_json_object(root / (name == "Qwen-Image-2.1" ? "derived" : "") / name / "transformer/config.json");
    transformer["_name_or_path"] = name;
    const Variant variant = families[find_family(families, index)].tables.variant({transformer, name}, false);
    EXPECT_EQ(variant.name, name);
    for (const char* key : {"_class_name", "is_distilled", "transformer", "vae", "text_encoder"}) {
      EXPECT_EQ(variant.index.value(key, Json()), index.json().value(key, Json())) << name;
    }
    const Json scheduler = read_json_object(root / (name.starts_with("Qwen-Image-Edit") ? "Qwen-Image" : name) /
                                            "scheduler/scheduler_config.json");
    for (const auto& [key, value] : usual.items()) {
      EXPECT_EQ(variant.scheduler.value(key, value), scheduler.value(key, value)) << name << ' ' << key;
    }
  }
}

}  // namespace
}  // namespace upslope::test

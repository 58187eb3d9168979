#include "upslope/io/model_files.h"

#include "upslope/core/error.h"
#include "upslope/io/checkpoint.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"

namespace upslope {
namespace {

namespace fs = std::filesystem;

class DiffusersFolder final : public ModelFiles {
 public:
  explicit DiffusersFolder(ModelRequest request)
      : request_(std::move(request)), index_(request_.folder / "model_index.json") {}

  std::string name() const override { return fs::canonical(request_.folder).filename(); }
  Config index() const override { return index_; }

  bool has(const std::string& part) const override {
    if (const auto named = request_.parts.find(part); named != request_.parts.end()) return !named->second.empty();
    return index_.has(part) && index_.json()[part] != Json::array({nullptr, nullptr});
  }

  Config config(const std::string& part) const override {
    if (part == "scheduler") return Config(request_.folder / part / "scheduler_config.json");
    return Config(request_.folder / part / (part == "image_processor" ? "preprocessor_config.json" : "config.json"));
  }

  std::shared_ptr<WeightSource> weights(const std::string& part) const override {
    const bool is_encoder = part.find("encoder") != std::string::npos;
    return std::make_shared<Checkpoint>(request_.folder / part, is_encoder ? "model" : "diffusion_pytorch_model");
  }

  Tokenizer tokenizer(const std::string& part) const override { return Tokenizer(request_.folder / part); }

 private:
  ModelRequest request_;
  Config index_;
};

}  // namespace

std::shared_ptr<const ModelFiles> open_model_files(const ModelRequest& request) {
  std::error_code unreadable;
  require_input(fs::is_directory(request.folder, unreadable), "--model {} is not a folder. Name a model's top folder",
                request.folder.string());
  require_input(is_named(request.folder / "model_index.json"),
                "--model {} has no model_index.json, so it is not in diffusers' layout. Download the model's "
                "\"-Diffusers\" edition, and name its top folder",
                request.folder.string());
  return std::make_shared<DiffusersFolder>(request);
}

}  // namespace upslope

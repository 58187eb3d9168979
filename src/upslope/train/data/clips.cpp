#include "upslope/train/data/clips.h"

#include <fcntl.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "upslope/core/interrupt.h"
#include "upslope/io/digest.h"
#include "upslope/sampling/noise.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/data/repeats.h"
#include "upslope/train/data/schema.h"
#include "upslope/train/draws.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;

constexpr int64_t most_clips = 10'000'000;
constexpr size_t most_held_files = 256;  // A process may often open only 1,024 files.

struct CellBytes final : HostMemory {
  std::string bytes;
};

/// Returns a shape with no axes if the cell holds no valid one.
Shape shape_in(const Cell& cell) {
  const auto* sizes = std::get_if<std::vector<int64_t>>(&cell);
  Shape shape;
  if (sizes == nullptr || sizes->size() > 4) return {};
  for (const int64_t size : *sizes) {
    if (size < 1 || size > 1 << 15) return {};
    shape.push_back(size);
  }
  return shape;
}

class ParquetClips final : public Clips {
 public:
  explicit ParquetClips(const Model& model)
      : model_(&model),
        conditioning_(conditioning_shapes(model, true)),
        needs_pairs_(needs_pairs(model)),
        of_every_clip_(conditioning_shapes(model, false)),
        names_(tensor_names(model, true)) {
    for (const std::string& name : names_)
      value_columns_.insert(value_columns_.end(), {name + "_bytes", name + "_dtype"});
    all_columns_ = value_columns_;
    for (const std::string& name : names_) all_columns_.push_back(name + "_shape");
    all_columns_.insert(all_columns_.end(), {"file_name", "caption"});
  }

  /// Reads and checks every row of a file. Returns false if it has no latents, as with FastVideo's validation prompts.
  bool add(const fs::path& path) {
    const bool is_held = files_.size() < most_held_files;
    files_.push_back({path, Descriptor(is_held ? open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1)});
    TableReader& table = table_of(files_.size() - 1);
    require_room_for(table.rows());
    const std::string control = table.metadata(control_input_key);
    require_input(control.empty() || control == control_input_of(*model_),
                  "{} holds pairs, whose {:.20} {} does not take. Give the --model that they were preprocessed with",
                  path.string(), control, model_->name());
    const Repeats repeats = repeats_from_text(table.metadata(repeats_key), path);
    if (!repeats.empty()) digest_ = digest_of_text(digest_ + repeats_as_text(repeats));
    for (int64_t i = 0; i < table.rows(); ++i) {
      throw_if_interrupted();
      std::vector<Cell> cells = table.row(i, all_columns_);
      Row row{files_.size() - 1, i, take_text(cells[cells.size() - 2]), {}, digest_of_values(cells)};
      for (const Cell& cell : std::span(cells).subspan(value_columns_.size(), names_.size()))
        row.shapes.push_back(shape_in(cell));
      Shape& latents = row.shapes[0];
      if (i == 0 && latents.rank() == 0) return false;
      if (latents.rank() == 3) latents.insert(1, 1);
      const bool is_pair = has_control(row);
      require_fits(row, is_pair);
      clip_of(row, cells);  // This refuses a bad row before the first step.
      if (cells.back() == Cell("")) uncaptioned_.push_back(row.name);
      digest_ = digest_of_text(fmt::format("{} {} {}", digest_, fmt::join(row.shapes, " "), row.digest));
      digest_of_names_ =
          digest_of(fmt::format("{} {} {} {}", digest_of_names_, row.name, latents, take_text(cells.back())));
      rows_.push_back(row);
      infos_.push_back({latents, row.name, repeats_of(row.name, repeats), tokens_of(row), is_pair});
      require_room_for(infos_.back().repeats);
      uses_ += infos_.back().repeats;
    }
    return true;
  }

  const std::vector<ClipInfo>& infos() const override { return infos_; }
  std::string digest() const override { return digest_; }
  uint64_t digest_of_names() const override { return digest_of_names_; }
  const std::vector<std::string>& uncaptioned() const { return uncaptioned_; }

  Clip read(int64_t index) override {
    const Row& row = rows_[index];
    TableReader& table = table_of(row.file);
    std::vector<Cell> cells;
    if (row.index < table.rows()) cells = table.row(row.index, value_columns_);
    require_input(!cells.empty() && digest_of_values(cells) == row.digest,
                  "{} has changed since this run began. Restore it to go on from the last checkpoint", origin(row));
    return clip_of(row, cells);
  }

 private:
  /// The file is held open, so that the run keeps reading it even if another file replaces it.
  struct File {
    fs::path path;
    Descriptor held;
  };

  struct Row {
    size_t file;
    int64_t index;
    std::string name;
    std::vector<Shape> shapes;  // There is a shape for each of names_.
    std::string digest;
  };

  size_t latent_count() const { return names_.size() - conditioning_.size(); }

  void require_room_for(int64_t more) const {
    require_input(more <= most_clips - uses_, "--data has more than {} clips, with their repeats. Give fewer",
                  most_clips);
  }

  bool is_of_control(size_t tensor) const {
    return tensor >= latent_count() && !of_every_clip_.contains(names_[tensor]);
  }

  bool has_control(const Row& row) const {
    for (size_t i = 0; i < names_.size(); ++i) {
      if (is_of_control(i) && row.shapes[i].rank() > 0) return true;
    }
    return false;
  }

  int64_t tokens_of(const Row& row) const {
    const int64_t patch = model_->geometry().patch;
    int64_t tokens = 0;
    for (size_t i = 0; i < names_.size(); ++i) {
      const Shape& shape = row.shapes[i];
      if (shape.rank() == 2) tokens += shape[0];
      if (shape.rank() == 4 && (i < latent_count() || is_of_control(i)))
        tokens += shape.without(0).count() / (patch * patch);
    }
    return tokens;
  }

  // Here and in clip_of(), `cells` starts with value_columns_.
  std::string digest_of_values(std::span<const Cell> cells) const {
    std::string digests;
    for (const Cell& cell : cells.first(value_columns_.size())) {
      if (const auto* text = std::get_if<std::string>(&cell)) digests += digest_of_text(*text);
    }
    return digest_of_text(digests);
  }

  Clip clip_of(const Row& row, std::span<Cell> cells) const {
    Clip clip;
    for (size_t i = 0; i < names_.size(); ++i) {
      if (row.shapes[i].rank() == 0) continue;
      const Weight tensor = tensor_of(row, names_[i], row.shapes[i], cells[2 * i], take_text(cells[(2 * i) + 1]));
      if (i < latent_count()) {
        clip.latents.push_back(tensor);
      } else {
        clip.conditioning.emplace(names_[i], tensor);
      }
    }
    return clip;
  }

  std::string origin(const Row& row) const {
    return fmt::format("row {} ({:.200}) of {}", row.index + 1, row.name, files_[row.file].path.string());
  }

  TableReader& table_of(size_t file) {
    if (table_ && file == open_file_) return *table_;
    const auto& [path, held] = files_[file];
    table_ = parquet_tables().read(held ? fmt::format("/proc/self/fd/{}", held.number()) : path.string(), path);
    open_file_ = file;
    return *table_;
  }

  void require_fits(const Row& row, bool is_pair) const {
    const Shape& latents = row.shapes[0];
    const Geometry geometry = model_->geometry();
    const int64_t patch = geometry.patch;
    const auto fits = [&](int64_t side) { return side % patch == 0 && side / patch <= geometry.most_patches; };
    require_input(
        latents.rank() == 4 && latents[0] == geometry.channels && fits(latents[1] * patch) && fits(latents[2]) &&
            fits(latents[3]),
        "{} has latents {}, but this model takes [{}, frames, height, width] with sides that are multiples of "
        "{}. Preprocess the clips with this --model",
        origin(row), latents, geometry.channels, patch);
    const LatentSpecs specs = model_->latents(model_->sized_for(latents, model_->defaults()));
    for (size_t i = 1; i < names_.size(); ++i) {
      if (is_of_control(i) && !is_pair) {
        require_input(!needs_pairs_,
                      "{} has no {}, but this model learns from pairs. Preprocess the clips with this --model and "
                      "--control_data",
                      origin(row), names_[i]);
        continue;
      }
      const Shape wanted = i < specs.size() ? specs[i].shape.without(0) : conditioning_.at(names_[i]);
      const auto is_allowed = [](int64_t found, int64_t size) { return size == found || size == -1; };
      std::vector<std::string> sizes;
      for (const int64_t size : wanted) sizes.push_back(size == -1 ? "any" : std::to_string(size));
      require_input(std::ranges::equal(row.shapes[i], wanted, is_allowed),
                    "{} has a {} {}, but this model takes [{}]. Preprocess the clips with this --model", origin(row),
                    names_[i], row.shapes[i], fmt::join(sizes, ", "));
    }
  }

  // FastVideo reads fp32 whatever the dtype column says, so any cell with four bytes per value is read as fp32.
  Weight tensor_of(const Row& row, const std::string& name, const Shape& shape, Cell& cell,
                   const std::string& type) const {
    const auto memory = std::make_shared<CellBytes>();
    memory->bytes = take_text(cell);
    const int64_t size = std::ssize(memory->bytes);
    const bool is_half = size == 2 * shape.count() && type.ends_with("float16");
    require_input(is_half || size == 4 * shape.count(),
                  "{} has {} bytes of {:.20} for its {} {}, which must be float32, float16 or bfloat16. Preprocess the "
                  "clips again",
                  origin(row), size, type, name, shape);
    const DType half = type.ends_with("bfloat16") ? DType::bf16 : DType::f16;
    Weight tensor({shape, is_half ? half : DType::f32}, reinterpret_cast<const std::byte*>(memory->bytes.data()),
                  memory);
    require_input(tensor.is_finite(), "{} has a NaN or an infinity in its {}. Preprocess the clips again", origin(row),
                  name);
    return tensor;
  }

  const Model* model_;
  TrainingInfo::Shapes conditioning_;  // A pair has all of these tensors.
  bool needs_pairs_;
  TrainingInfo::Shapes of_every_clip_;
  std::vector<std::string> names_;          // These are the names of a row's tensors.
  std::vector<std::string> value_columns_;  // Each tensor has a column of bytes, and one for its dtype.
  // This adds each tensor's shape, the file name and the caption to value_columns_.
  std::vector<std::string> all_columns_;
  std::vector<File> files_;
  std::vector<Row> rows_;
  std::vector<ClipInfo> infos_;
  int64_t uses_ = 0;
  std::string digest_;
  uint64_t digest_of_names_ = 0;
  std::vector<std::string> uncaptioned_;
  std::unique_ptr<TableReader> table_;
  size_t open_file_ = 0;
};

class SingleClip final : public Clips {
 public:
  SingleClip(Clip clip, int64_t tokens)
      : infos_{{.shape = clip.latents[0].shape(), .tokens = tokens}}, clip_(std::move(clip)) {}

  const std::vector<ClipInfo>& infos() const override { return infos_; }
  std::string digest() const override { return ""; }
  uint64_t digest_of_names() const override { return 0; }
  Clip read(int64_t /*index*/) override { return clip_; }

 private:
  std::vector<ClipInfo> infos_;
  Clip clip_;
};

}  // namespace

bool holds_encoded_clips(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(path, missing) ||
         std::ranges::any_of(list_folder(path).files, [](const std::string& file) {
           return file.ends_with(".parquet") && !is_caption_table(file);
         });
}

std::unique_ptr<Clips> open_clips(const fs::path& path, const Model& model, Listener& listener) {
  auto clips = std::make_unique<ParquetClips>(model);
  const auto add = [&](const fs::path& file) {
    if (!clips->add(file)) listener.warn(file.string() + " is passed over: it holds no latents");
  };
  if (std::error_code missing; fs::is_regular_file(path, missing)) {
    add(path);
  } else {
    for (const std::string& file : list_folder(path).files) {
      if (file.ends_with(".parquet")) add(path / file);
    }
  }
  require_input(!clips->infos().empty(),
                "--data {} holds no .parquet file of latents. Give the --output_dir of `upslope preprocess`",
                path.string());
  if (const std::vector<std::string>& names = clips->uncaptioned(); !names.empty()) {
    listener.warn(fmt::format("{} of the {} clips have an empty caption, such as {:.200}", names.size(),
                              clips->infos().size(), names[0]));
  }
  return clips;
}

std::unique_ptr<Clips> single_clip(Clip clip, int64_t tokens) {
  return std::make_unique<SingleClip>(std::move(clip), tokens);
}

std::unique_ptr<Clips> random_clips(const Model& model, const Settings& size, int64_t text_tokens) {
  Noise noise(1);
  Clip clip;
  for (const LatentSpec& spec : model.latents(size))
    clip.latents.emplace_back(spec.shape.without(0), noise.draw(spec.shape.count()));
  for (auto [key, shape] : conditioning_shapes(model, needs_pairs(model))) {
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == -1) shape[axis] = shape.rank() == 4 ? clip.latents[0].shape()[axis] : text_tokens;
    }
    std::vector<float> values = noise.draw(std::max<int64_t>(shape.count(), 16));  // Noise comes in blocks of 16.
    values.resize(static_cast<size_t>(shape.count()));
    clip.conditioning.emplace(key, Weight(shape, std::move(values)));
  }
  return single_clip(std::move(clip), model.latent_tokens(size) + text_tokens);
}

}  // namespace upslope::train

#include "upslope/train/data/preprocess.h"

#include "upslope/core/copy.h"
#include "upslope/core/interrupt.h"
#include "upslope/io/media/clip_reader.h"
#include "upslope/io/pending_file.h"
#include "upslope/io/text/unicode.h"
#include "upslope/models/trainable.h"
#include "upslope/ops/elementwise.h"
#include "upslope/ops/reduce.h"
#include "upslope/train/data/captions.h"
#include "upslope/train/data/table.h"

namespace upslope::train {
namespace {

constexpr size_t captions_in_a_round = 64;  // the text encoder passes through the device once for each

constexpr auto schema = [] {
  using enum Column::Kind;
  return std::to_array<Column>({{"id", text},
                                {"vae_latent_bytes", bytes},
                                {"vae_latent_shape", wholes},
                                {"vae_latent_dtype", text},
                                {"text_embedding_bytes", bytes},
                                {"text_embedding_shape", wholes},
                                {"text_embedding_dtype", text},
                                {"file_name", text},
                                {"caption", text},
                                {"media_type", text},
                                {"width", whole},
                                {"height", whole},
                                {"num_frames", whole},
                                {"duration_sec", real},
                                {"fps", real}});
}();

void add_tensor(std::vector<Cell>& row, const Tensor& x, const Model& model, const char* part) {
  if (!all_finite(x)) {
    model.require_finite(part);
    throw Error("the {} gave non-finite values (NaN or infinity). Try --dtype fp32", part);
  }
  const std::vector<float> values = x.to_host();
  row.insert(row.end(), {std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)),
                         std::vector(x.shape().begin(), x.shape().end()), "float32"});
}

/// As the VAE gives them: [channels, frames, height, width].
Tensor raw_latents(const Trainable& model, std::span<const Picture> frames, const Workshop& workshop) {
  const Trainable::Facts facts = model.facts();
  const auto by_channel = [&](const std::vector<float>& values) {
    return Tensor::from_host(values, {std::ssize(values), 1, 1, 1}, *workshop.placement.device);
  };
  return model.encode_frames(frames, workshop).select(0, 0) * by_channel(facts.latents_deviation) +
         by_channel(facts.latents_mean);
}

std::vector<Cell> row_of(const Model& model, const Captioned& clip, std::span<const Picture> frames, const Tensor& text,
                         int64_t fps, const Workshop& workshop) {
  std::vector<Cell> row{std::filesystem::path(clip.file).replace_extension().string()};
  add_tensor(row, raw_latents(Trainable::of(model), frames, workshop), model, "vae");
  add_tensor(row, cast(text.select(0, 0), DType::f32), model, "text_encoder");
  const auto rate = static_cast<double>(fps);
  row.insert(row.end(),
             {clip.file, clip.caption, medium_of(clip.file) == Medium::still ? "image" : "video", frames[0].width,
              frames[0].height, std::ssize(frames), static_cast<double>(frames.size()) / rate, rate});
  return row;
}

}  // namespace

void make_output_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK | X_OK) != 0) error.assign(errno, std::generic_category());
  require_input(!error, "--output_dir {} cannot be written: {}. Name a folder that you may write to", folder.string(),
                error.message());
}

Preprocessed preprocess(const Model& model, Placement placement, const Preprocessing& work, Listener& listener) {
  Trainable::of(model);
  const TableModule& tables = parquet_tables();
  Preprocessed result{work.output_folder / "clips.parquet"};
  const auto skip = [&](const std::string& file, std::string_view reason) {
    listener.warn(fmt::format("{} is skipped: {}", file, reason));
    result.skipped.push_back(file);
  };
  const CaptionedClips found = find_clips(work.clips);
  for (const std::string& file : found.uncaptioned) skip(file, "it has no caption");
  require_input(!found.clips.empty(),
                "--data {} holds no clip or still with a caption. Put each caption in a .txt of the same name, or all "
                "in metadata.csv",
                work.clips.string());

  make_output_folder(work.output_folder);
  PendingFile file(result.file);
  const auto table = tables.write(file.temporary(), result.file, schema);
  const Settings& settings = work.settings;
  const Workshop workshop{placement, &listener, [] {}};
  std::vector<Encoded> texts;
  for (size_t i = 0; i < found.clips.size(); ++i) {
    throw_if_interrupted();
    work.on_clip(static_cast<int64_t>(i), std::ssize(found.clips));
    if (i % captions_in_a_round == 0) {
      std::vector<std::string> captions;
      for (size_t j = i; j < std::min(i + captions_in_a_round, found.clips.size()); ++j) {
        captions.push_back(found.clips[j].caption);
      }
      texts = model.encode(captions, settings, workshop);
    }
    const Captioned& clip = found.clips[i];
    std::vector<Picture> frames;
    try {
      require_input(valid_utf8_prefix(clip.file) == clip.file.size(), "its name is not UTF-8");
      frames = read_clip(work.clips / clip.file, {settings.height, settings.width, settings.num_frames, settings.fps});
    } catch (const InputError& error) {
      skip(clip.file, error.what());
      continue;
    }
    table->add(row_of(model, clip, frames, texts[i % captions_in_a_round].tokens, settings.fps, workshop));
    ++result.clips;
  }
  work.on_clip(std::ssize(found.clips), std::ssize(found.clips));
  require_input(result.clips > 0, "--data {} holds no clip that can be used. The warnings above say why",
                work.clips.string());
  table->finish();
  file.commit();
  return result;
}

}  // namespace upslope::train

#include "upslope/train/data/preprocess.h"

#include <algorithm>

#include "upslope/core/interrupt.h"
#include "upslope/io/digest.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/data/measured_clips.h"
#include "upslope/train/data/row_encoder.h"
#include "upslope/train/data/schema.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;

constexpr size_t captions_in_a_round = 64;

class Fingerprints {
 public:
  /// A file that cannot be read has an empty one.
  const std::string& of(const fs::path& file) {
    throw_if_interrupted();
    const auto [entry, is_new] = known_.try_emplace(file);
    try {
      if (is_new) entry->second = fingerprint_of_file(file);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the code that reads the file reports the error
    }
    return entry->second;
  }

 private:
  std::map<fs::path, std::string> known_;
};

/// For each sample, a digest of all that its row is made from.
std::vector<std::string> row_keys(std::span<const Sample> samples, const Preprocessing& work, DType dtype,
                                  Fingerprints& fingerprints) {
  const Settings& s = work.settings;
  std::string shared =
      fmt::format("{} {} {} {} {} {} ", s.width, s.height, s.num_frames, s.fps, s.max_sequence_length, dtype);
  for (const fs::path& file : work.model_files) shared += fingerprints.of(file);
  std::vector<std::string> keys;
  for (const auto& [file, caption, fit, control] : samples) {
    std::string text = fmt::format("{} {} {:?} {:?}", shared, fingerprints.of(work.clips / file), file, caption);
    if (work.buckets)
      text += fmt::format(" {}x{}x{} from {} at {}", fit.width, fit.height, fit.frames, fit.first_frame,
                          work.buckets->resolution);
    if (!control.empty()) text += " with " + fingerprints.of(control);
    keys.push_back(digest_of_text(text));
  }
  return keys;
}

/// Leaves out what lies inside --data but is none of its clips: the dataset's own files, the second files of pairs, and
/// the samples of runs, to which a trigger word would give captions.
void forget_other_files(CaptionedClips& found, const Preprocessing& work) {
  std::error_code unreadable;
  const fs::path output = fs::relative(work.output_folder, work.clips, unreadable);
  for (const char* name : {dataset_file_name, kept_rows_folder_name})
    found.file_reports.erase((output / name).lexically_normal());
  found.file_reports.erase(cache_folder_name);
  std::vector<fs::path> others;
  if (!work.controls.empty()) others.push_back(fs::relative(work.controls, work.clips, unreadable));
  for (const auto& entry : found.file_reports) {
    if (const fs::path file = entry.first; file.filename() == events_file_name)
      others.push_back(file.parent_path() / samples_folder_name);
  }
  const auto is_other = [&](const std::string& file) {
    return std::ranges::any_of(others,
                               [&](const fs::path& folder) { return !folder.empty() && lies_in(file, folder); });
  };
  std::erase_if(found.file_reports, [&](const auto& entry) { return is_other(entry.first); });
  std::erase_if(found.clips, [&](const Captioned& clip) { return is_other(clip.file); });
}

/// Names the first few of the files that are skipped, and counts the rest.
class SkipWarnings {
 public:
  explicit SkipWarnings(Listener& listener) : listener_(&listener) {}

  void add(const std::string& file, const std::string& reason) {
    if (++count_ <= most) listener_->warn(fmt::format("{} is skipped: {}", file, reason));
  }

  void finish() {
    if (count_ > most)
      listener_->warn(fmt::format("{} more files are skipped. `preprocess --json` names them all", count_ - most));
    count_ = 0;
  }

 private:
  static constexpr int64_t most = 20;

  Listener* listener_;
  int64_t count_ = 0;
};

class Preprocessor {
 public:
  Preprocessor(const Model& model, const Preprocessing& work, Listener& listener)
      : model_(&model),
        work_(&work),
        listener_(&listener),
        warnings_(listener),
        reader_(model, work.clips, work.controls, work.settings, work.buckets),
        measured_(work.other_dataset == OtherDataset::update ? work.output_folder / "extents.json" : "") {}

  Preprocessed run(Placement placement) && {
    const std::vector<Captioned> clips = find_captioned();
    result_.repeats = parse_repeats(work_->repeats, clips);
    if (work_->buckets) result_.repeats.merge(repeats_in_names(clips));
    plan_samples(clips);
    keys_ = row_keys(samples_, *work_, placement.dtype, fingerprints_);
    const DatasetWriter dataset(work_->output_folder, schema_of(*model_, !work_->controls.empty()), keys_, metadata(),
                                work_->other_dataset);
    measured_.save();
    const auto kept = std::ranges::count_if(keys_, [&](const std::string& key) { return dataset.has(key); });
    if (kept > 0 && !dataset.is_made() && work_->other_dataset != OtherDataset::update)
      listener_->note(fmt::format("Going on where it was stopped: {} of {} clips are encoded", kept, keys_.size()));

    const std::vector<std::string> used = encode_missing(dataset, placement);
    warnings_.finish();
    require_input(!used.empty(), "--data {} holds no clip that can be used. The warnings above say why",
                  work_->clips.string());
    if (const int64_t others = dataset.finish(used); others > 0) {
      listener_->note(
          fmt::format("{} keeps {} clips that a stopped run encoded for another dataset. --overwrite removes them",
                      (work_->output_folder / kept_rows_folder_name).string(), others));
    }
    result_.file = dataset.file();
    result_.is_new = !dataset.is_made();
    result_.clips = std::ssize(used);
    return std::move(result_);
  }

 private:
  std::vector<Captioned> find_captioned() {
    CaptionedClips found = find_clips(work_->clips, work_->trigger_word);
    forget_other_files(found, *work_);
    result_.file_reports = std::move(found.file_reports);
    for (const auto& [file, file_report] : result_.file_reports) {
      if (!file_report.why_skipped.empty()) warnings_.add(file, file_report.why_skipped);
    }
    warnings_.finish();
    require_input(
        !found.clips.empty(),
        "--data {} holds no clip or still with a caption. Put each caption in a .txt of the same name, or all "
        "in metadata.csv, or give a --trigger_word",
        work_->clips.string());
    return found.clips;
  }

  DatasetWriter::Metadata metadata() const {
    DatasetWriter::Metadata entries;
    if (!result_.repeats.empty()) entries[repeats_key] = repeats_as_text(result_.repeats);
    if (!work_->controls.empty()) entries[control_input_key] = control_input_of(*model_);
    return entries;
  }

  void skip(const std::string& file, const InputError& error) {
    result_.file_reports[file] = {error.what()};
    warnings_.add(file, error.what());
  }

  // A table may give a file several captions.
  void plan_samples(std::span<const Captioned> clips) {
    for (auto first = clips.begin(); first != clips.end();) {
      throw_if_interrupted();
      if (work_->buckets) work_->on_clip("measure", first - clips.begin(), std::ssize(clips));
      const auto end = std::ranges::upper_bound(clips, first->file, {}, &Captioned::file);
      const fs::path file = work_->clips / first->file;
      const auto measure = [&] { return measured_.extent_of(file, fingerprints_.of(file), work_->settings.fps); };
      try {
        std::ranges::move(reader_.samples_of({first, end}, measure), std::back_inserter(samples_));
      } catch (const InputError& error) {
        skip(first->file, error);
      }
      first = end;
    }
  }

  /// Returns nothing if the window cannot be used. A file's first window decides its report.
  std::optional<SampleFrames> read_and_report(const Sample& sample) {
    std::vector<ClipChange>& changes = result_.file_reports[sample.file].changes;
    const bool is_first = sample.fit.first_frame == 0;
    try {
      SampleFrames frames = reader_.read(sample);
      if (is_first) changes.insert(changes.end(), frames.clip.changes.begin(), frames.clip.changes.end());
      const auto cut = std::ranges::find(changes, "cut", &ClipChange::kind);
      if (!is_first && cut != changes.end())
        *cut = {"split", fmt::format("into windows of {} frames", sample.fit.frames)};
      return frames;
    } catch (const InputError& error) {
      if (is_first) skip(sample.file, error);
      if (!is_first)
        changes.push_back({"missing a window", fmt::format("from frame {}: {}", sample.fit.first_frame, error.what())});
      return std::nullopt;
    }
  }

  /// Returns the keys of the dataset's rows. Except in an update, a clip that is already encoded is read too, to report
  /// its changes.
  std::vector<std::string> encode_missing(const DatasetWriter& dataset, Placement placement) {
    RowEncoder encoder(*model_, work_->settings, {placement, listener_, [] {}});
    std::vector<std::string> used;
    const auto use = [&](size_t i, int64_t frames) {
      used.push_back(keys_[i]);
      ++result_.sizes[{samples_[i].fit.width, samples_[i].fit.height, frames}];
    };
    std::optional<SampleFrames> frames;
    const Sample* last_read = nullptr;
    for (size_t i = 0; i < samples_.size(); ++i) {
      throw_if_interrupted();
      work_->on_clip("encode", static_cast<int64_t>(i), std::ssize(samples_));
      if (const std::optional<int64_t> count = dataset.frames_of_earlier(keys_[i])) {
        use(i, *count);
        continue;
      }
      const Sample& sample = samples_[i];
      const bool is_new_file = last_read == nullptr || sample.file != last_read->file;
      if (!is_new_file && !result_.file_reports[sample.file].why_skipped.empty()) continue;
      if (is_new_file || sample.fit.first_frame != last_read->fit.first_frame) frames = read_and_report(sample);
      last_read = &sample;
      if (!frames) continue;
      use(i, std::ssize(frames->clip.frames));
      if (dataset.has(keys_[i])) continue;
      dataset.add(keys_[i], encoder.row_of(sample, *frames, [&] { return missing_captions(dataset, i); }));
      ++result_.encoded;
    }
    if (!samples_.empty()) work_->on_clip("encode", std::ssize(samples_), std::ssize(samples_));
    return used;
  }

  std::vector<std::string> missing_captions(const DatasetWriter& dataset, size_t first) const {
    std::vector<std::string> captions;
    for (size_t i = first; i < samples_.size() && captions.size() < captions_in_a_round; ++i) {
      if (!dataset.has(keys_[i])) captions.push_back(samples_[i].caption);
    }
    return captions;
  }

  const Model* model_;
  const Preprocessing* work_;
  Listener* listener_;
  SkipWarnings warnings_;
  SampleReader reader_;
  MeasuredClips measured_;
  Fingerprints fingerprints_;
  std::vector<Sample> samples_;
  std::vector<std::string> keys_;
  Preprocessed result_{};
};

}  // namespace

Preprocessed preprocess(const Model& model, Placement placement, const Preprocessing& work, Listener& listener) {
  parquet_tables();
  return Preprocessor(model, work, listener).run(placement);
}

}  // namespace upslope::train

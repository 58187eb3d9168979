#include "upslope/engine/adapted_models.h"

#include <algorithm>

#include "upslope/engine/job_record.h"
#include "upslope/io/digest.h"
#include "upslope/io/known_files.h"
#include "upslope/io/lora/peft_scales.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

constexpr size_t most_remembered = size_t{4} << 30;

/// Counts a file's bytes, but as so many that at most 32 entries are remembered.
size_t cost_of(std::span<const AdaptedModels::Lora> loras) {
  size_t bytes = 0;
  for (const AdaptedModels::Lora& lora : loras) {
    std::error_code missing;
    const uintmax_t size = std::filesystem::file_size(lora.file, missing);
    if (!missing) bytes += size;
  }
  return std::clamp(bytes, most_remembered / 32, most_remembered);
}

/// Returns a file's time and size, or nothing if it is missing.
std::string version_of(const std::filesystem::path& path) {
  std::error_code missing;
  const auto written = std::filesystem::last_write_time(path, missing).time_since_epoch();
  const uintmax_t size = std::filesystem::file_size(path, missing);
  return missing ? "" : fmt::format("{} {};", written.count(), size);
}

}  // namespace

AdaptedModels::AdaptedModels(const ModelRequest& request, const Arguments& arguments, Listener& listener)
    : files_(open_model_files(request), known_families()),
      base_{open_requested_model(request, files_, listener), {}},
      parsed_(most_remembered),
      combinations_(most_remembered) {
  base_.record = model_record(*base_.model, arguments);
}

AdaptedModels::Lora AdaptedModels::open(Lora lora) {
  std::error_code missing;
  const std::filesystem::path path = std::filesystem::absolute(lora.file, missing);
  const std::string of_weights = version_of(path);
  const std::string version = of_weights + version_of(peft_config_beside(path));
  const std::scoped_lock lock(mutex_);
  std::optional<File> file = parsed_.find(path.string());
  if (!file || (!of_weights.empty() && file->version != version)) {
    file = {version, files_.read(lora.file), fingerprint_of_file(path)};
    remember_file(file->digest, path);
    parsed_.add(path.string(), *file, cost_of({&lora, 1}));
  }
  lora.file = path;
  lora.contents = file->contents;
  lora.digest = file->digest;
  return lora;
}

AdaptedModels::Adapted AdaptedModels::with(const std::vector<Lora>& loras, Listener& listener) {
  if (loras.empty()) return base_;
  std::string key;
  for (const Lora& lora : loras) {
    key += fmt::format("{} {} {} {:?}", fmt::ptr(lora.contents.get()), lora.strength, lora.transformer,
                       lora.file.string());
  }
  const std::scoped_lock lock(mutex_);
  if (const std::optional<Combination> known = combinations_.find(key)) return known->adapted;
  Json record = base_.record;
  for (const Lora& lora : loras) record_lora(record, lora.source(), lora.digest);
  const AdaptedFiles files = files_.with(loras);
  for (const std::string& warning : files.lora_warnings()) listener.warn(warning);
  Adapted made{open_model(files, base_.model), std::move(record)};
  combinations_.add(key, {loras, made}, cost_of(loras));
  return made;
}

}  // namespace upslope

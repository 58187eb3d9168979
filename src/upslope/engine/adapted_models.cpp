#include "upslope/engine/adapted_models.h"

#include <algorithm>

#include "upslope/engine/job_record.h"
#include "upslope/io/digest.h"
#include "upslope/io/known_files.h"
#include "upslope/models/registry.h"

namespace upslope {
namespace {

constexpr size_t most_remembered = 32;

/// Returns the first entry that `matches`, or else a new one from `make`, and moves it to the front.
template <class Entry, class Matches, class Make>
const Entry& find_or_make(std::list<Entry>& entries, const Matches& matches, const Make& make) {
  if (const auto found = std::ranges::find_if(entries, matches); found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    entries.push_front(make());
    if (entries.size() > most_remembered) entries.pop_back();
  }
  return entries.front();
}

}  // namespace

AdaptedModels::AdaptedModels(const ModelRequest& request, const Arguments& arguments, Listener& listener)
    : files_(open_model_files(request), known_families()), base_{open_requested_model(request, files_, listener), {}} {
  base_.record = model_record(*base_.model, arguments);
}

AdaptedModels::Lora AdaptedModels::open(Lora lora) {
  std::error_code missing;
  const std::filesystem::path path = std::filesystem::absolute(lora.file, missing);
  const auto written = std::filesystem::last_write_time(path, missing);
  const uintmax_t size = std::filesystem::file_size(path, missing);
  const auto matches = [&](const File& file) {
    return file.path == path && (missing || (file.written == written && file.size == size));
  };
  const std::scoped_lock lock(mutex_);
  const File& file = find_or_make(parsed_, matches, [&] {
    File made{path, written, size, files_.read(lora.file), fingerprint_of_file(path)};
    remember_file(made.digest, path);
    return made;
  });
  lora.file = path;
  lora.contents = file.contents;
  lora.digest = file.digest;
  return lora;
}

AdaptedModels::Adapted AdaptedModels::with(const std::vector<Lora>& loras, Listener& listener) {
  if (loras.empty()) return base_;
  const auto make = [&] {
    Json record = base_.record;
    for (const Lora& lora : loras) record_lora(record, lora.source(), lora.digest);
    const AdaptedFiles files = files_.with(loras);
    for (const std::string& warning : files.lora_warnings()) listener.warn(warning);
    return Combination{loras, {open_model(files, base_.model), std::move(record)}};
  };
  const std::scoped_lock lock(mutex_);
  return find_or_make(combinations_, [&](const Combination& known) { return known.loras == loras; }, make).adapted;
}

}  // namespace upslope

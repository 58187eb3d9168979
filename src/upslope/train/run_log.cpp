#include "upslope/train/run_log.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <fstream>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/pending_file.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/earlier_files.h"

namespace upslope::train {
namespace {

// TensorBoard reads TFRecords of tensorflow.Event messages. The five fields that it needs are written by hand, which
// spares the program a second protobuf library beside SentencePiece's.

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

enum class Wire : uint8_t { varint = 0, eight_bytes = 1, counted = 2, four_bytes = 5 };

std::string field(unsigned number, Wire wire, const std::string& bytes) {
  return varint((number << 3) | static_cast<unsigned>(wire)) + (wire == Wire::counted ? varint(bytes.size()) : "") +
         bytes;
}

std::string with_masked_crc32c(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78);
  }
  return bytes + bytes_of(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string record_of(const std::string& event) {
  return with_masked_crc32c(bytes_of(uint64_t{event.size()})) + with_masked_crc32c(event);
}

std::string event_of(const Json& entry) {
  std::string summary;
  for (const auto& [tag, value] : entry.items()) {
    if (tag == "step" || tag == "time" || !value.is_number()) continue;
    summary += field(1, Wire::counted,
                     field(1, Wire::counted, tag) + field(2, Wire::four_bytes, bytes_of(value.get<float>())));
  }
  return record_of(field(1, Wire::eight_bytes, bytes_of(entry["time"].get<double>())) +
                   field(2, Wire::varint, varint(entry["step"].get<uint64_t>())) + field(5, Wire::counted, summary));
}

Descriptor start_file(const std::filesystem::path& path, std::string_view bytes) {
  PendingFile file(path, "--output_dir");
  file.write(bytes);
  file.commit();
  Descriptor opened(open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  if (!opened) throw Error("writing {} failed: {}", path.string(), system_reason());
  return opened;
}

Json log_entry(const StepReport& report, double seconds) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  Json entry{{"step", report.step},
             {"loss", report.loss},
             {"grad_norm", report.grad_norm},
             {"learning_rate", report.learning_rate},
             {"seconds", seconds},
             {"time", now.count()}};
  if (report.validation_loss) entry["validation_loss"] = *report.validation_loss;
  return entry;
}

bool is_log_entry(const Json& entry) {
  StepReport blank{};
  if (entry.contains("validation_loss")) blank.validation_loss = 0;
  const Json model = log_entry(blank, 0);
  if (!entry.is_object() || entry.size() != model.size()) return false;
  for (const auto& item : model.items()) {
    if (!entry.value(item.key(), Json()).is_number()) return false;
  }
  return entry["step"].is_number_unsigned();
}

/// Returns whether one text is a prefix of the other. A host that crashes may leave zeros after the last bytes that it
/// wrote.
bool starts_alike(std::string_view found, std::string_view own) {
  found = found.substr(0, found.find_last_not_of('\0') + 1);
  return found.starts_with(own) || own.starts_with(found);
}

std::ifstream open_earlier(const std::filesystem::path& path) {
  if (!lexists(path)) return {};
  if (std::error_code broken; !std::filesystem::is_regular_file(path, broken)) refuse_to_replace(path);
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse_to_replace(path);
  return file;
}

}  // namespace

RunLog::RunLog(const std::filesystem::path& folder, int64_t steps, Listener& listener) : folder_(folder) {
  const std::filesystem::path log_file = folder / log_file_name;
  const std::filesystem::path events_file = folder / events_file_name;
  std::string events = record_of(field(3, Wire::counted, "brain.Event:2"));
  std::string heading(events.size(), 0);
  open_earlier(events_file).read(heading.data(), std::ssize(heading));
  if (!starts_alike(heading, events)) refuse_to_replace(events_file);

  std::string lines;
  bool has_entries = false;
  std::ifstream earlier = open_earlier(log_file);
  for (std::string line; std::getline(earlier, line);) {
    const Json entry = Json::parse(line, nullptr, false);
    // A killed run may have left half a line.
    if (line.empty() || (earlier.eof() && entry.is_discarded() && starts_alike(line, "{\"grad_norm\":"))) continue;
    if (!is_log_entry(entry)) refuse_to_replace(log_file);
    has_entries = true;
    if (entry["step"] > steps) continue;
    lines += line + "\n";
    events += event_of(entry);
  }
  if (has_entries && steps == 0) set_aside(log_file, listener);
  lines_ = start_file(log_file, lines);
  events_ = start_file(events_file, events);
}

void RunLog::add(const StepReport& report, double seconds) {
  const Json entry = log_entry(report, seconds);
  if (lines_.write_all(entry.dump() + "\n") && events_.write_all(event_of(entry))) return;
  throw Error("writing the log in {} failed: {}", folder_.string(), system_reason());
}

void RunLog::flush() const {
  if (fsync(lines_.number()) != 0) throw Error("writing the log in {} failed: {}", folder_.string(), system_reason());
}

}  // namespace upslope::train

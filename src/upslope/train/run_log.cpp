#include "upslope/train/run_log.h"

#include <fcntl.h>

#include <bit>
#include <fstream>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/pending_file.h"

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
  PendingFile file(path);
  file.write(bytes);
  file.commit();
  Descriptor opened(open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  if (!opened) throw Error("writing {} failed: {}", path.string(), system_reason());
  return opened;
}

}  // namespace

RunLog::RunLog(const std::filesystem::path& folder, int64_t steps) : folder_(folder) {
  std::string lines;
  std::string events = record_of(field(3, Wire::counted, "brain.Event:2"));
  std::ifstream earlier(folder / "log.jsonl");
  for (std::string line; std::getline(earlier, line);) {
    Json entry = Json::parse(line, nullptr, false);  // a killed run may have left half a line
    if (!entry.is_object() || !entry["step"].is_number_unsigned() || !entry["time"].is_number() ||
        entry["step"] > steps)
      continue;
    lines += line + "\n";
    events += event_of(entry);
  }
  lines_ = start_file(folder / "log.jsonl", lines);
  events_ = start_file(folder / "events.out.tfevents.upslope", events);
}

void RunLog::add(const Json& entry) {
  if (lines_.write_all(entry.dump() + "\n") && events_.write_all(event_of(entry))) return;
  throw Error("writing the log in {} failed: {}", folder_.string(), system_reason());
}

void RunLog::flush() const {
  if (fsync(lines_.number()) != 0) throw Error("writing the log in {} failed: {}", folder_.string(), system_reason());
}

}  // namespace upslope::train

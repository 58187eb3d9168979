#include "upslope/io/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "upslope/core/error.h"
#include "upslope/io/json.h"

namespace upslope {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t length_bytes = sizeof(uint64_t);

uint64_t element_bytes(const std::string& dtype) {
  static const std::map<std::string, uint64_t> sizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2}, {"I16", 2}, {"F16", 2},
      {"BF16", 2}, {"U32", 4}, {"I32", 4}, {"F32", 4},     {"U64", 8},     {"I64", 8}, {"F64", 8}};
  const auto found = sizes.find(dtype);
  require<Error>(found != sizes.end(), "its type {} is unknown", excerpt(dtype));
  return found->second;
}

uint64_t whole_number(const Json& value) {
  require<Error>(value.is_number_unsigned(), "{} is not a size", excerpt(value));
  return value.get<uint64_t>();
}

struct Extent {
  uint64_t begin;
  uint64_t end;
  auto operator<=>(const Extent&) const = default;
};

Extent read_entry(const Json& json, Safetensors::Entry& entry) {
  entry.dtype = json.at("dtype").get<std::string>();
  uint64_t bytes = element_bytes(entry.dtype);
  uint64_t reach = bytes;  // as if no axis were empty, so that strides cannot overflow either
  for (const Json& axis : json.at("shape").get_ref<const Json::array_t&>()) {
    const uint64_t size = whole_number(axis);
    const bool overflows = __builtin_mul_overflow(reach, std::max<uint64_t>(size, 1), &reach) || reach > INT64_MAX;
    require<Error>(!overflows, "its shape {} is impossibly large", excerpt(json["shape"]));
    bytes *= size;
    entry.shape.push_back(static_cast<int64_t>(size));
  }
  const Json& offsets = json.at("data_offsets");
  const Extent extent{whole_number(offsets.at(0)), whole_number(offsets.at(1))};
  require<Error>(extent.begin <= extent.end && extent.end - extent.begin == bytes,
                 "{} {} takes {} bytes, but its offsets are {}", entry.dtype, entry.shape, bytes, excerpt(offsets));
  return extent;
}

}  // namespace

Safetensors::Safetensors(const std::filesystem::path& path) : path_(path), file_(std::make_shared<MappedFile>(path)) {
  const std::string_view bytes = file_->text();
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), std::min(bytes.size(), length_bytes));
  require_input(bytes.size() >= length_bytes && header_bytes <= bytes.size() - length_bytes,
                "{} is cut short or is not a safetensors file: it has {} bytes, and claims a header of {}. Download it "
                "again",
                path.string(), bytes.size(), header_bytes);
  const Json header = parse_json_object(bytes.substr(length_bytes, header_bytes), "the header of " + path.string());
  const size_t start = length_bytes + header_bytes;

  std::vector<Extent> extents;
  for (const auto& [name, json] : header.items()) {
    try {
      if (name != "__metadata__") {
        extents.push_back(read_entry(json, entries_[name]));
        entries_[name].offset = start + extents.back().begin;
      } else if (!json.is_null()) {
        metadata_ = json.get<decltype(metadata_)>();
      }
    } catch (const std::exception& error) {
      throw InputError("{} has a damaged header at {}: {}. Download it again", path.string(), excerpt(name),
                       error.what());
    }
  }

  std::ranges::sort(extents);
  uint64_t covered = 0;
  for (const Extent& extent : extents) {
    require_input(extent.begin == covered,
                  "{} has a damaged header: its tensors overlap or leave a gap at byte {}. Download it again",
                  path.string(), covered);
    covered = extent.end;
  }
  require_input(covered == bytes.size() - start,
                "{} is {}: its header lists {} bytes of tensors, but {} follow. Download it again", path.string(),
                covered > bytes.size() - start ? "cut short" : "damaged", covered, bytes.size() - start);
}

Weight Safetensors::weight(const std::string& name) const {
  static const std::map<std::string, DType> types{{"F32", DType::f32}, {"BF16", DType::bf16}, {"F16", DType::f16}};
  const auto found = entries_.find(name);
  require_input(found != entries_.end(), "{} has no tensor {}. Check that it is the right file", path_.string(), name);
  const Entry& entry = found->second;
  const auto dtype = types.find(entry.dtype);
  require_input(dtype != types.end() && entry.shape.rank() > 0,
                "{}: {} is {} {}, but Upslope reads arrays of F32, BF16 and F16. Use a file in one of those",
                path_.string(), name, entry.dtype, entry.shape);
  return {{entry.shape, dtype->second}, file_->bytes().data() + entry.offset, file_};
}

std::string safetensors_header(const std::string& name, const Shape& shape,
                               const std::map<std::string, std::string>& metadata) {
  const Json entry{{"dtype", "F32"},
                   {"shape", std::vector(shape.begin(), shape.end())},
                   {"data_offsets", {0, shape.count() * sizeof(float)}}};
  std::string json = Json{{"__metadata__", metadata}, {name, entry}}.dump();
  json.append((length_bytes - (json.size() % length_bytes)) % length_bytes, ' ');
  const auto length = std::bit_cast<std::array<char, length_bytes>>(uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

}  // namespace upslope

#include "upslope/io/safetensors.h"

#include <bit>
#include <utility>

#include "upslope/core/error.h"
#include "upslope/io/formats/tensor_file.h"
#include "upslope/io/json.h"

namespace upslope {

Safetensors::Safetensors(const std::filesystem::path& path) : path_(path), file_(std::make_shared<MappedFile>(path)) {
  TensorFile file = read_safetensors(file_->text(), path);
  metadata_ = std::move(file.metadata);
  for (const auto& [name, tensor] : file.tensors) {
    entries_[name] = {tensor.dtype, tensor.shape, static_cast<size_t>(tensor.data - file_->bytes().data())};
  }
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
  return safetensors_header(std::array{std::pair{name, shape}}, metadata);
}

std::string safetensors_header(std::span<const std::pair<std::string, Shape>> tensors,
                               const std::map<std::string, std::string>& metadata) {
  constexpr size_t length_bytes = sizeof(uint64_t);
  Json entries{{"__metadata__", metadata}};
  size_t end = 0;
  for (const auto& [name, shape] : tensors) {
    const size_t start = std::exchange(end, end + (shape.count() * sizeof(float)));
    entries[name] = {
        {"dtype", "F32"}, {"shape", std::vector(shape.begin(), shape.end())}, {"data_offsets", {start, end}}};
  }
  std::string json = entries.dump();
  json.append((length_bytes - (json.size() % length_bytes)) % length_bytes, ' ');
  const auto length = std::bit_cast<std::array<char, length_bytes>>(uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

}  // namespace upslope

#include <algorithm>
#include <array>

#include "upslope/io/formats/byte_reader.h"
#include "upslope/io/formats/tensor_file.h"

namespace upslope {
namespace {

constexpr uint64_t max_keys = 2 * TensorFile::max_tensors;
constexpr int max_levels = 4;

// Metadata values of these types are parsed. Those of other types are only skipped.
constexpr uint32_t u32_type = 4;
constexpr uint32_t text_type = 8;
constexpr uint32_t array_type = 9;

std::string type_name(uint32_t type) {
  static const std::map<uint32_t, std::string> names{
      {0, "F32"},      {1, "F16"},     {2, "Q4_0"},     {3, "Q4_1"},   {6, "Q5_0"},    {7, "Q5_1"},   {8, "Q8_0"},
      {9, "Q8_1"},     {10, "Q2_K"},   {11, "Q3_K"},    {12, "Q4_K"},  {13, "Q5_K"},   {14, "Q6_K"},  {15, "Q8_K"},
      {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {20, "IQ4_NL"}, {21, "IQ3_S"}, {22, "IQ2_S"},
      {23, "IQ4_XS"},  {24, "I8"},     {25, "I16"},     {26, "I32"},   {27, "I64"},    {28, "F64"},   {29, "IQ1_M"},
      {30, "BF16"},    {34, "TQ1_0"},  {35, "TQ2_0"},   {39, "MXFP4"}, {40, "NVFP4"}};
  return names.contains(type) ? names.at(type) : fmt::format("of type {}", type);
}

uint64_t number_bytes(uint32_t type) {
  constexpr std::array<uint64_t, 13> sizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  require<Error>(type < sizes.size() && sizes[type] != 0, "{} is not a type of number", type);
  return sizes[type];
}

class Header {
 public:
  explicit Header(std::string_view bytes) : whole_(bytes), in_(bytes) {}

  TensorFile read(const std::string& origin) {
    in_.bytes(4);
    const auto version = in_.number<uint32_t>();
    require_input(version == 2 || version == 3,
                  "{} is GGUF version {}, but Upslope reads the little-endian versions 2 and 3. Use another file",
                  origin, version);
    const auto tensors = in_.number<uint64_t>();
    const auto keys = in_.number<uint64_t>();
    require<Error>(tensors <= TensorFile::max_tensors && keys <= max_keys,
                   "it claims {} tensors and {} keys; the limits are {} and {}", tensors, keys, TensorFile::max_tensors,
                   max_keys);
    for (uint64_t i = 0; i < keys; ++i) read_key();
    std::vector<Listed> list;
    list.reserve(tensors);
    for (uint64_t i = 0; i < tensors; ++i) list.push_back(read_tensor(origin));

    const uint64_t start = (whole_.size() - in_.rest().size() + alignment_ - 1) / alignment_ * alignment_;
    TensorFile file;
    file.metadata = std::move(metadata_);
    for (Listed& listed : list) {
      ByteReader values(whole_);
      values.bytes(start);
      values.bytes(listed.offset);
      const BlockSize block = block_of(listed.tensor.dtype);
      listed.tensor.data = start_of(values.bytes(listed.tensor.shape.count() / block.values * block.bytes));
      file.add(listed.name, std::move(listed.tensor));
    }
    return file;
  }

 private:
  struct Listed {
    std::string_view name;
    StoredTensor tensor;
    uint64_t offset;
  };

  void read_key() {
    constexpr std::string_view original_shape = "comfy.gguf.orig_shape.";
    const std::string_view key = in_.counted<uint64_t>();
    const auto type = in_.number<uint32_t>();
    if (key == "general.alignment" && type == u32_type) {
      alignment_ = in_.number<uint32_t>();
      require<Error>(std::has_single_bit(alignment_), "its alignment {} is not a power of two", alignment_);
    } else if (key.starts_with(original_shape) && type == array_type) {
      const uint64_t width = number_bytes(in_.number<uint32_t>());
      original_shapes_[key.substr(original_shape.size())] = checked_shape(read_sizes(in_.number<uint64_t>(), width));
    } else if (key == "general.name" && type == text_type) {
      metadata_[std::string(key)] = in_.counted<uint64_t>();
    } else {
      const std::string_view value = in_.rest();
      skip(type, 1, 0);
      if (key.starts_with("tokenizer."))
        metadata_[std::string(key)] = value.substr(0, value.size() - in_.rest().size());
    }
  }

  void skip(uint32_t type, uint64_t count, int level) {
    require<Error>(level <= max_levels, "its arrays nest deeper than {} levels", max_levels);
    require<Error>(count <= in_.rest().size(), "it claims an array of {} values", count);
    if (type != text_type && type != array_type) {
      in_.bytes(count * number_bytes(type));
      return;
    }
    for (uint64_t i = 0; i < count; ++i) {
      if (type == text_type) {
        in_.counted<uint64_t>();
      } else {
        const auto inner = in_.number<uint32_t>();
        skip(inner, in_.number<uint64_t>(), level + 1);
      }
    }
  }

  std::vector<uint64_t> read_sizes(uint64_t rank, uint64_t width) {
    require<Error>(rank <= Shape::max_rank, "a tensor claims {} axes; the limit is {}", rank, Shape::max_rank);
    std::vector<uint64_t> sizes(rank);
    for (uint64_t& size : sizes) std::memcpy(&size, in_.bytes(width).data(), width);
    return sizes;
  }

  Listed read_tensor(const std::string& origin) {
    const std::string_view name = in_.counted<uint64_t>();
    std::vector<uint64_t> sizes = read_sizes(in_.number<uint32_t>(), sizeof(uint64_t));
    std::ranges::reverse(sizes);
    StoredTensor tensor{.dtype = type_name(in_.number<uint32_t>()), .shape = checked_shape(sizes)};
    const int64_t block = block_of(tensor.dtype).values;
    if (block == 0) {
      throw InputError("{}: {} is {}, but Upslope reads F32, F16, BF16, {}. Use a file that holds only those", origin,
                       quote(name), tensor.dtype, gguf_block_types());
    }
    require<Error>((sizes.empty() ? 1 : tensor.shape[-1]) % block == 0, "{} {} is not whole blocks of {}", quote(name),
                   tensor.shape, tensor.dtype);
    if (const auto original = original_shapes_.find(name); original != original_shapes_.end()) {
      require<Error>(original->second.count() == tensor.shape.count(), "{} {} cannot have been {}", quote(name),
                     tensor.shape, original->second);
      tensor.shape = original->second;
    }
    return {name, std::move(tensor), in_.number<uint64_t>()};
  }

  std::string_view whole_;
  ByteReader in_;
  uint64_t alignment_ = 32;
  std::map<std::string_view, Shape> original_shapes_;
  std::map<std::string, std::string> metadata_;  // "general.name", and the "tokenizer.*" keys still encoded
};

}  // namespace

TensorFile read_gguf(std::string_view bytes, const std::string& origin) {
  try {
    return Header(bytes).read(origin);
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    throw InputError("{} is a damaged GGUF file, or is cut short: {}. Download it again", origin, error.what());
  }
}

}  // namespace upslope

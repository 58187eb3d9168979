#include "upslope/io/text/embedded_tokenizer.h"

#include "upslope/core/error.h"
#include "upslope/io/formats/byte_reader.h"
#include "upslope/io/formats/tensor_file.h"
#include "upslope/io/text/bpe_files.h"
#include "upslope/io/text/qwen_tokenizer.h"
#include "upslope/io/text/sentencepiece_model.h"

namespace upslope {
namespace {

// NOLINTNEXTLINE(performance-enum-size): GGUF stores 32 bits
enum class PieceType : int32_t { undefined = 0, unknown = 2, control = 3, user_defined = 4, unused = 5, byte = 6 };

constexpr int32_t max_listed_pieces = 1'000'000;

std::optional<std::string_view> spiece_tensor(const TensorFile& file) {
  for (const auto& [name, tensor] : file.tensors) {
    if (name.ends_with("spiece_model") && tensor.dtype == "U8" && tensor.strides.rank() == 0) {
      return std::string_view(reinterpret_cast<const char*>(tensor.data), static_cast<size_t>(tensor.shape.count()));
    }
  }
  return {};
}

bool lists_pieces(const TensorFile& file) {
  return file.metadata.contains("tokenizer.ggml.tokens") && file.metadata.contains("tokenizer.ggml.scores");
}

bool lists_merges(const TensorFile& file) { return file.metadata.contains("tokenizer.ggml.merges"); }

ByteReader gguf_value(const TensorFile& file, const std::string& key) {
  const auto found = file.metadata.find("tokenizer.ggml." + key);
  require<Error>(found != file.metadata.end(), "it has no tokenizer.ggml.{}", key);
  return ByteReader(found->second);
}

/// Returns a reader at an array's first value, after its type and length.
ByteReader gguf_array(const TensorFile& file, const std::string& key) {
  ByteReader in = gguf_value(file, key);
  in.bytes(sizeof(uint32_t) + sizeof(uint64_t));
  return in;
}

SentencePieceModel listed_pieces(const TensorFile& file) {
  using enum PieceType;
  ByteReader texts = gguf_array(file, "tokens");
  ByteReader scores = gguf_array(file, "scores");
  ByteReader types = gguf_array(file, "token_type");
  SentencePieceModel model;
  size_t used = 0;
  for (int32_t id = 0; !texts.rest().empty(); ++id) {
    require<Error>(id < max_listed_pieces, "it has over {} pieces", max_listed_pieces);
    model.pieces.emplace_back(texts.counted<uint64_t>(), scores.number<float>());
    const auto type = types.number<PieceType>();
    if (type == unknown) model.unknown = id;
    if (type == unknown || type == control) model.controls.push_back(id);
    if (type != unused) used = model.pieces.size();
    model.byte_fallback = model.byte_fallback || type == byte;
  }
  model.pieces.resize(used);  // The remaining pieces only pad the vocabulary to the embedding's size.
  model.eos_token_id = gguf_value(file, "eos_token_id").number<int32_t>();
  if (file.metadata.contains("tokenizer.ggml.precompiled_charsmap")) {
    const std::string_view rules = gguf_array(file, "precompiled_charsmap").rest();
    if (!rules.empty()) model.rules.emplace(rules);
  }
  return model;
}

// The file's padding_token_id is not read. Some converters change it, and a pipeline pads with the published token.
Tokenizer::Vocabulary listed_merges(const TensorFile& file, const std::filesystem::path& weights) {
  const std::string_view split = gguf_value(file, "pre").counted<uint64_t>();
  require_input(split == "qwen2", "{} holds a tokenizer of the kind {}, which is not Qwen's. Use another file",
                weights.string(), quote(split));
  ByteReader texts = gguf_array(file, "tokens");
  ByteReader types = gguf_array(file, "token_type");
  QwenPieces pieces;
  for (int32_t id = 0; !texts.rest().empty(); ++id) {
    require<Error>(id < max_listed_pieces, "it has over {} pieces", max_listed_pieces);
    const std::string text(texts.counted<uint64_t>());
    const auto type = types.number<PieceType>();
    if (type != PieceType::unused) pieces.ids.emplace(text, id);
    if (type == PieceType::control || type == PieceType::user_defined) pieces.added.emplace(text, false);
  }
  for (ByteReader merges = gguf_array(file, "merges"); !merges.rest().empty();) {
    pieces.merges.push_back(split_merge(merges.counted<uint64_t>()));
  }
  return qwen_vocabulary(pieces);
}

}  // namespace

bool has_embedded_tokenizer(const std::filesystem::path& weights) {
  std::error_code unreadable;
  if (!std::filesystem::is_regular_file(weights, unreadable) || weights.extension() == ".json") return false;
  const TensorFile file = read_tensor_file(weights);
  return spiece_tensor(file) || lists_pieces(file) || lists_merges(file);
}

Tokenizer::Vocabulary read_embedded_tokenizer(const std::filesystem::path& weights) {
  const TensorFile file = read_tensor_file(weights);
  const std::optional<std::string_view> bytes = spiece_tensor(file);
  require_input(bytes || lists_pieces(file) || lists_merges(file),
                "{} holds no tokenizer. Name a tokenizer's folder, or its .json or .model file", weights.string());
  try {
    if (lists_merges(file)) return listed_merges(file, weights);
    return (bytes ? SentencePieceModel::parse(*bytes, "the tokenizer in " + weights.string()) : listed_pieces(file))
        .vocabulary();
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    throw InputError("the tokenizer in {} is damaged: {}. Download it again", weights.string(), error.what());
  }
}

}  // namespace upslope

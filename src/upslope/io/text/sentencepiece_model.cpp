#include <sentencepiece_processor.h>

#include "upslope/core/error.h"
#include "upslope/io/json.h"
#include "upslope/io/mapped_file.h"
#include "upslope/io/text/regex.h"
#include "upslope/io/text/tokenizer.h"
#include "upslope/io/text/unigram.h"

namespace upslope {
namespace {

/// The sentinels <extra_id_N> follow the model's own pieces, last first, unless they are among them.
void add_sentinels(const std::filesystem::path& config, const sentencepiece::SentencePieceProcessor& model,
                   std::vector<Tokenizer::AddedToken>& added) {
  constexpr int usual = 100;
  constexpr int most = 10'000;
  const Json count =
      std::filesystem::exists(config) ? read_json_object(config).value("extra_ids", Json(usual)) : Json(usual);
  require_input(count.is_number_unsigned() || count == usual, "{}: extra_ids is {}, but must be a count. Mend the file",
                config.string(), excerpt(count));
  const int sentinels = static_cast<int>(std::min<uint64_t>(count.get<uint64_t>(), most));
  for (int i = 0; i < sentinels; ++i) {
    const std::string text = fmt::format("<extra_id_{}>", i);
    const int own = model.PieceToId(text);
    added.push_back({.text = text, .id = model.IsUnknown(own) ? model.GetPieceSize() + sentinels - 1 - i : own});
  }
}

/// The library only normalises: where two splits of a word score the same, it picks another than transformers does.
auto splitter(const std::shared_ptr<sentencepiece::SentencePieceProcessor>& model) {
  std::vector<std::pair<std::string, double>> pieces;
  bool has_bytes = false;
  for (int id = 0; id < model->GetPieceSize(); ++id) {
    pieces.emplace_back(model->IdToPiece(id), model->GetScore(id));
    has_bytes = has_bytes || model->IsByte(id);
  }
  const auto unigram = std::make_shared<Unigram>(pieces, model->unk_id(), has_bytes);
  return [model, unigram](std::string_view text, Tokens& tokens) {
    static const Regex word(R"([^▁\p{White_Space}]+)");
    for (const std::string& each : word.matches(model->Normalize(text))) unigram->append("▁" + each, tokens);
  };
}

}  // namespace

Tokenizer::Vocabulary read_sentencepiece_model(const std::filesystem::path& path) {
  const auto model = std::make_shared<sentencepiece::SentencePieceProcessor>();
  const auto status = model->LoadFromSerializedProto(MappedFile(path).text());
  require_input(status.ok() && model->eos_id() >= 0,
                "{} is cut short or is not a T5 SentencePiece model. Download it again", path.string());

  std::vector<Tokenizer::AddedToken> added;
  for (int id = 0; id < model->GetPieceSize(); ++id) {
    if (model->IsControl(id) || model->IsUnknown(id)) added.push_back({.text = model->IdToPiece(id), .id = id});
  }
  add_sentinels(path.parent_path() / "tokenizer_config.json", *model, added);
  return {.append = splitter(model), .added = std::move(added), .end_of_text = model->eos_id()};
}

}  // namespace upslope

#pragma once

#include <set>

#include "upslope/io/layouts/checkpoint_tables.h"
#include "upslope/io/layouts/variant.h"
#include "upslope/io/model_files.h"

namespace upslope {

/// Resolves a request whose --model is one file, like diffusers' from_single_file. The file holds a transformer, and
/// perhaps other components.
struct SingleFile {
  /// Reads only the files' headers. Throws an InputError if the file holds no transformer that Upslope can run.
  SingleFile(const ModelRequest& request, const KnownFamilies& families);

  Variant variant{};
  /// The path of each component and tokenizer that the flags or the file supply.
  std::map<std::string, std::filesystem::path> components;
  std::map<std::string, std::filesystem::path> tokenizers;
  /// The components and tokenizers that must come from the variant's repository.
  std::set<std::string> missing;

 private:
  void find_tokenizer(const std::string& tokenizer, const Config& index);
};

/// Identifies the published model whose transformer is at `path`, from that file or folder alone. `tables` are those of
/// its family, and must have a `variant`.
Variant variant_of_transformer(const std::filesystem::path& path, const CheckpointTables& tables,
                               const KnownFamilies& families, bool has_transformer_2);

/// Returns a tokenizer's text encoder: "text_encoder_2" for "tokenizer_2".
std::string encoder_of(const std::string& tokenizer);

}  // namespace upslope

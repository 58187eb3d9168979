#pragma once

#include "upslope/io/hub/hub.h"
#include "upslope/models/model.h"
#include "upslope/options/arguments.h"

namespace upslope {

/// Returns `--model`, and the flags that replace its components and add LoRAs. An empty `help` gives `--model` its
/// default help text.
Flags model_flags(const std::string& help = "");

/// Returns only the flags that add LoRAs.
Flags lora_flags();

inline constexpr float most_strength = 100;

/// Returns the number after the last colon of `word`, or nothing if that is no strength from -100 to 100.
std::optional<float> strength_in(const std::string& word);
/// Parses FILE[:STRENGTH]. A file's own name may hold a colon.
ModelRequest::Lora read_lora(const std::string& flag, const std::string& word, const std::string& transformer = "");
std::vector<ModelRequest::Lora> read_loras(const Arguments& arguments);

/// Resolves `--model` and the other model flags to files, and downloads what no cache has. The default is the bundled
/// model.
ModelRequest read_model_request(const Arguments& arguments, DownloadProgress progress, Listener& listener);
std::shared_ptr<const Model> open_requested_model(const ModelRequest& request, Listener& listener);
/// `files` are the request's, already opened.
std::shared_ptr<const Model> open_requested_model(const ModelRequest& request, const ModelFiles& files,
                                                  Listener& listener);

}  // namespace upslope

#pragma once

#include "upslope/io/hub/hub.h"
#include "upslope/models/model.h"
#include "upslope/options/arguments.h"

namespace upslope {

/// Returns `--model`, and the flags that replace its components and add LoRAs. An empty `help` gives `--model` its
/// default help text.
Flags model_flags(const std::string& help = "");

/// Parses FILE[:STRENGTH]. A file's own name may hold a colon.
ModelRequest::Lora read_lora(const std::string& flag, const std::string& word, const std::string& transformer = "");

/// Resolves `--model` and the other model flags to files, and downloads what no cache has. The default is the bundled
/// model.
ModelRequest read_model_request(const Arguments& arguments, DownloadProgress progress, Listener& listener);
std::shared_ptr<const Model> open_requested_model(const ModelRequest& request, Listener& listener);

}  // namespace upslope
